"""Each example that imports lanewise runs, and prints what its comments say."""

import re
from pathlib import Path

import pytest

from tests.processes import python

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "import lanewise" in code
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    code = EXAMPLES[name]
    if "import torch" in code:
        pytest.importorskip("torch")
    (tmp_path / "example.py").write_text(code)
    done = python("example.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == re.findall(r"print\(.*  # (.*)", code)
