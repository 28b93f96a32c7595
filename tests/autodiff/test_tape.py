import gc
import weakref

import numpy as np
import pytest

import lanewise as lw
from lanewise.plugin_api.errors import FailedPreconditionError, MissingGradientError
from lanewise.testing import assert_close, check_gradients

DOUBLE = lw.RawKernel('extern "C" __global__ void twice(double* x) { *x *= 2; }', "twice")


def recorded(fn, *inputs, persistent=False):
    with lw.GradientTape(persistent) as tape:
        tape.watch(inputs)
        return tape, fn(*inputs)


def test_only_what_depends_on_a_watched_float_is_recorded():
    x, other, count = lw.asarray(2.0), lw.asarray(3.0), lw.asarray(4)
    with lw.GradientTape() as tape:
        tape.watch([x, count, x])
        y = x * other + x
        with tape.stop_recording():
            paused = x * x
        results = [y, other * 2, count * 2, x > 1, paused, lw.stop_gradient(x)]
    assert [tape.is_recorded(z) for z in results] == [True, *[False] * 5]
    assert tape.gradient(y, x).item() == 4


def test_one_gradient_unless_persistent():
    x = lw.asarray(3.0)
    tape, y = recorded(lw.square, x, persistent=True)
    assert [tape.gradient(y, x).item() for _ in range(2)] == [6, 6]
    tape, y = recorded(lw.square, x)
    tape.gradient(y, x)
    with pytest.raises(RuntimeError, match="persistent=True"):
        tape.gradient(y, x)


def test_seeds_and_unconnected_sources():
    x, idle = lw.asarray([1.0, 2]), lw.ones(3)
    tape, y = recorded(lambda x, idle: x * x, x, idle, persistent=True)
    assert tape.gradient(x, x).tolist() == [1, 1]
    assert tape.gradient([y, y], x, [np.array([1.0, 0]), None]).tolist() == [4, 4]
    assert tape.gradient(y, {"idle": idle}) == {"idle": None}
    assert tape.gradient(y, idle, unconnected_gradients="zero").tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="shape"):
        tape.gradient(y, x, lw.ones(3))


def test_gradients_can_be_written_to():
    x, y = lw.ones(2), lw.ones(2)
    first, second = lw.grad(lambda x, y: lw.sum(x + y), (0, 1))(x, y)
    first += 1
    assert (first.tolist(), second.tolist()) == ([2, 2], [1, 1])


@pytest.mark.parametrize("wrap", [lambda fn: fn, lw.function])
def test_nested_tapes_and_a_tape_that_records_its_own_gradient(wrap):
    cube, x = wrap(lambda x: lw.exp(3 * lw.log(x))), lw.asarray(2.0)
    with lw.GradientTape(persistent=True) as outer:
        outer.watch(x)
        inner, y = recorded(cube, x)
        slopes = [inner.gradient(y, x), outer.gradient(y, x)]
    assert [outer.gradient(slope, x).item() for slope in slopes] == pytest.approx([12, 12])


def test_an_inner_gradient_is_not_confused_with_an_outer():
    assert lw.grad(lambda x: x * lw.grad(lambda y: x + y)(x))(1.0).item() == 1


def test_value_and_grad_with_nesting_and_an_extra_result():
    def loss(scale, params):
        return scale * lw.sum(params["w"] ** 2) + params["b"][0], "extra"

    params = {"w": np.array([1.0, 2]), "b": [0.5]}
    for wrap in (lambda fn: fn, lw.function):
        (value, extra), grads = wrap(lw.value_and_grad(loss, 1, has_aux=True))(3, params)
        assert (value.item(), extra) == (15.5, "extra")
        assert (grads["w"].tolist(), grads["b"][0].item()) == ([6, 12], 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.grad(lw.exp)(lw.ones(2)), r"shape \(2,\). Add it up"),
        (lambda: lw.grad(lw.sum)(lw.arange(2)), "by floats; got int64"),
        (lambda: lw.grad(lw.sum, 1)(lw.ones(2)), "argnums has 1"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(lw.errors.Error, match=message):
        call()


def test_a_tape_keeps_only_what_a_gradient_needs():
    x = lw.ones(2)
    with lw.GradientTape() as tape:
        tape.watch(x)
        summand, needed, abandoned = x + 1, x + 2, x + 3
        y = summand + lw.sin(needed)
        lw.sin(abandoned)
    storages = [weakref.ref(z.storage) for z in (summand, needed, abandoned)]
    gc.disable()
    try:
        del summand, needed, abandoned
        assert [storage() is not None for storage in storages] == [False, True, False]
        assert_close(tape.gradient(y, x), np.full(2, 1 + np.cos(3)))
        assert storages[1]() is None
    finally:
        gc.enable()


def test_a_write_within_the_block_keeps_the_old_value():
    def fn(x):
        y = lw.exp(x)
        z = y * y
        y[0] = 0
        y *= x
        return z + y

    check_gradients(fn, np.array([0.3, -1]))


def test_a_write_after_the_block_is_refused():
    x = lw.ones(2)
    tape, y = recorded(lw.sin, x)
    x += 1
    with pytest.raises(FailedPreconditionError, match=r"Sin needs .* since been written"):
        tape.gradient(y, x)


def with_kernel(op, function):
    @op.kernel("CPU")
    def _(ctx):
        for index, result in enumerate(function(*(x.numpy() for x in ctx.inputs))):
            ctx.set_output(index, np.asarray(result))

    return op


def test_a_custom_gradient_serves_every_mode(define):
    both = define(outputs=["sine: T", "cosine: T"], attrs=["T: type", "unit: float = 1.0"])
    with_kernel(both, lambda x: (np.sin(x), np.cos(x)))

    @both.gradient
    def _(grad, out, x, *, unit):
        return ((grad[0] * out[1] - grad[1] * out[0]) * unit,)

    x = np.array([0.3, 2])
    for fn in (both, lambda x: both(x)[1], lw.function(lambda x: both(x * x)[0])):
        check_gradients(fn, x)
    with pytest.raises(AssertionError, match=r"order 1 \(reverse\).*finite differences give"):
        check_gradients(lambda x: both(x, unit=1.001), x)
    with pytest.raises(lw.errors.AlreadyExistsError):
        both.not_differentiable()


def test_check_gradients_finds_a_wrong_second_derivative_and_refuses_float32():
    with pytest.raises(AssertionError, match="order 2"):
        check_gradients(lambda x: 2 * x * (s := lw.stop_gradient(x)) - s * s, np.ones(2))
    with pytest.raises(TypeError, match="need float64"):
        check_gradients(lw.exp, np.ones(2, np.float32))


@pytest.mark.parametrize("wrap", [lambda fn: fn, lw.function])
def test_a_missing_gradient_names_the_op_once_it_is_needed(define, wrap):
    op, x = with_kernel(define(), lambda x: [x * 2]), lw.asarray(1.0)
    assert lw.grad(lambda x: wrap(lambda x: (x * 3, op(x)))(x)[0])(x).item() == 3
    for derive in (lw.grad(wrap(op)), lambda x: lw.jvp(wrap(op), [x], [x])):
        with pytest.raises(MissingGradientError, match=f"{op.name} has no gradient"):
            derive(x)
    op.not_differentiable()
    assert lw.grad(wrap(lambda x: x * op(x)))(x).item() == 2


def test_a_raw_launch_has_no_gradient(gpu):
    def fn(x):
        DOUBLE[1, 1](y := x * 1)
        return y

    with pytest.raises(MissingGradientError, match="the kernel twice has no gradient"):
        lw.grad(fn)(lw.asarray(1.0))


@pytest.mark.parametrize(
    ("rule", "message"), [(lambda g: (g, g), "has 1 inputs"), (lambda g: (g[None],), "must return")]
)
def test_a_gradient_functions_result_is_checked(define, rule, message):
    op = with_kernel(define(), lambda x: [x * 2])
    op.gradient(lambda grad, out, x: rule(grad))
    with pytest.raises(FailedPreconditionError, match=message):
        lw.grad(op)(1.0)


def test_a_traced_function_has_gradients_by_what_it_captures(device):
    weight, x = lw.asarray([1.0, 2]), lw.asarray([3.0, 4])
    f = lw.function(lambda x: lw.sum((x * weight) ** 2))
    for expected in ([18, 64], [36, 96], [54, 128]):
        tape, y = recorded(lambda weight: f(x), weight)
        assert tape.gradient(y, weight).tolist() == expected
        weight += 1
    assert f.trace_count == 1


def test_the_backward_pass_of_a_traced_function_is_fused(sim):
    f, x = lw.function(lambda x: lw.tanh(x) * lw.exp(x) + x), lw.asarray(np.linspace(0, 1, 64))
    tape, y = recorded(f, x)
    with lw.sim.profile() as profile:
        gradient = tape.gradient(y, x, x)
    assert len(profile.launches) == 1
    x = x.numpy()
    assert_close(gradient, x * (np.exp(x) * (np.tanh(x) + np.cosh(x) ** -2) + 1))


def test_a_random_mask_is_the_same_both_ways():
    f, x = lw.function(lambda x: x * (lw.random.uniform(x.shape) < 0.5)), lw.ones(64)
    tape, y = recorded(f, x)
    assert tape.gradient(y, x).tolist() == y.tolist()


def largest_then_cleared(y):
    largest = lw.max(y, axis=1)
    total = lw.sum(largest)
    largest[...] = 0
    return total


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: lw.sum(lw.max(y, axis=1)),
        lambda y: lw.sum(lw.where(y >= lw.sort(y, axis=1)[:, -2:-1], y, 0)),
        largest_then_cleared,
    ],
)
def test_a_traced_backward_pass_chooses_the_elements_that_the_forward_one_did(loss):
    def fn(x):
        y = lw.tanh(x)
        # The running sum keeps tanh out of any fused kernel, whose last bit may differ.
        return lw.sum(lw.cumulative_sum(y, axis=0)) + loss(y)

    x = np.random.default_rng(0).standard_normal((50, 50))
    assert_close(lw.grad(lw.function(fn))(x), lw.grad(fn)(x))
