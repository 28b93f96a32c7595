"""Softmax and its logarithm along one axis. The denominator is summed in float64."""

import numpy as np

import lanewise as lw
from lanewise.kernels.cpu.native import CAN_COMPILE, compiled_loop
from lanewise.kernels.cpu.parts import (
    LARGE,
    Array,
    bounds,
    element_strides,
    in_parts,
    run_loop,
)
from lanewise.kernels.cpu.planes import float_planes
from lanewise.kernels.cpu.quiet import quiet
from lanewise.plugin_api import KernelConstruction, KernelContext

_LONG_ROW = 24
_NARROWEST_BAND, _WIDEST_BAND = 256, 4096


class Softmax:
    def __init__(self, construction: KernelConstruction) -> None:
        self._axis = construction.attr("axis")
        self._is_log = construction.op_name == "LogSoftmax"

    def compute(self, ctx: KernelContext) -> None:
        x, out = ctx.inputs[0].host_view(), ctx.allocate_output(0).host_view()
        if x.size < LARGE or not CAN_COMPILE:
            if x.size:
                quiet().run(self._with_numpy, x, out)
            return
        with float_planes(ctx, x, self._axis, out) as (planes, result):
            run = _along_rows if planes.shape[2] == 1 else _along_columns
            run(planes, result, "log" if self._is_log else "plain")

    def _with_numpy(self, x: Array, out: Array) -> None:
        shifted = x.astype(np.promote_types(x.dtype, np.float32))
        shifted -= shifted.max(self._axis, keepdims=True)
        powers = np.exp(shifted)
        total = powers.sum(self._axis, np.float64, keepdims=True)
        if self._is_log:
            np.subtract(shifted, np.log(total).astype(powers.dtype), out, casting="unsafe")
        else:
            np.divide(powers, total.astype(powers.dtype), out, casting="unsafe")


KERNELS = {"Softmax": Softmax, "LogSoftmax": Softmax}


def _along_rows(x: Array, out: Array, kind: str) -> None:
    rows, length, _ = x.shape
    arguments = (out.ctypes.data, x.ctypes.data, length, element_strides(x)[0])
    factory = "softmax_long_rows" if length >= _LONG_ROW else "softmax_short_rows"
    run_loop(compiled_loop(factory, kind, x.dtype), arguments, (rows,), x.size)


def _along_columns(x: Array, out: Array, kind: str) -> None:
    loop = compiled_loop("softmax_columns", kind, x.dtype)
    planes, length, columns = x.shape
    # Wide bands suit the prefetcher. Each column is summed alone, so any width gives the same bits.
    band = min(max(planes * columns // lw.thread_count(), _NARROWEST_BAND), _WIDEST_BAND)
    geometry = (length, columns, *element_strides(x)[:2], band)

    def run(box: tuple[slice, ...]) -> None:
        peaks, totals = np.empty(band, x.dtype), np.empty(band, np.float64)
        loop(*(array.ctypes.data for array in (out, x, peaks, totals)), *geometry, *bounds(box))

    in_parts(run, (planes, -(-columns // band)), x.size)
