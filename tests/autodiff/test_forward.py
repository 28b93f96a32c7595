import numpy as np
import pytest

import lanewise as lw
from lanewise.testing import assert_close

WRAPS = pytest.mark.parametrize("wrap", [lambda fn: fn, lw.function], ids=["eager", "traced"])


def test_tangents_are_looked_up_after_the_block():
    x, other = lw.asarray([1.0, 2]), lw.asarray([5.0, 7])
    with lw.ForwardAccumulator(x, [1.0, 0]) as accumulator:
        accumulator.watch(x, lw.asarray([0.0, 2]))
        y, unrelated = x * other + other, other * 2
    assert accumulator.jvp(y).tolist() == [5, 14]
    assert accumulator.jvp(unrelated) is None
    assert accumulator.jvp(unrelated, "zero").tolist() == [0, 0]


def test_mistakes():
    x = lw.ones(2)
    with pytest.raises(ValueError, match="twice"):
        lw.ForwardAccumulator([x, x], [x, x])
    with pytest.raises(ValueError, match="shape"):
        lw.ForwardAccumulator(x, lw.ones(3))
    with lw.ForwardAccumulator(x, x) as accumulator, pytest.raises(ValueError, match="already"):
        accumulator.__enter__()


@WRAPS
def test_an_outer_accumulator_sees_an_inner_ones_tangents(wrap):
    x = lw.asarray(1.1)
    with lw.ForwardAccumulator(x, 1.0) as outer, lw.ForwardAccumulator(x, 1.0) as inner:
        y = wrap(lambda x: x**3.5)(x)
        slope = inner.jvp(y)
        assert inner.jvp(outer.jvp(y)) is None
    assert [slope.item(), outer.jvp(slope).item()] == pytest.approx([4.4417057, 10.094786])


@WRAPS
def test_forward_over_backward(wrap):
    gradient = lw.grad(wrap(lambda v: lw.sum(v**3)))
    product = wrap(lambda v, direction: lw.jvp(gradient, [v], [direction])[1])
    assert product(lw.asarray([1.0, 2]), lw.asarray([1.0, 0])).tolist() == [6, 0]


@WRAPS
def test_batched_tangents_give_a_jacobian(wrap):
    matrix, x = np.arange(6.0).reshape(2, 3) / 9, np.array([0.1, 0.2, 0.3])
    _, columns = lw.jvp(wrap(lambda x: lw.exp(matrix @ x)), [x], [np.eye(3)], batched=True)
    assert_close(columns.T, np.exp(matrix @ x)[:, None] * matrix)


def test_a_tangent_goes_with_its_tensor():
    x, device = lw.ones(100_000), lw.device("cpu")
    with lw.ForwardAccumulator(x, x):
        before = device.allocator_stats().bytes_in_use
        y = lw.exp(x)
        assert device.allocator_stats().bytes_in_use - before >= 2 * x.nbytes
        del y
        assert device.allocator_stats().bytes_in_use == before


def test_a_custom_tangent_comes_before_the_gradient(define):
    op = define()
    op.kernel("CPU")(lambda ctx: ctx.set_output(0, ctx.input(0) * 2))
    op.gradient(lambda grad, out, x: (grad * 2,))
    assert lw.jvp(op, [1.0], [3.0])[1].item() == 6
    op.tangent(lambda tangents, out, x: tangents[0] * 10)
    assert lw.jvp(op, [1.0], [3.0])[1].item() == 30
