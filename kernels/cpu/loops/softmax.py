"""Loops for softmax, whose `kind` is "plain" or "log"."""

import math
from typing import Any

import numpy as np

from lanewise.kernels.cpu import scalars
from lanewise.kernels.cpu.loops.signature import loop_of
from lanewise.kernels.cpu.scalars import add, inlined, maximum

_GROUP_ELEMENTS = 2048


@inlined
def _largest(x: Any, at: int, length: int) -> Any:
    peak = x[at]
    for i in range(length):
        peak = maximum(peak, x[at + i])
    return peak


def softmax_long_rows(kind: str, dtype: str) -> Any:
    """The softmax of each contiguous x[row, :]."""
    exp, real, is_log = scalars.exp(dtype), np.dtype(dtype).type, kind == "log"

    @loop_of(dtype, dtype)
    def loop(out: Any, x: Any, length: int, row_stride: int, first: int, last: int) -> None:
        next_peak = _largest(x, first * row_stride, length)
        for row in range(first, last):
            at, to = row * row_stride, row * length
            # The next row comes in from memory while this one's exponentials are computed.
            ahead = min(row + 1, last - 1) * row_stride
            peak, next_peak = next_peak, x[ahead]
            for i in range(length):
                next_peak = maximum(next_peak, x[ahead + i])
                out[to + i] = exp(x[at + i] - peak)
            _normalize(out, to, x, at, peak, length, real, is_log)

    return loop


def softmax_short_rows(kind: str, dtype: str) -> Any:
    """As `softmax_long_rows`, in groups of rows, so that the exponentials fill vector registers."""
    exp, real, is_log = scalars.exp(dtype), np.dtype(dtype).type, kind == "log"

    @loop_of(dtype, dtype)
    def loop(out: Any, x: Any, length: int, row_stride: int, first: int, last: int) -> None:
        group = max(_GROUP_ELEMENTS // length, 1)
        for start in range(first, last, group):
            stop = min(start + group, last)
            for row in range(start, stop):
                peak = _largest(x, row * row_stride, length)
                for i in range(length):
                    out[row * length + i] = x[row * row_stride + i] - peak
            for i in range(start * length, stop * length):
                out[i] = exp(out[i])
            for row in range(start, stop):
                at = row * row_stride
                peak = _largest(x, at, length) if is_log else real(0)
                _normalize(out, row * length, x, at, peak, length, real, is_log)

    return loop


@inlined
def _normalize(
    out: Any, to: int, x: Any, at: int, peak: Any, length: int, real: Any, is_log: bool
) -> None:
    """Turn a row of exponentials into the result."""
    total = 0.0
    for i in range(length):
        total = add(total, out[to + i])
    if is_log:
        shift = real(math.log(total))
        for i in range(length):
            out[to + i] = x[at + i] - peak - shift
    else:
        scale = real(1 / total)
        for i in range(length):
            out[to + i] *= scale


def softmax_columns(kind: str, dtype: str) -> Any:
    """The softmax of each x[plane, :, column]. `peaks` and `totals` are a band's scratch space."""
    exp, real, is_log = scalars.exp(dtype), np.dtype(dtype).type, kind == "log"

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
                        peaks[i] = maximum(peaks[i], x[at + row * row_stride + i])
                for row in range(length):
                    for i in range(width):
                        out[to + row * columns + i] = exp(x[at + row * row_stride + i] - peaks[i])
                    for i in range(width):
                        totals[i] += out[to + row * columns + i]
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
