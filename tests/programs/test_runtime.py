"""One program, built once, whose arguments choose what it does with CUDA's runtime."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from lanewise.programs.building import build

SOURCE = Path(__file__).with_name("runtime.cu")


def line_of(comment):
    lines = SOURCE.read_text().splitlines()
    return f"{SOURCE}:{next(i for i, line in enumerate(lines, 1) if line.endswith(comment))}"


@pytest.fixture(scope="module")
def run():
    program = build([SOURCE], ["-arch=sm_80"]).path

    def run(cases, **variables):
        return subprocess.run(
            [program, *cases.split()],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=250,
            # A shell starts a job in the background with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return run


def test_calls_behave_as_documented(run):
    done = run("forking memory variables errors_and_threads attributes graphs textures")
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert f"launch at {line_of('the refused line')} failed: ops::add<int>: a block" in done.stderr


def test_output_is_in_order_and_destructors_may_use_cuda(run):
    done = run("printing destructor leak leak seven", LANEWISE_LEAKS="1")
    assert done.stdout.splitlines() == ["host 1", "device 1", "host 2", "device 2", "destructor 6"]
    leak = f"lanewise: never freed: 24 bytes in 2 allocations at {line_of('the allocating line')}\n"
    assert (done.returncode, done.stderr) == (7, leak)


@pytest.mark.parametrize("cases", ["overrun", "overrun sticky"])
def test_a_fault_fails_a_program_that_returns_zero(run, cases):
    done = run(cases)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("memory fault") == 1
    assert f"in ops::add<int> at {line_of('the faulting line')}" in done.stderr
    assert "offset 16 of argument 'values'" in done.stderr
    assert f"launched at {line_of('the launching line')}" in done.stderr
    assert f"allocated at {line_of('the allocating line')}" in done.stderr


def test_a_fault_inside_cudas_headers_names_the_programs_line(run):
    assert f"memory fault in count_past at {line_of('the atomic line')}:" in run("atomic").stderr


def test_a_program_that_expects_a_fault_can_keep_its_status(run):
    done = run("overrun sticky", LANEWISE_KEEP_STATUS="1")
    assert done.returncode == 0
    assert "memory fault" in done.stderr


@pytest.mark.slow
def test_work_that_is_stopped_at_exit_is_mentioned(run):
    done = run("endless", LANEWISE_EXIT_SECONDS="0.2")
    assert done.returncode == 0
    assert done.stderr.count("exited with work still queued") == 1


def test_checks_come_from_the_environment(run):
    done = run("race", LANEWISE_CHECK="race")
    assert done.returncode == 1
    assert "race fault in write_one_place" in done.stderr


@pytest.mark.slow
def test_kernels_can_still_be_compiled_during_the_exit(run, tmp_path):
    done = run("destructor printing", LANEWISE_CACHE_DIR=str(tmp_path))
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "destructor 6"), done.stderr
    done = run("race", LANEWISE_CHECK="race", LANEWISE_CACHE_DIR=str(tmp_path))
    assert done.returncode == 1
    assert "race fault in write_one_place" in done.stderr


def test_kernels_launch_kernels(run):
    done = run("children race_with_child", LANEWISE_CHECK="all")
    assert (done.returncode, done.stdout) == (1, "")
    assert "race fault in ops::add<int>" in done.stderr
    assert "its ancestor descend reads" in done.stderr


def test_a_call_with_no_stand_in_is_refused_by_name(run):
    done = run("unsupported")
    assert (done.returncode, done.stdout) == (1, "")
    assert "the simulator does not have cudaGraphicsUnregisterResource" in done.stderr


def test_ctrl_c_ends_the_program(run):
    assert run("interrupt").returncode == -signal.SIGINT
