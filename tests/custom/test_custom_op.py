import copy
import math
from typing import Literal

import numpy as np
import pytest
from numba import cuda

import lanewise as lw
from lanewise.testing import assert_close, check_gradients

SOURCE = """
template <class T, int POWER = 1>
__global__ void scale(T* y, const T* x, double factor, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = T(double(x[i]) * (POWER == 2 ? factor * factor : factor));
}
"""
CONSTANT = "__global__ void constant(ELEMENT* y) { *y = IS_ON ? VALUE : 0; }"
MACROS = {"ELEMENT": lw.float32, "IS_ON": True, "VALUE": 0}
template = lw.RawTemplate(SOURCE, "scale")


@lw.custom_op
def scale(x, factor: float = 2.0):
    """Multiply."""
    y = lw.empty_like(x)
    template(x.dtype)[(x.size + 63) // 64, 64](y, x, factor, x.size)
    return y


@scale.gradient
def _(grad, _, x, *, factor):
    return scale(grad, factor)


@lw.kernel
def exponential(y, total, x):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = math.exp(x[i])
        cuda.atomic.add(total, 0, y[i])


def sum_of_exp(saves):
    """Its gradient is the saved value."""

    @lw.custom_op(saved=["each"], target="DEFAULT")
    def sum_exp(x):
        return lw.sum(lw.exp(x)), lw.exp(x)

    @sum_exp.gradient
    def _(grad, out, x, *, each):
        saves.append(each)
        return grad * each

    return sum_exp


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "int16"])
def test_the_dtype_chooses_the_instance(gpu, dtype):
    x = lw.asarray(np.arange(70).reshape(7, 10), dtype=dtype)
    y = scale(x.T, factor=-2)
    assert (y.dtype, y.tolist()) == (x.dtype, (-2 * np.arange(70).reshape(7, 10).T).tolist())


def test_it_is_an_op_and_is_called_as_the_function(gpu):
    x = lw.ones(3)
    assert scale(x, 3).tolist() == scale(factor=3, x=x).tolist() == [3] * 3
    assert scale(lw.ones((0, 3))).shape == (0, 3)
    assert scale.infer(x) == [lw.TensorSpec(lw.float64, (3,))]
    assert (lw.get_op("scale"), copy.deepcopy(scale), scale.__doc__) == (scale, scale, "Multiply.")
    with pytest.raises(TypeError, match="'factor' must be of kind float"):
        scale(x, factor="2")
    with pytest.raises(TypeError, match="scale: too many positional"):
        scale(x, 1, 2)
    with pytest.raises(LookupError, match="scale has no kernel for cpu:0"):
        scale(x.to("cpu"))
    check_gradients(scale, x)


def test_template_arguments_and_macros(gpu):
    y, constant = lw.ones(1, dtype=lw.float32), lw.RawTemplate(CONSTANT, "constant")
    template(lw.float32, 2)[1, 1](y, y, 3, 1)
    assert y.item() == 9
    assert template("float32", 2).name == "scale<float, 2>"
    assert template(y.dtype, 2) is template(y.dtype, 2) is not template(y.dtype, 1)
    for macros, expected in [({"VALUE": 1}, 1), ({"VALUE": -0.5}, -0.5), ({"IS_ON": False}, 0)]:
        constant(**MACROS | macros)[1, 1](y)
        assert y.item() == expected


def test_a_template_takes_no_text_and_reports_the_users_line(sim):
    for wrong in ("float>(); int x", lw.ones(1), float("inf"), [1]):
        with pytest.raises(TypeError, match="dtype"):
            template(wrong)
    with pytest.raises(ValueError, match="name of a macro"):
        template(**{"A=1 -G": 1})
    with pytest.raises(TypeError, match="choose an instance first"):
        template[1, 1]
    y = lw.ones(1)
    template(y.dtype)[1, 2](y, y, 1, 2)
    with pytest.raises(lw.errors.KernelFault) as fault:
        y.numpy()
    assert (fault.value.file, fault.value.line) == (__file__, 16)


def test_several_outputs_from_a_numba_kernel(gpu):
    @lw.custom_op
    def exp_and_sum(x) -> tuple[lw.Tensor, lw.Tensor]:
        y, total = lw.empty_like(x), lw.zeros(1)
        exponential[1, 32](y, total, x)
        return y, total

    exp_and_sum.gradient(lambda grads, outs, x: (grads[0] + grads[1]) * outs[0])
    x = np.linspace(0, 1, 5)
    for function in (exp_and_sum, lw.function(exp_and_sum)):
        y, total = function(lw.asarray(x))
        assert_close(y, np.exp(x))
        assert_close(total, [np.exp(x).sum()])
        check_gradients(function, lw.asarray(x))


@pytest.mark.parametrize("wrap", [lambda f: f, lw.function])
def test_a_saved_value_reaches_only_the_gradient(device, wrap):
    op, x = wrap(sum_of_exp(saves := [])), lw.asarray([0.0, 1.0])
    assert_close(op(x), 1 + np.e)
    assert_close(wrap(lw.grad(op))(x), [1, np.e])
    assert [each.shape for each in saves] == [(2,)]
    check_gradients(op, x, order=1)


@pytest.mark.parametrize("wrap", [lambda f: f, lw.function])
def test_a_second_derivative_never_takes_a_saved_value_for_a_constant(wrap):
    op, x = sum_of_exp([]), lw.asarray([0.0, 1.0])
    slope = wrap(lw.grad(op))
    for second in (lw.grad(lambda x: lw.sum(slope(x))), lambda x: lw.jvp(slope, [x], [x])):
        with pytest.raises(LookupError, match="sum_exp has no second derivative"):
            second(x)
    op.decomposition(lambda x: (lw.sum(lw.exp(x)), lw.exp(x)))
    check_gradients(wrap(op), x)


def test_the_long_form_saves_too(define):
    op = define(saved=["sign: T"])
    op.decomposition(lambda x: (lw.abs(x), lw.sign(x)))
    op.gradient(lambda grad, _, x, sign: grad * sign)
    op.tangent(lambda tangents, _, x, sign: tangents[0] * sign)
    assert op(lw.asarray([-2.0])).tolist() == [2]
    check_gradients(op, lw.asarray([-2.0, 3.0]), order=1)


def test_an_output_that_the_gradient_ignores_is_not_kept(sim):
    x = lw.ones(2**16)
    before = sim.allocator_stats().bytes_in_use
    with lw.GradientTape() as tape:
        tape.watch(x)
        y = scale(x)[:1].copy()
    assert sim.allocator_stats().bytes_in_use - before < x.nbytes
    assert tape.gradient(y, x)[:2].tolist() == [2, 0]


def test_one_trace_serves_all_sizes(gpu):
    @lw.custom_op
    def heads(x):
        y = lw.empty((x.shape[0] // 2, 2), dtype=x.dtype)
        template(x.dtype)((1,), (y.size,), (y, x, 1.0, y.size))
        template(x.dtype)[y.size, 1](y, y, 3.0, y.size)
        return y

    signature = [lw.TensorSpec(lw.float64, (None,))]
    function = lw.function(lambda x: heads(x) + 1, input_signature=signature)
    for size in (4, 9, 6):
        assert function(lw.ones(size)).tolist() == [[4, 4]] * (size // 2)
    assert function.trace_count == 1


def test_optional_inputs_lists_and_kinds_of_attribute(device):
    @lw.custom_op(target="DEFAULT")
    def mix(
        xs: list[lw.Tensor],
        Bias=None,
        *,
        weights: tuple[float, ...],
        mode: Literal["sum", "mean"] = "sum",
        dtype: np.dtype = lw.float64,
        negate=False,
    ):
        total = sum(x * weight for x, weight in zip(xs, weights, strict=True))
        total = total / (len(xs) if mode == "mean" else 1) + (0 if Bias is None else Bias)
        return (-total if negate else total).astype(dtype)

    mix.gradient(lambda grad, _, xs, bias, weights, **rest: ([grad * w for w in weights], grad))
    x = lw.ones(2)
    assert mix([x, x], weights=[1, 2]).tolist() == [3, 3]
    y = mix([x, x], x, weights=(1, 3), mode="mean", dtype="int8", negate=True)
    assert (y.dtype, y.tolist()) == (lw.int8, [-3, -3])
    with pytest.raises(ValueError, match="'mode' must be one of sum, mean"):
        mix([x], weights=[1], mode="max")
    for bias in (x, None):
        function = lw.function(lambda xs, bias: mix(xs, bias, weights=[1, 2]))
        check_gradients(function, [x, x * 2], bias)


def test_writes_must_be_declared(gpu):
    def halve(x):
        template(x.dtype)[1, 32](x, x, 0.5, x.size)

    x = lw.ones((2, 2))
    step = lw.custom_op(halve, writes=["x"])
    assert step(x[:, 0]) is None
    lw.function(lambda x: (step(x), step(x)))(x)
    assert x.tolist() == [[0.125, 0.25]] * 2
    with pytest.raises(RuntimeError, match=r"wrote to its input 'x'.*writes=\['x'\]"):
        lw.custom_op(halve, outputs=0)(x)


def test_outputs_share_no_memory(device):
    x = lw.ones(2)
    same, first, second = lw.custom_op(lambda x: (x, y := x * 2, y), outputs=3, target="DEFAULT")(x)
    same += 1
    first += 1
    assert (x.tolist(), second.tolist()) == ([1, 1], [2, 2])


def test_a_function_that_needs_values():
    def positive(x):
        return x.numpy()[x.numpy() > 0]

    x = lw.asarray([-1.0, 2.0])
    assert lw.custom_op(lambda x: np.cbrt(x.numpy()), target="CPU")(x).tolist()[0] == -1
    with pytest.raises(ValueError, match="infer="):
        lw.custom_op(positive, target="CPU")(x)
    op = lw.custom_op(positive, target="CPU", infer=lambda x: lw.TensorSpec(x.dtype, (None,)))
    assert op(x).tolist() == [2]


def test_random_draws_are_never_merged():
    def noise(x):
        return x + lw.random.normal(x.shape)

    with pytest.raises(ValueError, match="stateful=True"):
        lw.custom_op(noise, target="CPU")(lw.ones(4))
    op = lw.custom_op(noise, target="CPU", stateful=True)
    assert lw.any(lw.function(lambda x: op(x) != op(x))(lw.ones(4)))


def annotated(x, *, size: dict): ...
def late(factor: float, x): ...


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (annotated, {}, "annotated: annotate the attribute 'size'"),
        (late, {}, "'x' must be positional, and come before the attributes"),
        (lambda *xs: xs, {}, r"list\[lw.Tensor\]"),
        (lambda x: x, {"writes": ["y"]}, "'y', which is no input"),
        (lambda x: x, {"saved": "mean"}, "lists of names"),
        (lambda x: x, {"saved": ["x"]}, "the name 'x' twice"),
        (lambda x: x, {"name": "Add"}, "already defined"),
        (lambda x: x, {"name": "a b"}, "must match"),
        (lambda x: x, {"dtypes": ["float32"]}, "must be one of float32; got float64"),
        (lambda x: (x, x), {}, "declared with 1 outputs and 0 saved values, but returned"),
        (lambda x: 1.0, {}, "must return tensors"),
        ("GPU", {}, "options by keyword"),
    ],
)
def test_refusals(sim, function, options, message):
    with pytest.raises(lw.errors.Error, match=message):
        lw.custom_op(function, **options)(lw.ones(1))


def first_order_only(slope):
    """Twice x, with a gradient that a raw kernel computes."""

    @lw.custom_op
    def twice(x):
        return scale(x)

    @twice.gradient
    def _(grad, _, x):
        dx = lw.empty_like(x)
        template(x.dtype)[1, x.size](dx, grad, slope, x.size)
        return dx

    return twice


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_narrow_first_order_kernel_is_checked_against_a_reference(gpu, dtype):
    x, seen = lw.astype(lw.linspace(-3, 3, 50), dtype), []

    def reference(x):
        seen.append((x.dtype, x.device.platform))
        return x * 2

    check_gradients(first_order_only(2.0), x, reference=reference)
    assert set(seen) == {(lw.float64, "cpu")}
    with pytest.raises(AssertionError, match=r"order 1 \(reverse\) by float input 0 is not"):
        check_gradients(first_order_only(2.1), x, reference=reference)
    with pytest.raises(AssertionError, match="float output 0 is not the reference's"):
        check_gradients(first_order_only(2.0), x, reference=lambda x: x * 2 + 1)
    with pytest.raises(lw.errors.MissingGradientError, match="scale"):
        check_gradients(first_order_only(2.0), x, reference=reference, order=2)
    with pytest.raises(TypeError, match="reference="):
        check_gradients(first_order_only(2.0), x)


def test_a_reference_also_checks_higher_orders_and_both_modes(gpu):
    x, rows = lw.linspace(0.5, 2, 6, dtype="float32"), lw.asarray([4, 1, 1])

    def cube(x, rows, power=3):
        return {"y": x[rows] ** power}

    check_gradients(cube, x, rows, reference=cube, order=2, modes=["reverse", "forward"])

    def linear(x, rows):
        return cube(lw.stop_gradient(x), rows)["y"] + (x - lw.stop_gradient(x))[rows] * slopes

    slopes = 3 * x[rows] ** 2
    check_gradients(linear, x, rows, reference=cube)
    with pytest.raises(AssertionError, match="order 2"):
        check_gradients(linear, x, rows, reference=cube, order=2)
