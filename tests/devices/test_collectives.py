import numpy as np
import pytest

import lanewise as lw
from lanewise.testing import assert_close, check_gradients

REDUCTIONS = {"sum": np.sum, "mean": np.mean, "prod": np.prod, "max": np.max, "min": np.min}
COLLECTIVES = {
    "all_gather": lambda p, x: p.all_gather(x, axis=1),
    "broadcast": lambda p, x: p.broadcast(x, root=1),
    **{f"all_reduce {how}": lambda p, x, how=how: p.all_reduce(x, how) for how in REDUCTIONS},
    **{f"scatter {how}": lambda p, x, how=how: p.reduce_scatter(x, how, 1) for how in REDUCTIONS},
}


def draws(count, shape=(2, 6)):
    return np.random.default_rng(0).normal(size=(count, *shape))


def assert_parts(x, expected):
    parts = x.device.unpack(x)
    assert tuple(part.device for part in parts) == x.device.devices
    for part, wanted in zip(parts, expected, strict=True):
        assert_close(part, wanted)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_reductions(pair, reduction):
    data = draws(2)
    data[1, 0, 0] = np.nan
    x, total = pair.pack(data), REDUCTIONS[reduction](data, axis=0)
    assert_parts(pair.all_reduce(x, reduction), [total] * 2)
    assert_parts(pair.reduce_scatter(x, reduction, axis=-1), np.split(total, 2, axis=1))
    assert_parts(x, data)


def test_gather_and_broadcast(pair):
    x = pair.pack(data := draws(2))
    assert_parts(pair.all_gather(x.T), [np.concatenate([part.T for part in data])] * 2)
    assert_parts(pair.all_gather(pair.replica_ids()), [np.arange(2)] * 2)
    assert_parts(pair.broadcast(x, root=1), [data[1]] * 2)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_result_is_new_memory(registrations, name, count):
    device = lw.parallel_device(["cpu"] * count)
    x = device.pack(data := draws(count))
    y = device.broadcast(x) if name == "broadcast" else COLLECTIVES[name](device, x)
    before = [part.numpy() for part in device.unpack(y)]
    y += device.replica_ids("float64") + 1
    assert_parts(y, [part + i + 1 for i, part in enumerate(before)])
    assert_parts(x, data)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_empty_tensors(cpus, name):
    assert COLLECTIVES[name](cpus, lw.ones((0, 3), device=cpus)).size == 0


def test_narrow_floats_are_rounded_once(cpus):
    x = cpus.scalars([2048, 1, 1], "float16")
    assert_parts(cpus.all_reduce(x), [np.float16(2050)] * 3)
    assert_parts(
        cpus.all_reduce(cpus.scalars([60000] * 3, "float16"), "mean"), [np.float16(60000)] * 3
    )


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_gradients_match_differences(cpus, name, traced):
    def f(*parts):
        return lw.stack(cpus.unpack(lw.sin(COLLECTIVES[name](cpus, cpus.pack(parts)))))

    check_gradients(lw.function(f) if traced else f, *map(lw.asarray, draws(3, (2, 3))))


def test_the_gradient_of_a_product_survives_a_zero(cpus):
    grad = lw.grad(lambda x: cpus.all_reduce(x, "prod"))(cpus.scalars([0.0, 2.0, 5.0]))
    assert_parts(grad, np.float64([30, 0, 0]))
