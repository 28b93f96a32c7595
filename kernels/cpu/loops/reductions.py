"""Loops that reduce the middle axis of three.

`function` is a ufunc's name, or "squares" for the sum of squared distances from `centers`, which
has a number for each result.
"""

from typing import Any

import numpy as np

from lanewise.kernels.cpu.loops import simd
from lanewise.kernels.cpu.loops.signature import inlined, loop_of
from lanewise.kernels.cpu.loops.simd import (
    LANES,
    convert,
    fold,
    keep,
    load,
    multiply,
    prefetch,
    repeat,
    store,
)

# Reading several places at once keeps more of memory's bandwidth busy than reading one.
_RUNS_AT_ONCE = 4
_ROWS_AT_ONCE = 8
_LONG_RUN = 4096


def _arithmetic(function: str, total_dtype: str) -> tuple[Any, Any]:
    """Return how two totals combine, and the total of nothing."""
    total = np.dtype(total_dtype)
    if function not in ("minimum", "maximum"):
        name = "add" if function == "squares" else function
        return getattr(simd, name), total.type(getattr(np, name).identity)
    low, high = (
        (-np.inf, np.inf) if total.kind == "f" else (np.iinfo(total).min, np.iinfo(total).max)
    )
    return getattr(simd, function), total.type(high if function == "minimum" else low)


def _terms(is_centered: bool, dtype: str, total_dtype: str) -> tuple[Any, Any]:
    """Return what a widened value adds to a total, and the same for a vector in memory."""
    widen, zero = np.dtype(total_dtype).type, np.dtype(dtype).type(0)

    @inlined
    def term(value: Any, center: Any) -> Any:
        distance = simd.subtract(value, center)
        return multiply(distance, distance) if is_centered else value

    @inlined
    def terms(x: Any, at: int, count: int, center: Any) -> Any:
        return term(convert(load(x, at, count, zero), widen), center)

    return term, terms


def reduce_rows(function: str, dtype: str, total_dtype: str) -> Any:
    """totals[share, row] = the reduction of that share of the contiguous x[row, :]."""
    combine, identity = _arithmetic(function, total_dtype)
    widen, is_centered = np.dtype(total_dtype).type, function == "squares"
    term, terms = _terms(is_centered, dtype, total_dtype)

    @inlined
    def reduce_run(x: Any, start: int, count: int, center: Any) -> Any:
        totals, run = repeat(identity), count // (_RUNS_AT_ONCE * LANES) * LANES
        # Short runs end before they are up to speed, so they fetch the next call's.
        ahead = count if run < _LONG_RUN else 0
        for i in range(start, start + run, LANES):
            prefetch(x, i + ahead)
            some = terms(x, i, LANES, center)
            for k in range(1, _RUNS_AT_ONCE):
                prefetch(x, i + k * run + ahead)
                some = combine(some, terms(x, i + k * run, LANES, center))
            totals = combine(totals, some)
        for i in range(_RUNS_AT_ONCE * run, count, LANES):
            totals = combine(
                totals, keep(count - i, terms(x, start + i, count - i, center), identity)
            )
        return fold(combine, totals)

    @loop_of(total_dtype, dtype, total_dtype)
    def loop(
        totals: Any, x: Any, centers: Any, rows: int, length: int, row_stride: int,
        share_length: int, first_row: int, last_row: int, first_share: int, last_share: int,
    ) -> None:  # fmt: skip
        if length < LANES // 2:
            for row in range(first_row, last_row):
                total, center = identity, centers[row] if is_centered else identity
                for i in range(row * row_stride, row * row_stride + length):
                    total = combine(total, term(widen(x[i]), center))
                totals[row] = total
            return
        for row in range(first_row, last_row):
            center = centers[row] if is_centered else identity
            for share in range(first_share, last_share):
                done = share * share_length
                count = min(share_length, length - done)
                totals[share * rows + row] = reduce_run(x, row * row_stride + done, count, center)

    return loop


def reduce_columns(function: str, dtype: str, total_dtype: str) -> Any:
    """totals[share, plane, :] = the reduction of that share of the rows of x[plane, :, :]."""
    combine, identity = _arithmetic(function, total_dtype)
    is_centered = function == "squares"
    _, terms = _terms(is_centered, dtype, total_dtype)

    @inlined
    def add_rows(
        totals: Any,
        to: int,
        x: Any,
        at: int,
        centers: Any,
        center_at: int,
        rows: int,
        width: int,
        step: int,
    ) -> None:
        for i in range(0, width, LANES):
            center = (
                load(centers, center_at + i, width - i, identity)
                if is_centered
                else repeat(identity)
            )
            total = load(totals, to + i, width - i, identity)
            for row in range(rows):
                total = combine(total, terms(x, at + row * step + i, width - i, center))
            store(totals, to + i, width - i, total)

    @loop_of(total_dtype, dtype, total_dtype)
    def loop(
        totals: Any, x: Any, centers: Any, planes: int, length: int, columns: int,
        plane_stride: int, row_stride: int, share_length: int, band_width: int,
        first_plane: int, last_plane: int, first_share: int, last_share: int,
        first_band: int, last_band: int,
    ) -> None:  # fmt: skip
        for plane in range(first_plane, last_plane):
            for share in range(first_share, last_share):
                stop = min((share + 1) * share_length, length)
                for band in range(first_band, last_band):
                    left = band * band_width
                    width, place = min(band_width, columns - left), plane * columns + left
                    to = share * planes * columns + place
                    for i in range(width):
                        totals[to + i] = identity
                    for row in range(share * share_length, stop, _ROWS_AT_ONCE):
                        at, rows = (
                            plane * plane_stride + row * row_stride + left,
                            min(_ROWS_AT_ONCE, stop - row),
                        )
                        add_rows(totals, to, x, at, centers, place, rows, width, row_stride)

    return loop
