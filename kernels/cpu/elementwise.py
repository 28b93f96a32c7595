"""Elementwise ops. Large ones run in parts on all threads."""

import numpy as np

from lanewise.kernels.cpu.copies import apply_in_parts, copy_into, is_transposed
from lanewise.kernels.cpu.native import CAN_COMPILE, compiled_loop
from lanewise.kernels.cpu.parts import (
    LARGE,
    Array,
    Box,
    for_each_chunk,
    run_loop,
    widened,
)
from lanewise.kernels.cpu.quiet import quiet
from lanewise.plugin_api import KernelConstruction, KernelContext

# By C++ formula, the functions of `loops` that beat NumPy, and from how many elements on.
_LOOPS = {
    "exp(a)": ("exp", LARGE),
    "gelu(a)": ("gelu", LARGE // 16),
    "gelu_tanh(a)": ("gelu_tanh", LARGE // 4),
}


class Elementwise:
    """Any op with a formula. NumPy's ufuncs are vectorized already, so most need only threads."""

    def __init__(self, construction: KernelConstruction) -> None:
        assert construction.formula is not None
        self._function = construction.formula.numpy
        self._is_ufunc = isinstance(self._function, np.ufunc)
        self._loop, self._large = _LOOPS.get(construction.formula.cuda, ("", LARGE))

    def compute(self, ctx: KernelContext) -> None:
        out = ctx.allocate_output(0).host_view()
        if out.size >= self._large:
            self._compute_large(ctx, out)
        elif not self._is_ufunc:
            quiet().run(self._evaluate, [x.host_view() for x in ctx.inputs], out)
        elif len(ctx.inputs) == 2:
            # Spelled out, since unpacking arguments would cost as much as a tiny op.
            x, y = ctx.inputs
            quiet().run(self._function, x.host_view(), y.host_view(), out=out, casting="unsafe")
        else:
            quiet().run(self._call_ufunc, *[x.host_view() for x in ctx.inputs], out)

    def _compute_large(self, ctx: KernelContext, out: Array) -> None:
        # Turning a transposed input first is several times faster than reading across it.
        inputs = [(x.copy() if is_transposed(x.host_view()) else x).host_view() for x in ctx.inputs]
        fits_loop = len(inputs) == 1 and inputs[0].dtype == out.dtype in (np.float32, np.float64)
        if self._loop and CAN_COMPILE and fits_loop:
            self._run_loop(self._loop, inputs[0], out)
        elif self._is_ufunc:
            apply_in_parts(self._call_ufunc, *inputs, out)
        else:
            views = [np.broadcast_to(x, out.shape) for x in inputs]

            def evaluate(box: Box) -> None:
                self._evaluate([view[box] for view in views], out[box])

            for_each_chunk(evaluate, out)

    def _call_ufunc(self, *arrays: Array) -> None:
        self._function(*arrays[:-1], out=arrays[-1], casting="unsafe")

    def _evaluate(self, inputs: list[Array], out: Array) -> None:
        np.copyto(out, self._function(*map(widened, inputs)), "unsafe")

    def _run_loop(self, function: str, x: Array, out: Array) -> None:
        if not x.flags.c_contiguous:
            copy_into(x, out)
            x = out
        loop = compiled_loop("unary", function, x.dtype)
        run_loop(loop, (out.ctypes.data, x.ctypes.data), (x.size,), x.size)
