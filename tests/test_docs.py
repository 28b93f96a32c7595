"""The first example of a page runs, and prints what its comments say."""

import re
from pathlib import Path

import pytest

from tests.processes import python

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/autotune.md",
        "docs/checks.md",
        "docs/custom-ops.md",
        "docs/exchange.md",
        "docs/gradients.md",
        "docs/graphs.md",
        "docs/kernels.md",
        "docs/ops.md",
        "docs/optimizers.md",
        "docs/profiling.md",
        "docs/numba.md",
        "docs/plugins.md",
        "docs/pytorch.md",
        "docs/runtime.md",
        "docs/simulator.md",
    ],
)
def test_first_example(page, tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    if "import torch" in code:
        pytest.importorskip("torch")
    (tmp_path / "example.py").write_text(code)
    done = python("example.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == re.findall(r"print\(.*  # (.*)", code)
