"""Code starts as a draft, and is optimized once it has run long. No result may depend on that."""

import struct
import subprocess
import sys
import threading

import numpy as np
import pytest

import lanewise as lw
from lanewise.devices.sim import launch, module
from lanewise.devices.sim.checks.shadow.library import LIBRARY as CHECKS
from lanewise.devices.sim.native import jit, tiers
from lanewise.devices.sim.runtime.artifacts import Mode
from lanewise.devices.sim.runtime.matrices.library import LIBRARY as MATRICES
from lanewise.devices.sim.source import Source
from lanewise.kernels.compile.llvm.jit import Target

SOURCE = """
#include <cuda_fp16.h>
extern "C" __global__ void mixed(double* out, const float* x) {
    __shared__ float tile[64];
    int i = threadIdx.x;
    float a = x[i];
    tile[i] = a;
    __syncthreads();
    float b = tile[63 - i];
    unsigned u = __float_as_uint(a), v = __float_as_uint(b);
    double results[] = {
        a * b + a, a / b, sinf(a), __expf(b), __fadd_rd(a, b), fmaxf(a, b), sqrt((double)a),
        __half2float(__hmul(__float2half(a), __float2half(b))), __shfl_xor_sync(~0u, a, 5),
        (double)(int)a, (double)(u / v), (double)(u << (v & 63)), (double)__umulhi(u, v),
        __dmul_ru(a, 0.1), pow((double)a, (double)b), (double)__ballot_sync(~0u, a > b)};
    for (int k = 0; k < 16; ++k) out[16 * i + k] = results[k];
}
extern "C" __global__ void powers(unsigned* out, int n) {
    unsigned x = threadIdx.x;
    #pragma unroll 1
    for (int k = 0; k < n; ++k) x *= 3;
    out[threadIdx.x] = x;
}
"""
FIRST_PROGRAM = """
import os, numpy as np, lanewise as lw
from lanewise.devices.sim.native import tiers
racy = lw.RawKernel('extern "C" __global__ void k(int* x) { x[0] = threadIdx.x; }', "k")
def launch():
    try:
        with lw.device("sim"), lw.sim.checks("race"):
            racy[1, 64](np.zeros(1, np.int32))
    except lw.errors.KernelFault as fault:
        return str(fault)
tiers.LEAST_SECONDS = 1e9
found = launch()
assert "race" in found and len(tiers._libraries) == 2
assert all(library.is_draft for library in tiers._libraries)
tiers._optimize_libraries()
assert not any(library.is_draft for library in tiers._libraries)
assert launch() == found
if not os.fork():
    os._exit(launch() != found)
assert os.wait()[1] == 0
"""


@pytest.fixture
def loaded(sim, monkeypatch):
    """Collect the kernels that are loaded, none of which an earlier test has optimized."""
    load, found = module.SimModule.load, []

    def recording_load(self, *arguments):
        found.append(load(self, *arguments))
        return found[-1]

    monkeypatch.setattr(module.SimModule, "load", recording_load)
    monkeypatch.setattr(jit.Listing, "optimized_before", lambda self: None)
    return found


def test_both_tiers_give_the_same_numbers(loaded, monkeypatch):
    monkeypatch.setattr(tiers, "LEAST_SECONDS", 1e9)
    x = np.random.default_rng(0).standard_normal(64).astype(np.float32) * 9
    x[:8] = 0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 3e38, 2**31
    kernel, (draft, optimized) = lw.RawKernel(SOURCE, "mixed"), np.zeros((2, 64, 16))
    kernel[1, 64](draft, x)
    assert loaded[0].code.is_draft
    loaded[0].code.optimize()
    kernel[1, 64](optimized, x)
    np.testing.assert_array_equal(draft, optimized)
    np.testing.assert_allclose(draft[8:, 2], np.sin(x[8:].astype(float)), atol=1e-6)


def test_a_long_first_launch_moves_to_optimized_code_on_its_way(loaded, monkeypatch):
    optimize, seen = tiers.Code.optimize, []
    out, turns = lw.asarray(np.zeros(32, np.uint32)), 2_000_000

    def watched(code):
        seen.append(threading.current_thread().name)
        optimize(code)

    monkeypatch.setattr(tiers.Code, "optimize", watched)
    lw.RawKernel(SOURCE, "powers")[1, 32](out, turns)
    assert out.numpy().tolist() == [i * pow(3, turns, 2**32) % 2**32 for i in range(32)]
    assert seen[0] == "lanewise-optimizer"
    assert not loaded[0].code.is_draft


def test_a_brief_kernel_is_optimized_once_it_has_run_often(loaded):
    kernel = lw.RawKernel(SOURCE, "powers", options=["-DOFTEN"])
    out = lw.asarray(np.zeros(32, np.uint32))
    for _ in range(1000):
        kernel[1, 32](out, 2)
    assert out.numpy().tolist() == [*range(0, 9 * 32, 9)]
    assert not loaded[0].code.is_draft


def test_the_libraries_start_as_drafts_too(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", FIRST_PROGRAM], check=True)


@pytest.mark.slow
def test_the_libraries_and_kernels_compile_for_aarch64(sim):
    from lanewise.kernels import compile

    source = Source(compile.compile_cpp(compile.Source(SOURCE, "tiers.cu"), (8, 0)).ptx)
    modes = Mode(), Mode(lanes=8), Mode(checks=("race", "init"))
    kernels = [source.compile(name, mode) for name in ("mixed", "powers") for mode in modes]
    listings = [launch.scheduler_listing(), CHECKS.listing(), MATRICES.listing()]
    for listing in listings + [jit.Listing.from_bytes(kernel.code) for kernel in kernels]:
        for recipe in (jit.DRAFT, listing.recipe):
            code = jit.object_file(listing.text, recipe, Target("aarch64-unknown-linux-gnu"))
            # ELF's number for the machine.
            assert struct.unpack_from("<H", code, 18) == (183,)
