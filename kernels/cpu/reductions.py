"""Reductions along axes. Floats are summed in float64, whatever their own width."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lanewise.kernels.cpu.chunked import reduce_chunks
from lanewise.kernels.cpu.elementwise import copy_into
from lanewise.kernels.cpu.native import CAN_COMPILE, compiled_loop
from lanewise.kernels.cpu.parts import (
    LARGE,
    Array,
    Box,
    as_planes,
    chunk_shape,
    element_strides,
    run_loop,
    wide_dtype,
    widened,
)
from lanewise.kernels.cpu.quiet import quiet
from lanewise.plugin_api import KernelConstruction, KernelContext, dtypes
from lanewise.plugin_api.dtypes import DType


class Reducer(NamedTuple):
    """A reduction by a ufunc. `scalars.py` has the same operation under the same name."""

    ufunc: np.ufunc
    rounds: bool = False
    of_truth: bool = False
    """Whether it takes each element as a bool."""


_SUM = Reducer(np.add, rounds=True)

REDUCERS = {
    "Sum": _SUM,
    "Prod": Reducer(np.multiply, rounds=True),
    "Min": Reducer(np.minimum),
    "Max": Reducer(np.maximum),
    "All": Reducer(np.logical_and, of_truth=True),
    "Any": Reducer(np.logical_or, of_truth=True),
    "CountNonzero": Reducer(np.add, of_truth=True),
}

_COMPILED = frozenset([*dtypes.INTEGER, np.dtype(np.float32), np.dtype(np.float64)])

# A long axis is reduced in shares whose length depends on the shape alone, so that the result has
# the same bits with any number of threads.
_SHARE_ELEMENTS = 1 << 16
_FEWEST_SHARE_ROWS = 256
_BAND_WIDTH = 4096
_NARROW = 32


class Reduce:
    def __init__(self, construction: KernelConstruction) -> None:
        self._name = construction.op_name
        self._axes = tuple(construction.attr("axes"))

    def compute(self, ctx: KernelContext) -> None:
        x, out = ctx.inputs[0].host_view(), ctx.allocate_output(0).host_view()
        copy_into(quiet().run(self.reduce, x, out.dtype).reshape(out.shape), out)

    def reduce(self, x: Array, dtype: DType) -> Array:
        reducer = REDUCERS[self._name]
        return _reduce(reducer, x, self._axes, wide_dtype(dtype) if reducer.rounds else dtype)


class Mean(Reduce):
    def reduce(self, x: Array, dtype: DType) -> Array:
        total = _reduce(_SUM, x, self._axes, wide_dtype(dtype))
        count = math.prod(x.shape[axis] for axis in self._axes)
        # Dividing as complex numbers would let one part's NaN into the other.
        return (total.reshape(-1).view(np.float64) / count).view(total.dtype).reshape(total.shape)


class Spread(Mean):
    def __init__(self, construction: KernelConstruction) -> None:
        super().__init__(construction)
        self._correction = construction.attr("correction")

    def reduce(self, x: Array, dtype: DType) -> Array:
        axes, mean = self._axes, super().reduce(x, dtype)

        def squares(chunk: Array, kept: Box) -> Array:
            deviations = chunk.astype(np.float64)
            deviations -= mean[kept]
            deviations *= deviations
            return np.asarray(deviations.sum(axes, keepdims=True))

        total = _with_numpy(_SUM, reduce_chunks(squares, x, axes, mean.dtype), axes, mean.dtype)
        count = math.prod(x.shape[axis] for axis in axes)
        freedom = count - self._correction
        variance = total / (freedom if freedom > 0 and count else math.nan)
        return np.asarray(np.sqrt(variance) if self._name == "Std" else variance)


class Position(Reduce):
    def reduce(self, x: Array, dtype: DType) -> Array:
        (axis,), find = self._axes, np.argmin if self._name == "ArgMin" else np.argmax

        def first_best(chunk: Array, kept: Box = ()) -> Array:
            return np.asarray(find(widened(chunk), axis, keepdims=True))

        if x.size < LARGE:
            return first_best(x)
        within = reduce_chunks(first_best, x, self._axes, dtype)
        starts = np.arange(0, x.shape[axis], chunk_shape(x, self._axes)[axis])
        candidates = within + starts.reshape(-1, *[1] * (x.ndim - 1 - axis))
        best = first_best(np.take_along_axis(x, candidates, axis))
        return np.take_along_axis(candidates, best, axis)


KERNELS = {
    **dict.fromkeys(REDUCERS, Reduce),
    "Mean": Mean,
    "Var": Spread,
    "Std": Spread,
    "ArgMin": Position,
    "ArgMax": Position,
}


def _reduce(reducer: Reducer, x: Array, axes: tuple[int, ...], total: DType) -> Array:
    is_compiled = CAN_COMPILE and x.dtype in _COMPILED and total in _COMPILED
    if x.size >= LARGE and is_compiled and not reducer.of_truth:
        x = _reduce_fastest_run(reducer, x, axes, total)
        if all(x.shape[axis] == 1 for axis in axes):
            return x.astype(total, copy=False)
    if x.size >= LARGE:
        first = reducer
        x = reduce_chunks(lambda chunk, _: _with_numpy(first, chunk, axes, total), x, axes, total)
        reducer = reducer._replace(of_truth=False)
    return _with_numpy(reducer, x, axes, total)


def _with_numpy(reducer: Reducer, x: Array, axes: tuple[int, ...], total: DType) -> Array:
    terms = x.astype(bool, copy=False) if reducer.of_truth else x
    return np.asarray(reducer.ufunc.reduce(terms, axes, total, keepdims=True))


def _reduce_fastest_run(reducer: Reducer, x: Array, axes: Sequence[int], total: DType) -> Array:
    """Shrink to length 1 the reduced axes that are adjacent and fastest in memory.

    That is most of the work, and usually all. Return `x` itself if its strides do not allow it.
    """
    order = sorted(range(x.ndim), key=lambda axis: (x.shape[axis] > 1, -abs(x.strides[axis])))
    is_reduced = [axis in axes and x.shape[axis] > 1 for axis in order]
    if not any(is_reduced):
        return x
    start = stop = len(order) - is_reduced[::-1].index(True)
    while start and is_reduced[start - 1]:
        start -= 1
    planes = as_planes(x.transpose(order), start, stop)
    if planes is None:
        return x
    shape = [1 if start <= i < stop else x.shape[axis] for i, axis in enumerate(order)]
    return _reduce_planes(reducer, planes, total).reshape(shape).transpose(np.argsort(order))


def _reduce_planes(reducer: Reducer, x: Array, total: DType) -> Array:
    """Reduce the middle axis of three."""
    planes, length, columns = x.shape
    plane_stride, row_stride, _ = element_strides(x)
    if 1 < columns == row_stride < _NARROW and length >= 4 * _NARROW**2:
        return _reduce_narrow(reducer, x, total)
    share = max(_SHARE_ELEMENTS // columns, _FEWEST_SHARE_ROWS)
    shares = -(-length // share)
    totals = np.empty((shares, planes, columns), total)
    names = (reducer.ufunc.__name__, x.dtype.name, total.name)
    addresses = (totals.ctypes.data, x.ctypes.data)
    if columns == 1:
        arguments = (*addresses, planes, length, plane_stride, share)
        run_loop(compiled_loop("reduce_rows", *names), arguments, (planes, shares), x.size)
    else:
        geometry = (*x.shape, plane_stride, row_stride, share, _BAND_WIDTH)
        pieces = (planes, shares, -(-columns // _BAND_WIDTH))
        run_loop(compiled_loop("reduce_columns", *names), (*addresses, *geometry), pieces, x.size)
    return totals if shares == 1 else _with_numpy(reducer, totals, (0,), total)


def _reduce_narrow(reducer: Reducer, x: Array, total: DType) -> Array:
    """Put adjacent rows side by side, so that they fill vector registers."""
    planes, length, columns = x.shape
    whole = length - length % _NARROW
    wide = _reduce_planes(reducer, x[:, :whole].reshape(planes, -1, _NARROW * columns), total)
    rest = np.concatenate([wide.reshape(planes, -1, columns), x[:, whole:].astype(total)], 1)
    return _with_numpy(reducer, rest, (1,), total)
