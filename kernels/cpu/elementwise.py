"""Elementwise ops, copies and casts. Large ones run in parts on all threads."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from lanewise.kernels.cpu.native import CAN_COMPILE, compiled_loop
from lanewise.kernels.cpu.parts import (
    LARGE,
    Array,
    Box,
    for_each_chunk,
    in_parts,
    run_loop,
    widened,
)
from lanewise.kernels.cpu.quiet import quiet
from lanewise.plugin_api import KernelConstruction, KernelContext

_TILE = 128

# The functions of `scalars.py` that beat an op's NumPy formula, and from how many elements on.
_LOOPS = {
    "Exp": ("exp", LARGE),
    "Gelu": ("gelu", LARGE // 16),
    "GeluTanh": ("gelu_tanh", LARGE // 4),
}


class Elementwise:
    """Any op with a formula. NumPy's ufuncs are vectorized already, so most need only threads."""

    def __init__(self, construction: KernelConstruction) -> None:
        assert construction.formula is not None
        self._function = construction.formula.numpy
        self._is_ufunc = isinstance(self._function, np.ufunc)
        self._scalar, self._large = _LOOPS.get(construction.op_name, ("", LARGE))

    def compute(self, ctx: KernelContext) -> None:
        inputs = [tensor.host_view() for tensor in ctx.inputs]
        out = ctx.allocate_output(0).host_view()
        if out.size < self._large:
            if self._is_ufunc:
                quiet().run(self._function, *inputs, out=out, casting="unsafe")
            else:
                quiet().run(self._evaluate, inputs, out)
        elif self._scalar and CAN_COMPILE and out.dtype in (np.float32, np.float64):
            self._run_loop(self._scalar, inputs[0], out)
        elif self._is_ufunc:
            _apply_in_parts(self._call_ufunc, *inputs, out)
        else:
            views = [np.broadcast_to(x, out.shape) for x in inputs]

            def evaluate(box: Box) -> None:
                self._evaluate([view[box] for view in views], out[box])

            for_each_chunk(evaluate, out)

    def _call_ufunc(self, *arrays: Array) -> None:
        self._function(*arrays[:-1], out=arrays[-1], casting="unsafe")

    def _evaluate(self, inputs: list[Array], out: Array) -> None:
        np.copyto(out, self._function(*map(widened, inputs)), "unsafe")

    def _run_loop(self, scalar: str, x: Array, out: Array) -> None:
        if not x.flags.c_contiguous:
            copy_into(x, out)
            x = out
        loop = compiled_loop("unary", scalar, x.dtype.name)
        run_loop(loop, (out.ctypes.data, x.ctypes.data), (x.size,), x.size)


def _convert(ctx: KernelContext) -> None:
    copy_into(ctx.inputs[0].host_view(), ctx.allocate_output(0).host_view())


def _assign(ctx: KernelContext) -> None:
    target, source = ctx.inputs
    copy_into(source.host_view(), target.host_view())


KERNELS = {"Copy": _convert, "Cast": _convert, "Assign": _assign}


def copy_into(source: Array, target: Array) -> None:
    """Write `source`, broadcast and converted, over `target`."""
    if source.dtype.kind == "c" and target.dtype.kind not in "cb":
        source = source.real
    if target.size < LARGE:
        quiet().run(_copy, source, target)
    else:
        _apply_in_parts(_copy, source, target)


def _copy(source: Array, target: Array) -> None:
    np.copyto(target, source, "unsafe")


def _apply_in_parts(function: Callable[..., object], *arrays: Array) -> None:
    """Call `function(*inputs, out)` on matching parts of the arrays."""
    *inputs, out = arrays
    views = [*(np.broadcast_to(x, out.shape) for x in inputs), out]
    fastest = sorted({axis for view in views if (axis := _fastest_axis(view)) is not None})

    def apply(box: Box) -> None:
        parts = [view[box] for view in views]
        # Where the arrays run different ways, a tile of each stays in the cache.
        spans = [[slice(None)] for _ in box]
        for axis in fastest if len(fastest) > 1 else ():
            spans[axis] = [slice(i, i + _TILE) for i in range(0, parts[0].shape[axis], _TILE)]
        for tile in itertools.product(*spans):
            quiet().run(function, *[part[tile] for part in parts])

    in_parts(apply, out.shape, out.size)


def _fastest_axis(x: Array) -> int | None:
    """Return the axis with the least stride, if it is long and `x` does not fit in the cache."""
    moving = [axis for axis in range(x.ndim) if x.shape[axis] > 1 and x.strides[axis]]
    if math.prod(x.shape[axis] for axis in moving) < LARGE:
        return None
    axis = min(moving, key=lambda axis: abs(x.strides[axis]))
    return axis if x.shape[axis] >= _TILE // 2 else None
