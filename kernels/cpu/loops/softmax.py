"""Loops for softmax, whose `kind` is "plain" or "log".

The peaks may skip a NaN, which then spoils the sum and so the whole row.
"""

import math
from typing import Any

import numpy as np

from lanewise.kernels.cpu.loops import functions
from lanewise.kernels.cpu.loops.signature import inlined, loop_of
from lanewise.kernels.cpu.loops.simd import (
    LANES,
    add,
    convert,
    fold,
    load,
    maximum,
    prefetch,
    repeat,
    store,
    where,
)

_GROUP_ELEMENTS = 2048


@inlined
def _larger(a: Any, b: Any) -> Any:
    return where(a > b, a, b)


def softmax_long_rows(kind: str, dtype: str) -> Any:
    """The softmax of each contiguous x[row, :].

    Three rows are under way at once, so memory is never idle: one is searched for its peak, the one
    before gives its exponentials, and the one before that is scaled.
    """
    exp, real, is_log = functions.exp(dtype), np.dtype(dtype).type, kind == "log"
    lowest, zero = real(-np.inf), real(0)

    @loop_of(dtype, dtype)
    def loop(out: Any, x: Any, length: int, row_stride: int, first: int, last: int) -> None:
        peak = old_peak = scale = zero
        for row in range(first - 1, last + 1):
            at, to = row * row_stride, row * length
            peaks, totals = repeat(lowest), repeat(0.0)
            for i in range(0, length, LANES):
                left = length - i
                if row + 1 < last:
                    prefetch(x, at + row_stride + i)
                    peaks = _larger(load(x, at + row_stride + i, left, lowest), peaks)
                if first <= row < last:
                    prefetch(out, to + i - is_log * length)
                    powers = exp(load(x, at + i, left, lowest) - peak)
                    totals = totals + convert(powers, np.float64)
                    if not is_log:
                        store(out, to + i, left, powers)
                if row > first and is_log:
                    shifted = load(x, at - row_stride + i, left, zero) - old_peak
                    store(out, to - length + i, left, shifted - scale)
                elif row > first:
                    store(
                        out, to - length + i, left, load(out, to - length + i, left, zero) * scale
                    )
            total = fold(add, totals)
            old_peak, peak = peak, fold(maximum, peaks)
            scale = real(math.log(total) if is_log else 1 / total)

    return loop


def softmax_short_rows(kind: str, dtype: str) -> Any:
    """As `softmax_long_rows`, in groups of rows, so that the exponentials fill vectors."""
    exp, real, is_log = functions.exp(dtype), np.dtype(dtype).type, kind == "log"
    zero = real(0)

    @inlined
    def peak_of(x: Any, at: int, length: int) -> Any:
        peak = x[at]
        for i in range(1, length):
            peak = _larger(x[at + i], peak)
        return peak

    @loop_of(dtype, dtype)
    def loop(out: Any, x: Any, length: int, row_stride: int, first: int, last: int) -> None:
        group = max(_GROUP_ELEMENTS // length, 1)
        for start in range(first, last, group):
            stop = min(start + group, last)
            for row in range(start, stop):
                peak = peak_of(x, row * row_stride, length)
                for i in range(length):
                    out[row * length + i] = x[row * row_stride + i] - peak
            for i in range(start * length, stop * length, LANES):
                left = stop * length - i
                store(out, i, left, exp(load(out, i, left, zero)))
            for row in range(start, stop):
                at, to, total = row * row_stride, row * length, 0.0
                for i in range(length):
                    total += out[to + i]
                peak = peak_of(x, at, length) if is_log else zero
                scale = real(math.log(total) if is_log else 1 / total)
                for i in range(length):
                    out[to + i] = x[at + i] - peak - scale if is_log else out[to + i] * scale

    return loop


def softmax_columns(kind: str, dtype: str) -> Any:
    """The softmax of each x[plane, :, column]. `peaks` and `totals` are a band's scratch space."""
    exp, real, is_log = functions.exp(dtype), np.dtype(dtype).type, kind == "log"
    zero = real(0)

    @loop_of(dtype, dtype, dtype, "float64")
    def loop(
        out: Any, x: Any, peaks: Any, totals: Any, length: int, columns: int,
        plane_stride: int, row_stride: int, band_width: int,
        first_plane: int, last_plane: int, first_band: int, last_band: int,
    ) -> None:  # fmt: skip
        for plane in range(first_plane, last_plane):
            for band in range(first_band, last_band):
                left = band * band_width
                width = min(band_width, columns - left)
                at, to = plane * plane_stride + left, plane * length * columns + left
                for i in range(width):
                    peaks[i], totals[i] = x[at + i], 0.0
                for row in range(1, length):
                    for i in range(width):
                        peaks[i] = _larger(x[at + row * row_stride + i], peaks[i])
                for row in range(length):
                    for i in range(0, width, LANES):
                        source, count = at + row * row_stride + i, width - i
                        prefetch(x, source)
                        powers = exp(load(x, source, count, zero) - load(peaks, i, count, zero))
                        store(
                            totals,
                            i,
                            count,
                            load(totals, i, count, 0.0) + convert(powers, np.float64),
                        )
                        if not is_log:
                            prefetch(out, to + row * columns + i)
                            store(out, to + row * columns + i, count, powers)
                for i in range(width):
                    totals[i] = math.log(totals[i]) if is_log else 1 / totals[i]
                for row in range(length):
                    for i in range(width):
                        if is_log:
                            shifted = x[at + row * row_stride + i] - peaks[i]
                            out[to + row * columns + i] = shifted - real(totals[i])
                        else:
                            out[to + row * columns + i] *= real(totals[i])

    return loop
