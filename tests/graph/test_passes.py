import numpy as np
import pytest

import lanewise as lw
from tests.graph.helpers import NO_FUSION, normal, working_ops

SPECIAL = np.array([0.0, -0.0, 1.5, -3, 1e-45, 3e38, np.inf, -np.inf, np.nan], np.float32)

CASES = {
    "unused": (lambda x: (lw.exp(x), lw.sin(x))[1], "Sin"),
    "constants": (lambda x: x * lw.sum(lw.sqrt(lw.arange(4, dtype=x.dtype))), "Multiply"),
    "repeats": (lambda x: (x + 2) * (2 + x), "Add Multiply"),
    "repeated views": (lambda x: x[1:] * 2 + x[1:] * 2, "Multiply Add"),
    "other attributes": (lambda x: lw.var(x) + lw.var(x, correction=1), "Var Var Add"),
    "zeros' order": (lambda x: lw.maximum(x, 0) / lw.maximum(0, x), "Maximum Maximum Divide"),
    "neutral": (lambda x: lw.abs((x * 1 / 1 - 0.0 + -0.0) ** 1), "Abs"),
    "plus zero": (lambda x: x + 0, "Add"),
    "times zero": (lambda x: x * 0, "Multiply"),
    "minus itself": (lambda x: x - x, "Subtract"),
    "integer plus zero": (lambda x: ~(x.view(lw.int32) + 0), "BitwiseInvert"),
    "two negations": (lambda x: lw.abs(lw.negative(-x)), "Abs"),
    "widened and back": (lambda x: lw.abs(x.astype(lw.float64).astype(x.dtype)), "Abs"),
    "narrowed and back": (lambda x: x.astype(lw.float16).astype(x.dtype), "Cast Cast"),
    "by a power of two": (lambda x: x / 8, "Multiply"),
    "by three": (lambda x: x / 3, "Divide"),
    "a known choice": (lambda x: lw.abs(lw.where(lw.asarray(True), x, lw.exp(x))), "Abs"),
    "a copy that is returned": (lambda x: x * 1, "Copy"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_pass_gives_the_same_bits(name):
    fn, ops = CASES[name]
    f, x = lw.function(fn, passes=NO_FUSION, strict=True), lw.asarray(SPECIAL)
    assert working_ops(f.graph(x)) == ops.split()
    got, wanted = f(x).numpy(), fn(x).numpy()
    assert got.dtype == wanted.dtype
    np.testing.assert_array_equal(got, wanted)
    assert (np.signbit(got) == np.signbit(wanted))[wanted == 0].all()


def test_a_large_constant_is_not_kept():
    graph = lw.function(lambda x: x + lw.arange(100_000), passes=NO_FUSION).graph(lw.asarray(1))
    assert working_ops(graph) == ["Range", "Add"]


def test_an_error_in_a_constant_is_raised_by_the_call():
    f = lw.function(lambda: lw.take(lw.ones(2), lw.asarray([5])))
    f.graph()
    with pytest.raises(IndexError):
        f()


@pytest.mark.parametrize(("reuse", "allocations"), [(True, 3), (False, 20)])
def test_a_chain_needs_two_buffers_and_its_result(reuse, allocations):
    def chain(x):
        for _ in range(20):
            x = lw.sin(x)
        return x

    f, x = lw.function(chain, passes=NO_FUSION | {"buffer_reuse": reuse}), normal(100_000)
    assert f.explain(x)[-1].bytes_allocated == allocations * x.nbytes
    expected = chain(x).tolist()
    f(x)
    before = x.device.allocator_stats().num_allocs
    result = f(x)
    assert x.device.allocator_stats().num_allocs - before == allocations
    assert result.tolist() == expected
