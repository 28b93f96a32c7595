"""Values and sizes that break naive kernels."""

import numpy as np
import pytest

import lanewise as lw
from tests.kernels.reference import (
    EXP,
    assert_within,
    nn,
    random,
    reduction,
    softmax_along,
    unchecked,
)

pytestmark = pytest.mark.filterwarnings("error")

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("function", [lw.min, lw.max])
def test_nan_wins_a_reduction(device, function):
    assert np.isnan(function(lw.asarray(np.float32([NAN, -1, 0, 1]))).item())


@pytest.mark.parametrize("function", [lw.argmin, lw.argmax])
@pytest.mark.parametrize("start", [0, 300_001])
@unchecked
def test_the_first_nan_is_the_position_of_an_extreme(device, function, start):
    array = np.concatenate([np.zeros(start), [NAN, -1, 0, 1], [NAN] * start], dtype=np.float32)
    assert function(lw.asarray(array)).item() == start


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sorting_puts_nan_last_and_keeps_the_order_of_zeros(device, descending, dtype):
    x = lw.asarray([NAN, 0, -INF, -0.0, -NAN, 0, INF], dtype=dtype)
    expected = [0, 4, 6, 1, 3, 5, 2] if descending else [2, 1, 3, 5, 6, 0, 4]
    assert lw.argsort(x, descending=descending).tolist() == expected
    assert lw.sort(x, descending=descending).numpy().tobytes() == x.numpy()[expected].tobytes()
    assert lw.searchsorted(lw.sort(x), x[:2]).tolist() == [5, 1]
    assert lw.unique_counts(x).counts.tolist() == [1, 3, 1, 1, 1]


@pytest.mark.parametrize("shape", [(6, 1000), (6, 70_004)])
def test_norms_of_extreme_rows(device, shape):
    array = random(shape)
    array[0] = 0.1
    array[1, 0] = 1e6
    array[2, 700], array[3, -1] = INF, NAN
    array[4] += 100
    for name in ("layer_norm", "rms_norm"):
        op = nn(name, ulps=128 if shape[1] > 32_768 else 8)
        op.check(op.run(lw.asarray(array)), array)


def test_a_large_mean_does_not_drown_the_variance(device):
    array = random((70_001,)) + np.float32(1e4)
    assert_within(lw.var(lw.asarray(array)), array.var(dtype=np.float64), ulps=2000)


@pytest.mark.parametrize(("name", "axis"), [("min", 1), ("max", 0), ("sum", 0), ("sum", 1)])
def test_nan_and_infinity_stay_in_their_own_results(device, name, axis):
    # Large enough for the CPU's compiled loops and for the GPU's second pass.
    array = random((2052, 132))
    array[[0, 1000, 2051], [0, 77, 131]] = NAN
    array[[5, 6, 6], [3, 3, 4]] = INF, -INF, -INF
    op = reduction(name, axis)
    op.check(op.run(lw.asarray(array)), array)


@pytest.mark.parametrize("shape", [(8, 1000), (8, 33_000)])
def test_softmax_of_extreme_rows(device, shape):
    array = random(shape)
    array[0] += 3e38
    array[1] = np.finfo(np.float32).min
    array[2, :-3] = -INF
    array[3] = -INF
    array[4, 700] = INF
    array[5, -1] = NAN
    array[6, 0] = 200
    result = lw.nn.softmax(lw.asarray(array)).numpy()
    softmax_along(1).check(result, array)
    assert np.isnan(result).all(axis=1).tolist() == [False] * 3 + [True] * 3 + [False] * 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp_over_its_whole_range(device, dtype):
    info = np.finfo(dtype)
    edges = np.log([info.max, info.tiny, info.smallest_subnormal])
    special = [0, -0.0, INF, -INF, NAN, info.max, info.min, info.smallest_subnormal]
    sweep = np.linspace(edges[2] - 3, edges[0] + 3, 300_000 if device.host_memory else 3000)
    near = np.nextafter(edges, edges + 1), edges, np.nextafter(edges, edges - 1)
    array = np.concatenate([special, *near, sweep]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = np.exp(array.astype(np.longdouble)).astype(np.float64)
    assert_within(lw.exp(lw.asarray(array)), expected, ulps=2)


def test_complex_exp_at_the_edges(device):
    pairs = [(INF, 0), (-INF, 1), (-INF, INF), (NAN, 0), (0, INF), (89, 0.8), (200, 0), (0, 1e9)]
    array = np.array([complex(*pair) for pair in pairs], np.complex64)
    with np.errstate(all="ignore"):
        expected = np.exp(array.astype(np.complex128))
    parts = lw.exp(lw.asarray(array)).numpy().view(np.float32)
    assert_within(parts, expected.view(np.float64), EXP.ulps)


def test_overflow_is_silent_and_denormals_are_kept(device):
    x = lw.asarray(np.float32([3e38, 1e-45, INF, -0.0]))
    y = lw.asarray(np.float32([3e38, 1e-45, -INF, -0.0]))
    result = (x + y).numpy()
    np.testing.assert_array_equal(result, np.float32([INF, 3e-45, NAN, 0]))
    assert np.signbit(result[3])


@unchecked
def test_a_long_axis_of_ones(device):
    ones = lw.broadcast_to(lw.ones((2,), dtype="float32"), (20_000_000, 2))
    assert lw.sum(ones.copy(), axis=0).numpy().tolist() == [20_000_000, 20_000_000]
    assert lw.mean(ones.copy(), axis=0).tolist() == [1, 1]
    assert lw.cumulative_sum(ones[:, 0])[-1].item() == 20_000_000


@unchecked
def test_a_position_past_2_to_the_31(device):
    x = lw.zeros(2**31 + 1, dtype="uint8")
    x[-1] = 1
    assert (lw.argmax(x).item(), x[lw.asarray([2**31])].item()) == (2**31, 1)
    del x
    device.release_cached_memory()


def test_16_bit_floats_are_summed_wider(device):
    assert (lw.sum(lw.ones((3, 3000, 8), dtype="float16"), axis=1).numpy() == 3000).all()


def test_rounding_errors_do_not_pile_up(device):
    tenths = lw.asarray(np.full((100_000, 4), 0.1, np.float32))
    assert_within(lw.sum(tenths, axis=0), np.full(4, 100_000 * float(np.float32(0.1))), ulps=4)


@unchecked
def test_strides_past_2_to_the_31_bytes(device):
    # Only the view's pages are touched.
    row = 2**29 + 4
    view = lw.empty((2, row), dtype="float32")[:, :64]
    array = random((2, 64))
    view[...] = lw.asarray(array)
    assert_within(view + view, 2 * array)
    for op in (reduction("sum", 0), reduction("sum", 1), softmax_along(1)):
        op.check(op.run(view), array)
    assert_within(view @ view.T, array.astype(float) @ array.T, 8, scale=64)
    device.release_cached_memory()


def test_more_than_2_to_the_32_elements(card):
    x = lw.zeros((2**32 + 18,), dtype="int8")
    x[-1] = 7
    x[2**31] = 5
    assert (lw.max(x).item(), lw.sum(x).item(), lw.sum(x[1:] + x[1:]).item()) == (7, 12, 24)
    assert lw.sum(x.reshape(-1, 2), axis=0).numpy().tolist() == [5, 7]
    assert lw.max(x.reshape(-1, 2), axis=1)[-1].item() == 7
    del x
    card.release_cached_memory()
