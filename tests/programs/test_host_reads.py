"""`lanewise run` finds a program's host code using unwritten results, and measures its kernels."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from lanewise.programs import tools

SOURCE = Path(__file__).with_name("host_reads.cu")


def number_of(comment):
    lines = enumerate(SOURCE.read_text().splitlines(), 1)
    return next(number for number, line in lines if line.endswith(f"// {comment}"))


def run(*arguments, **options):
    command = [Path(sys.executable).with_name("lanewise"), "run", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize("flags", ["-O0", pytest.param("-O3", marks=pytest.mark.slow)])
def test_only_the_use_of_an_unwritten_value_is_a_fault(flags):
    done = run("--check", "init", f"--nvcc-flags={flags}", SOURCE, "none")
    assert (done.returncode, done.stdout) == (0, "34 40000\n"), done.stderr
    for slip in ("scalar", "member", "managed", "sum"):
        done = run("--check", "init", f"--nvcc-flags={flags}", SOURCE, slip)
        assert done.returncode == 1
        assert done.stderr.count("init fault") == 1
        assert f"init fault in the host at {SOURCE}:{number_of(slip)}:" in done.stderr
    assert f"downloaded at {SOURCE}:{number_of('the download')};" in done.stderr
    assert f"allocated at {SOURCE}:{number_of('the allocation')}" in done.stderr


def test_compiling_and_linking_in_one_command_is_refused():
    with pytest.raises(SystemExit, match="compile with -c"):
        tools.nvcc_arguments([tools.CHECK_HOST, "main.cu", "-o", "main"], 90)


@pytest.mark.slow
def test_coverage_has_the_kernels_lines(tmp_path):
    (tmp_path / ".coveragerc").write_text("[run]\nplugins = lanewise.sim\n")
    done = run("--coverage", SOURCE, "none", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "34 40000\n", "")
    subprocess.run([sys.executable, "-m", "coverage", "json"], cwd=tmp_path, check=True)
    (report,) = json.loads((tmp_path / "coverage.json").read_text())["files"].values()
    assert report["missing_lines"] == [number_of("the line that never runs")]
    assert len(report["executed_lines"]) >= 4
