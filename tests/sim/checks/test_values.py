"""Unwritten bits, wrapped indices and NaNs are followed to their use, and no sooner reported."""

import functools
import math
import re
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from tests.sim.execution.kernels import Kernels, line_of

SOURCE = Path(__file__).with_name("values.cu")
NAMES = re.findall(r"^KERNEL\((\w+)\)", SOURCE.read_text(), re.MULTILINE)


@functools.cache
def module():
    return lw.RawModule(path=SOURCE)


def fault_of(device, launch, *checks):
    with lw.sim.checks(*checks):
        launch()
    try:
        device.synchronize()
    except lw.errors.KernelFault as fault:
        return fault
    return None


def finding(device, name, bug):
    out, scratch = (lw.empty(256, dtype=np.int32) for _ in range(2))
    x, kernel = lw.asarray(np.arange(256, dtype=np.int32)), module().get_function(name)
    return fault_of(device, lambda: kernel[1, 32](out, x, scratch, bug), "all")


@pytest.mark.parametrize("name", NAMES)
def test_verdict(each_form_if_slow, name):
    assert finding(each_form_if_slow, name, 0) is None
    fault = finding(each_form_if_slow, name, 1)
    assert (fault.kind if fault else "good") == name.partition("_")[0], fault
    assert fault is None or "// fault" in line_of(fault), fault


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("init_lane_outside_the_mask", "from lane 16, which has exited or is not in the shuffle"),
        ("init_local_array_filled_by_a_callee", "from offset 28 of an array in local memory"),
        ("init_printed", "and prints it"),
        ("memory_past_a_local_array", "at offset 32 of an array in local memory, out of bounds"),
        ("memory_before_a_local_array", "at offset -1 of an array in local memory"),
        ("overflow_before_the_cast", r"does not fit in 32 bits, and uses it in an address at"),
    ],
)
def test_message(sim, name, words):
    assert words in str(finding(sim, name, 1))


def test_a_tensor_that_was_written_whole_can_get_gaps_from_a_tile(sim):
    kernels = Kernels("""
    __global__ void fill(int4* out, int count) {
        __shared__ int4 tile;
        if (threadIdx.x < count) (&tile.x)[threadIdx.x] = 1;
        __syncthreads();
        if (threadIdx.x == 0) *out = tile;
    }
    __global__ void use(int* out, const int* x) { *out = 2 * x[3]; }""")
    out, x = lw.zeros(1, dtype=np.int32), lw.empty(4, dtype=np.int32)
    for count in (4, 3, 4):
        assert fault_of(sim, functools.partial(kernels.fill[1, 4], x, count), "init") is None
        fault = fault_of(sim, functools.partial(kernels.use[1, 1], out, x), "init")
        assert (fault is None) == (count == 4)


def test_unwritten_bytes_stay_so_in_a_tensor_that_was_filled(sim):
    kernels = Kernels("""
    __global__ void copy(int* out, const int* x) { out[threadIdx.x] = x[threadIdx.x]; }
    __global__ void use(int* out, const int* x, int at) { *out = 2 * x[at]; }""")
    with lw.sim.checks("init"):
        out, x = lw.asarray(np.zeros(8, np.int32)), lw.empty(8, dtype=np.int32)
        x[:4] = 1
        kernels.copy[1, 6](out, x)
    verdicts = [
        fault_of(sim, functools.partial(kernels.use[1, 1], x[:1].copy(), out, at), "init") is None
        for at in (3, 4, 5, 6)
    ]
    assert verdicts == [True, False, False, True]


# nan

floats = Kernels(r"""
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#define INF __int_as_float(0x7F800000)
__device__ __noinline__ float ratio(float a, float b) { return a / b; }  // callee
__global__ void make(float* out, const float* x, int which) {
    float a = x[0], b = x[1];
    if (which == 0) {
        float quotient = a / b;  // quotient
        out[0] = fminf(quotient, 1);
    } else if (which == 1) {
        float big = expf(a);  // exp
        out[1] = fminf(big, 1);
    } else if (which == 2) ((__half*)out)[0] = __float2half(a);  // half
    else if (which == 3) out[2] = ratio(a, b);
    else if (which == 4) atomicAdd(out + 7, a), atomicAdd(out + 7, a);  // atomic
    else if (which == 5 && sqrtf(b - a) > 1) out[3] = 1;  // root
}
__global__ void spare(float* out, const float* x) {
    float a = x[threadIdx.x], b = x[threadIdx.x ^ 1], best = -INF;
    out[0] = b != 0 ? __fdividef(a, b) : 0;
    out[1] = threadIdx.x % 2 ? logf(fabsf(a) + 1) : -INF;
    for (int k = 0; k < threadIdx.x; k++) best = fmaxf(best, tanhf(x[k]));
    out[2] = best;
    out[3] = expf(fminf(a, 1) + (threadIdx.x ? 0 : -INF));
    out[4] = logf(fabsf(__bfloat162float(((__nv_bfloat16*)x)[2 * threadIdx.x + 1])) + 1);
    out[5] = a * 0 + (a - a);
}""")


@pytest.mark.parametrize(
    ("which", "bad", "line"),
    [
        (0, (1, 0), "quotient"),
        (1, (100, 1), "exp"),
        (2, (7e4, 1), "half"),
        (3, (0, 0), "callee"),
        (4, (3e38, 1), "atomic"),
        (5, (2, 1), "root"),
    ],
)
def test_the_first_step_that_is_not_finite(each_form_if_slow, which, bad, line):
    def launch(values):
        out, x = lw.zeros(8, dtype=np.float32), lw.asarray(np.array(values, np.float32))
        return functools.partial(floats.make[1, 16 if which < 4 else 1], out, x, which)

    fault = fault_of(each_form_if_slow, launch(bad), "nan")
    assert (fault.kind, line_of(fault).split()[-1]) == ("nan", line)
    assert "makes a NaN or an infinity from finite numbers" in str(fault)
    for values in ((1, 2), (math.inf, 1), (math.nan, 0)):
        assert fault_of(each_form_if_slow, launch(values), "nan") is None


def test_nan_is_not_among_all_checks(sim):
    out, x = lw.zeros(8, dtype=np.float32), lw.asarray(np.array([1, 0], np.float32))
    assert fault_of(sim, lambda: floats.make[1, 1](out, x, 3), "all") is None
    assert out.numpy()[2] == math.inf


def test_infinities_that_are_given_chosen_or_dropped(each_form_if_slow):
    x = np.array([0, 1, math.inf, 1, 1e30, math.nan, -math.inf, 0] * 2, np.float32)
    launch = functools.partial(floats.spare[1, 16], lw.zeros(8, dtype=np.float32), lw.asarray(x))
    assert fault_of(each_form_if_slow, launch, "nan") is None


UNARY = """exp exp2 exp10 expm1 log log2 log10 log1p sin cos tan sinpi asin acos atan sinh cosh
tanh asinh acosh atanh sqrt rsqrt cbrt rcbrt erf erfc erfcx erfinv erfcinv normcdf normcdfinv tgamma
lgamma j0 y0 cyl_bessel_i0 round"""
BINARY = "pow atan2 hypot rhypot fmod remainder fdim nextafter"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_math_function_is_at_fault_just_when_its_result_is_not_finite(dtype):
    calls = [f"{name}(a)" for name in UNARY.split()] + [f"{name}(a, b)" for name in BINARY.split()]
    cases = "".join(f"case {n}: out[i] = {call}; break;\n" for n, call in enumerate(calls))
    real = {"float32": "float", "float64": "double"}[dtype]
    source = f"""__global__ void apply({real}* out, const {real}* x, const {real}* y, int which) {{
        int i = threadIdx.x; {real} a = x[i], b = y[i];
        switch (which) {{
        {cases} }} }}"""
    kernel, limits = lw.RawKernel(source, "apply"), np.finfo(dtype)
    sizes = np.array([0, limits.smallest_subnormal, 0.5, 1, 2, 200, 1e4, limits.max], dtype)
    values = np.concatenate([sizes, -sizes, np.array([math.inf, -math.inf, math.nan], dtype)])
    wrong = []
    with lw.device("sim") as device:

        def verdict(x, y, which):
            arrays = (lw.asarray(item) for item in (np.zeros_like(x), x, y))
            return fault_of(device, functools.partial(kernel[1, x.size], *arrays, which), "nan")

        for which, call in enumerate(calls):
            x, y = (a.ravel() for a in np.meshgrid(values, values if "b)" in call else sizes[:1]))
            kernel[1, x.size](out := np.zeros_like(x), x, y, which)
            made = np.isfinite(x) & np.isfinite(y) & ~np.isfinite(out)
            if verdict(x[~made], y[~made], which) is not None:
                wrong.append(f"{call} is reported for good arguments")
            for at in np.flatnonzero(made)[:: max(1, made.sum() // 12)]:
                fault = verdict(x[at : at + 1], y[at : at + 1], which)
                if fault is None or call not in line_of(fault):
                    wrong.append(f"{call} of {x[at]}, {y[at]}: {fault}")
    assert not wrong, "\n".join(wrong)
