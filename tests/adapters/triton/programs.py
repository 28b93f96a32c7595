"""Correct Triton programs. test_programs.py runs them with every check, and on a card."""

from typing import NamedTuple

import cupy as cp
import numpy as np
import pytest
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.adapters.triton.arrays import Array, empty

RANDOM = np.random.default_rng(0)


@triton.heuristics({"BLOCK": lambda arguments: triton.next_power_of_2(arguments["n"])})
@triton.jit
def softmax(x, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = x + tl.program_id(0) * n + i
    values = tl.load(row, mask=i < n, other=-float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(row, powers / tl.sum(powers), mask=i < n)


@pytest.mark.parametrize("n", [11, 50, 300])
def test_softmax_in_place_with_blocks_smaller_and_larger_than_the_threads(n):
    host = RANDOM.standard_normal((3, n))
    softmax[(3,)](x := Array(host), n)
    np.testing.assert_allclose(x.get(), np.exp(host) / np.exp(host).sum(1)[:, None], rtol=1e-5)


@triton.jit
def norms(x, out):
    values = tl.load(x + tl.program_id(0) * 128 + tl.arange(0, 128))
    tl.store(out + tl.program_id(0), tl.sum(values * values))


def test_replicas_of_a_sum_may_differ_in_their_last_bits():
    host = RANDOM.standard_normal((32, 128))
    norms[(32,)](Array(host), out := empty(32))
    np.testing.assert_allclose(out.get(), (host * host).sum(1), rtol=1e-5)


@triton.jit
def brain_sum(x, out):
    values = tl.load(x + tl.arange(0, 1024)).to(tl.bfloat16)
    tl.store(out, tl.sum(values * values))


def test_a_packed_sum_may_leave_one_half_unset():
    brain_sum[(1,)](Array([1] * 256 + [0] * 768, "e"), out := empty(1))
    assert out.get()[0] == 256


@triton.jit
def through_float8(x, out, KIND: tl.constexpr):
    i = tl.arange(0, 32)
    tl.store(out + i, tl.load(x + i).to(KIND).to(tl.float16))


def test_a_packed_conversion_may_leave_one_half_unset():
    kind = tl.float8e4nv if int(cp.cuda.Device().compute_capability) >= 89 else tl.float8e5
    through_float8[(1,)](Array([1.51] * 32, "e"), out := empty(32, "e"), kind)
    assert out.get().tolist() == [1.5] * 32


@triton.jit
def subtract_least(x):
    values = tl.load(x + tl.arange(0, 4))
    tl.store(x + tl.arange(0, 4), values - tl.min(values))


def test_replicas_pass_through_a_reduction_of_the_warp():
    subtract_least[(1,)](x := Array([5, 3, 4, 9], "i"))
    assert x.get().tolist() == [2, 0, 1, 6]


@triton.jit
def matmul(a, b, c, K, STEP: tl.constexpr):
    i, k = tl.arange(0, 64), tl.arange(0, STEP)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, STEP):
        left = tl.load(a + i[:, None] * K + start + k)
        total = tl.dot(left, tl.load(b + (start + k[:, None]) * 64 + i), total)
    tl.store(c + i[:, None] * 64 + i, total)


def test_a_pipelined_matmul():
    a, b = (RANDOM.standard_normal(shape).astype("e") for shape in ((64, 128), (128, 64)))
    matmul[(1,)](Array(a, "e"), Array(b, "e"), c := empty((64, 64)), 128, STEP=32)
    np.testing.assert_allclose(c.get(), a.astype("d") @ b.astype("d"), atol=1e-3)


@triton.jit
def product(a, b, c, N: tl.constexpr, K: tl.constexpr, EXACT_AFTER: tl.constexpr):
    i, k = tl.arange(0, N), tl.arange(0, K)
    left, right = tl.load(a + i[:, None] * K + k), tl.load(b + i * K + k[:, None])
    if EXACT_AFTER:
        left, right = left.to(tl.float8e5), right.to(tl.float8e5)
    result = tl.dot(left, right, max_num_imprecise_acc=EXACT_AFTER)
    tl.store(c + i[:, None] * N + i, result.to(tl.float16))


@pytest.mark.parametrize(("n", "warps", "exact_after"), [(16, 4, None), (64, 4, 32)])
def test_a_replicated_product_and_one_with_partial_sums(n, warps, exact_after):
    a, b = RANDOM.integers(-3, 4, (2, n, 64))
    c = empty((n, n), "e")
    product[(1,)](Array(a, "e"), Array(b, "e"), c, n, 64, exact_after, num_warps=warps)
    np.testing.assert_array_equal(c.get(), a @ b.T)


class Line(NamedTuple):
    slope: float
    start: object


@triton.jit
def scalars(out, line, flag, big, absent, half: tl.float16, brain: tl.bfloat16, byte: tl.int8):
    tl.static_assert(absent is None)
    tl.store(out, line.slope + tl.load(line.start))
    tl.store(out + 1, flag)
    tl.store(out + 2, big)
    tl.store(out + 3, half)
    tl.store(out + 4, brain)
    tl.store(out + 5, byte)


def test_every_kind_of_argument_arrives():
    out = empty(6, "d")
    scalars[(1,)](out, Line(0.5, Array([2])), True, -(2**40), None, 0.1, 1 + 3 / 256, -7)
    assert out.get().tolist() == [2.5, 1, -(2**40), float(np.float16(0.1)), 1 + 2 / 256, -7]


@triton.jit
def double_tile(source, target, n, BLOCK: tl.constexpr):
    made = tl.make_tensor_descriptor(target, [n, 32], [32, 1], [BLOCK, 32])
    start = tl.program_id(0) * BLOCK
    made.store([start, 0], 2 * source.load([start, 0]))


def test_tensor_descriptors_from_the_host_and_from_the_kernel():
    triton.set_allocator(lambda size, alignment, stream: empty(size, "b"))
    x, y = Array(host := RANDOM.standard_normal((20, 32)).astype("f")), empty((20, 32))
    double_tile[(2,)](TensorDescriptor(x, [20, 32], [32, 1], [16, 32]), y, 20, BLOCK=16)
    np.testing.assert_array_equal(y.get(), 2 * host)


@triton.jit
def take_a_ticket(counters, out, table, BLOCK: tl.constexpr):
    counter = counters + tl.program_id(0)
    ticket = tl.load(counter)
    if ticket >= 0:
        tl.store(counter, ticket + tl.load(table + ticket))
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), ticket)


@pytest.mark.parametrize(("block", "warps"), [(16, 4), (256, 1)])
def test_all_lanes_load_a_scalar_before_one_of_them_stores_it(block, warps):
    counters, out, table = Array([1, 2], "i"), empty((2, block), "i"), Array([3] * 8, "i")
    take_a_ticket[(2,)](counters, out, table, BLOCK=block, num_warps=warps)
    assert counters.get().tolist() == [4, 5]
    assert out.get().tolist() == [[1] * block, [2] * block]


@triton.jit
def scale(x, y, calls, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(calls + tl.program_id(0), tl.load(calls + tl.program_id(0)) + 1)
    tl.store(y + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


@pytest.mark.parametrize("block", [64, 512])
def test_replicas_raise_no_alarm_when_two_arguments_are_one_array(block):
    x, calls = Array(range(100)), Array([0, 0])
    scale[(2,)](x, x, calls, 100, BLOCK=block)
    assert (x.get().tolist(), calls.get().tolist()) == ([*range(0, 200, 2)], [1, 1])


def test_an_empty_grid_launches_nothing():
    scale[(0,)](x := Array([1]), x, x, 100, BLOCK=64)
    assert x.get().tolist() == [1]


def test_memory_of_the_host_is_refused():
    class OnHost(Array):
        def data_ptr(self):
            return host.ctypes.data

    host = np.zeros(100, "f")
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        scale[(1,)](OnHost(host), Array(host), Array(host), 100, BLOCK=64)


def test_too_much_shared_memory_raises_tritons_error():
    @triton.jit
    def stage(x, n):
        for start in tl.range(0, n, num_stages=17):
            i = start * 4096 + tl.arange(0, 4096)
            tl.store(x + i, tl.load(x + n * 4096 + i))

    with pytest.raises(triton.OutOfResources, match="shared memory"):
        stage[(1,)](empty(4), 0, num_warps=32)


def test_too_many_threads_raise_tritons_error():
    with pytest.raises(triton.OutOfResources, match="threads"):
        scale[(1,)](x := empty(100), x, x, 100, BLOCK=64, num_warps=64)


@triton.jit
def show(x):
    tl.device_print("x", tl.load(x + tl.arange(0, 32)))


@triton.jit
def show_both(x):
    tl.device_print("x", tl.load(x + tl.arange(0, 32)))
    tl.device_print("y", 2 * tl.load(x + tl.arange(0, 32)))


def test_each_device_print_has_its_own_values(capfd):
    show_both[(1,)](Array(range(32), "i"), num_warps=1)
    cp.cuda.Device().synchronize()
    lines = (f"({i:2}) {name}: {k * i}" for i in range(32) for k, name in enumerate("xy", 1))
    assert sorted(capfd.readouterr().out.splitlines()) == [f"pid (0, 0, 0) idx {x}" for x in lines]


@triton.jit(noinline=True)
def increment_apart(x):
    tl.store(x + tl.arange(0, 32), tl.load(x + tl.arange(0, 32)) + 1)


@triton.jit
def call_increment(x):
    increment_apart(x)


def test_replicas_in_a_function_that_is_not_inlined():
    call_increment[(1,)](x := Array(range(32), "i"), num_warps=4)
    assert x.get().tolist() == list(range(1, 33))


def test_device_print(capfd):
    show[(1,)](Array(range(32), "i"), num_warps=1)
    cp.cuda.Device().synchronize()
    expected = [f"pid (0, 0, 0) idx ({i:2}) x: {i}" for i in range(32)]
    assert sorted(capfd.readouterr().out.splitlines()) == expected
