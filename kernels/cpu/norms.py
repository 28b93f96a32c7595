"""Layer and RMS normalization of the last axis. The statistics are summed in float64."""

import numpy as np

from lanewise.kernels.cpu.native import CAN_COMPILE, compiled_loop
from lanewise.kernels.cpu.parts import LARGE, Array, element_strides, run_loop, widened
from lanewise.kernels.cpu.planes import float_planes
from lanewise.kernels.cpu.quiet import quiet
from lanewise.plugin_api import KernelConstruction, KernelContext


class Norm:
    def __init__(self, construction: KernelConstruction) -> None:
        self._centers = construction.op_name == "LayerNorm"
        self._eps = np.array(construction.attr("eps"))

    def compute(self, ctx: KernelContext) -> None:
        x, *affine = (tensor.host_view() for tensor in ctx.inputs)
        out = ctx.allocate_output(0).host_view()
        if x.size < LARGE or not CAN_COMPILE:
            if x.size:
                quiet().run(self._with_numpy, x, affine, out)
            return
        affine = [np.ascontiguousarray(widened(parameter)) for parameter in affine]
        with float_planes(ctx, x, x.ndim - 1, out) as (planes, result):
            kind = "layer" if self._centers else "rms"
            loop = compiled_loop("norm_rows", kind, planes.dtype, len(affine))
            # The loop does not read the parameters that are missing.
            arrays = [result, planes, self._eps, *affine, planes, planes][:5]
            rows, length, _ = planes.shape
            arguments = (
                *(array.ctypes.data for array in arrays),
                length,
                element_strides(planes)[0],
            )
            run_loop(loop, arguments, (rows,), x.size)

    def _with_numpy(self, x: Array, affine: list[Array], out: Array) -> None:
        y = x.astype(np.float64)
        # For float64 itself, a second round removes the rounding error of the first mean.
        for _ in range(self._centers * (1 + (x.itemsize == 8))):
            y -= y.sum(-1, keepdims=True) / y.shape[-1]
        y /= np.sqrt(np.vecdot(y, y)[..., None] / y.shape[-1] + self._eps)
        for ufunc, parameter in zip((np.multiply, np.add), affine, strict=False):
            ufunc(y, widened(parameter), out=y)
        np.copyto(out, y, "unsafe")


KERNELS = {"LayerNorm": Norm, "RmsNorm": Norm}
