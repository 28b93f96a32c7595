import json
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "layer_norm.py"
JOB = """
import numpy as np, lanewise as lw
print("loading")
def inputs():
    return [np.ones((4, 8), np.float32), 2]
def main(x, factor):
    {body}
"""


def job(tmp_path, body):
    (tmp_path / "job.py").write_text(JOB.format(body=body))
    return "job.py"


def test_the_example_becomes_one_launch(lanewise, tmp_path):
    done = lanewise("explain", EXAMPLE, "--dot", "a b.dot")
    assert done.status == 0, done.err
    assert "-> 1, bytes moved 48.0 MiB -> 8.0 MiB" in done.out
    assert "+1 Fused" in done.out
    assert (tmp_path / "a b.dot").read_text().startswith('digraph "main"')


def test_json_says_what_each_pass_did(lanewise, tmp_path):
    file = job(tmp_path, "lw.sin(x); return lw.exp(x * 1) * factor + lw.exp(x)")
    done = lanewise("explain", file, "--device", "cpu", "--json")
    steps = json.loads(done.out)["steps"]
    first = {step["name"]: step["changes"] for step in reversed(steps)}
    assert first["pruning"] == {"Sin": -1}
    assert first["algebra"] == {"Multiply": -1}
    assert first["common_subexpressions"] == {"Exp": -1}
    assert first["fusion"] == {"Add": -1, "Exp": -1, "Fused": 1, "Multiply": -1}
    assert [steps[-1][x] for x in ("launches", "bytes_moved", "bytes_allocated")] == [1, 256, 128]


def test_a_branch_on_a_tensor_is_reported_by_its_line(lanewise, tmp_path):
    done = lanewise("explain", job(tmp_path, "return x if x[0, 0] > 0 else -x"))
    assert done.status == 2
    assert "job.py:7" in done.err
    assert "lw.cond" in done.err


def test_a_missing_folder_is_refused_first(lanewise):
    done = lanewise("explain", EXAMPLE, "--dot", "missing/graph.dot")
    assert (done.status, done.out) == (2, "")
    assert "no folder missing" in done.err
