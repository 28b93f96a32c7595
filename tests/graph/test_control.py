import pytest

import lanewise as lw
from lanewise.testing import check_gradients
from tests.graph.helpers import assert_as_eager, normal


def signed_root(x, scale):
    return lw.cond(lw.sum(x) > 0, lambda y: lw.sqrt(y * y + 1) * scale, lambda y: -lw.exp(y), x)


def grown(x, rate):
    def body(state):
        return {"x": lw.sin(state["x"]) + state["x"] * rate, "steps": state["steps"] + 1}

    final = lw.while_loop(lambda state: lw.max(state["x"]) < 20, body, {"x": x, "steps": 0})
    return final["x"], final["steps"]


def collatz(n):
    def step(state):
        n, count = state
        return lw.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return lw.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def test_one_trace_takes_either_branch(device):
    f = lw.function(signed_root)
    for sign in (1, -1):
        assert_as_eager(signed_root, lw.abs(normal(3)) * sign, normal(), traced=f)
    assert f.trace_count == 1


def test_one_trace_loops_any_number_of_times(device):
    f = lw.function(grown)
    for start in (1, 10, 30):
        assert_as_eager(grown, lw.full(2, start, dtype=lw.float32), normal() * 0 + 2, traced=f)
    assert f.trace_count == 1


def test_a_branch_within_a_loop():
    assert [int(lw.function(collatz)(lw.asarray(n))) for n in (1, 6, 27)] == [0, 8, 111]
    assert "Cond(" in str(lw.function(collatz).trace(lw.asarray(1)))


def test_only_the_taken_branch_has_effects():
    counts = lw.zeros(2, dtype=int)

    def bump(which):
        counts[which] += 1

    f = lw.function(lambda flag: lw.cond(flag, lambda: bump(0), lambda: bump(1)))
    for flag in (True, True, False):
        f(lw.asarray(flag))
    assert counts.tolist() == [2, 1]


def test_a_loop_leaves_its_initial_state_alone():
    def fn(x):
        return lw.while_loop(lambda y: y[0] < 3, lambda y: y.__iadd__(1), x)

    assert assert_as_eager(fn, lw.zeros(2))(lw.zeros(2)).tolist() == [3, 3]


@pytest.mark.parametrize(("fn", "x"), [(signed_root, 0.5), (signed_root, -0.5), (grown, 1.0)])
def test_derivatives(fn, x):
    check_gradients(lw.function(fn), lw.asarray([x, x * 2]), lw.asarray(1.7))


def test_a_gradient_is_traced_through_a_loop():
    gradient = lw.grad(lambda x, rate: lw.sum(grown(x, rate)[0]), (0, 1))
    assert_as_eager(gradient, lw.asarray([1.0, 2]), lw.asarray(1.7))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: lw.cond(x > 0, lambda: x, lambda: x), "condition of one element"),
        (lambda x: lw.cond(x[0] > 0, lambda: x, lambda: x[1:]), r"float32\[3\] and float32\[2\]"),
        (lambda x: lw.while_loop(lambda i: i < 3, lambda i: i + 0.5, 0), r"int64\[\] and float64"),
    ],
)
def test_mistakes(fn, message):
    with pytest.raises(lw.errors.Error, match=message):
        lw.function(fn)(normal(3))
