"""What real kernels do gets no report, and the slips that are made in it are found."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest
from numba import cuda

import lanewise as lw

SOURCE = Path(__file__).with_name("idioms.cu")
NAMES = re.findall(r"^KERNEL\((\w+)\)", SOURCE.read_text(), re.MULTILINE)


@functools.cache
def module():
    return lw.RawModule(path=SOURCE)


def finding(device, name, seed):
    x = lw.asarray(np.random.default_rng(0).integers(1, 9, 256).astype(np.float32))
    out, scratch = lw.empty(256, dtype=np.float32), lw.empty(256, dtype=np.int32)
    with lw.sim.checks("all", seed=seed):
        module().get_function(name)[4, 64](out, x, lw.zeros(256, dtype=np.int32), scratch, 256)
    try:
        device.synchronize()
    except lw.errors.KernelFault as fault:
        return fault
    return None


@pytest.mark.parametrize("name", NAMES)
def test_verdict(each_form, name):
    for seed in (None, 1, 2, 3):
        fault = finding(each_form, name, seed)
        assert (fault.kind if fault else "good") == name.partition("_")[0], f"{seed=}: {fault}"


def test_one_tensor_as_two_arguments_written_at_different_widths(each_form):
    kernel = lw.RawKernel(
        """__global__ void both(int* words, int* same, int first) {
            words[threadIdx.x] = 1;
            ((char*)same)[first + threadIdx.x] = 2;
        }""",
        "both",
    )
    x = lw.zeros(40, dtype=np.int32)
    with lw.sim.checks("race"):
        kernel[1, 32](x, x, 128)
        each_form.synchronize()
        kernel[1, 32](x, x, 127)
    with pytest.raises(lw.errors.KernelFault, match="'words' or argument 'same'"):
        each_form.synchronize()


def test_an_atomic_needs_a_barrier_after_the_volatile_store_that_clears_its_word(each_form):
    kernel = lw.RawKernel(
        """__global__ void count(int* out, int meets) {
            __shared__ int counter;
            if (threadIdx.x == 0) *(volatile int*)&counter = 0;
            if (meets) __syncthreads();
            atomicAdd(&counter, 2);
            __syncthreads();
            out[threadIdx.x] = counter;
        }""",
        "count",
    )
    with lw.sim.checks("all"):
        kernel[3, 64](out := np.zeros(64, np.int32), 1)
        np.testing.assert_array_equal(out, 128)
        with pytest.raises(lw.errors.KernelFault, match=r"race fault.*'counter'"):
            kernel[3, 64](out, 0)


@lw.kernel
def sweeps(out, ring, twice):
    i, grid = cuda.grid(1), cuda.cg.this_grid()
    for step in range(3):
        ring[i] = i + step
        grid.sync()
        out[i] += ring[ring.size - 1 - i]
        if twice:
            grid.sync()


@pytest.mark.parametrize("blocks", [2, 5])
@pytest.mark.parametrize("seed", [None, 1])
def test_a_sweep_needs_a_grid_wide_sync_on_both_sides(each_form, blocks, seed):
    out, ring = (np.zeros(blocks * 32, np.int32) for _ in range(2))
    with lw.sim.checks("all", seed=seed):
        sweeps[blocks, 32](out, ring, True)
        np.testing.assert_array_equal(out, 3 * np.arange(out.size)[::-1] + 3)
        with pytest.raises(lw.errors.KernelFault, match=r"race fault.*'ring'"):
            sweeps[blocks, 32](out, ring, False)
