"""Reductions by the compiled loops."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from lanewise.kernels.cpu.native import CAN_COMPILE, compiled_loop
from lanewise.kernels.cpu.parts import LARGE, Array, as_planes, element_strides, run_loop
from lanewise.plugin_api import dtypes
from lanewise.plugin_api.dtypes import DType

_COMPILED = frozenset([*dtypes.INTEGER, np.dtype(np.float32), np.dtype(np.float64)])

# A long axis is reduced in shares whose length depends on the shape alone, so that the result has
# the same bits with any number of threads.
_SHARE_ELEMENTS = 1 << 16
_FEWEST_SHARE_ROWS = 256
_BAND_WIDTH = 4096
_NARROW = 32

_MAX_RUNS = 1024
_runs: dict[Hashable, "Run | None"] = {}


class Run(NamedTuple):
    """The reduced axes that are adjacent and fastest in memory: `start:stop` of those in `order`.

    They are most of the work, and usually all.
    """

    order: tuple[int, ...]
    start: int
    stop: int
    is_all: bool

    def reduce(
        self, ufunc: np.ufunc, x: Array, total: DType, centers: Array | None = None
    ) -> Array:
        """Shrink these axes to length 1. With `centers`, take the squared distances from those."""
        x = x.transpose(self.order)
        before, after = x.shape[: self.start], x.shape[self.stop :]
        planes = x.reshape(math.prod(before), -1, math.prod(after))
        if centers is not None:
            centers = np.ascontiguousarray(centers.transpose(self.order)).reshape(len(planes), -1)
        totals = _reduce_planes(ufunc, planes, total, centers)
        inverse = sorted(range(x.ndim), key=self.order.__getitem__)
        return totals.reshape(before + (1,) * (self.stop - self.start) + after).transpose(inverse)


def run_of(x: Array, axes: tuple[int, ...], total: DType) -> Run | None:
    """Return the axes that a compiled loop should reduce, if any."""
    if x.size < LARGE or not (CAN_COMPILE and x.dtype in _COMPILED and total in _COMPILED):
        return None
    key = (x.shape, x.strides, x.itemsize, axes)
    if key not in _runs:
        if len(_runs) >= _MAX_RUNS:
            _runs.clear()
        return _runs.setdefault(key, _find_run(x, axes))
    return _runs.get(key)


def _find_run(x: Array, axes: tuple[int, ...]) -> Run | None:
    order = sorted(range(x.ndim), key=lambda axis: (x.shape[axis] > 1, -abs(x.strides[axis])))
    is_reduced = [axis in axes and x.shape[axis] > 1 for axis in order]
    if not any(is_reduced):
        return None
    start = stop = len(order) - is_reduced[::-1].index(True)
    while start and is_reduced[start - 1]:
        start -= 1
    if as_planes(x.transpose(order), start, stop) is None:
        return None
    return Run(tuple(order), start, stop, sum(is_reduced) == stop - start)


def _reduce_planes(ufunc: np.ufunc, x: Array, total: DType, centers: Array | None) -> Array:
    """Reduce the middle axis of three."""
    planes, length, columns = x.shape
    plane_stride, row_stride, _ = element_strides(x)
    if 1 < columns == row_stride < _NARROW and length >= 4 * _NARROW**2:
        return _reduce_narrow(ufunc, x, total, centers)
    share = max(_SHARE_ELEMENTS // columns, _FEWEST_SHARE_ROWS)
    shares = -(-length // share)
    totals = np.empty((shares, planes, columns), total)
    names = ("squares" if centers is not None else ufunc.__name__, x.dtype, total)
    addresses = (totals.ctypes.data, x.ctypes.data, 0 if centers is None else centers.ctypes.data)
    if columns == 1:
        arguments = (*addresses, planes, length, plane_stride, share)
        run_loop(compiled_loop("reduce_rows", *names), arguments, (planes, shares), x.size)
    else:
        geometry = (*x.shape, plane_stride, row_stride, share, _BAND_WIDTH)
        pieces = (planes, shares, -(-columns // _BAND_WIDTH))
        run_loop(compiled_loop("reduce_columns", *names), (*addresses, *geometry), pieces, x.size)
    return totals if shares == 1 else ufunc.reduce(totals, 0, total)


def _reduce_narrow(ufunc: np.ufunc, x: Array, total: DType, centers: Array | None) -> Array:
    """Put adjacent rows side by side, so that they fill vectors."""
    planes, length, columns = x.shape
    whole = length - length % _NARROW
    wide, rest = x[:, :whole].reshape(planes, -1, _NARROW * columns), x[:, whole:].astype(total)
    if centers is not None:
        rest, centers = np.square(rest - centers[:, None]), np.tile(centers, _NARROW)
    totals = _reduce_planes(ufunc, wide, total, centers).reshape(planes, -1, columns)
    return np.asarray(ufunc.reduce(np.concatenate([totals, rest], 1), 1, total))
