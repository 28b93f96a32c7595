"""Loops that reduce the middle axis of three."""

from typing import Any

import numpy as np

from lanewise.kernels.cpu import scalars
from lanewise.kernels.cpu.loops.signature import loop_of
from lanewise.kernels.cpu.scalars import Scalar, inlined


def _combine_four(combine: Scalar, widen: Scalar) -> Scalar:
    """Reading four places at once keeps more of memory's bandwidth busy than reading one."""

    def four(x: Any, at: int, step: int) -> Any:
        first = combine(widen(x[at]), widen(x[at + step]))
        return combine(first, combine(widen(x[at + 2 * step]), widen(x[at + 3 * step])))

    return inlined(four)


def reduce_rows(function: str, dtype: str, total_dtype: str) -> Any:
    """totals[share, row] = the reduction of that share of the contiguous x[row, :]."""
    combine, widen = getattr(scalars, function), np.dtype(total_dtype).type
    four = _combine_four(combine, widen)
    # An operation with no identity, such as min, may see an element twice.
    has_identity = getattr(np, function).identity is not None
    identity = widen(getattr(np, function).identity or 0)

    @loop_of(total_dtype, dtype)
    def loop(
        totals: Any, x: Any, rows: int, length: int, row_stride: int, share_length: int,
        first_row: int, last_row: int, first_share: int, last_share: int,
    ) -> None:  # fmt: skip
        for row in range(first_row, last_row):
            for share in range(first_share, last_share):
                start = row * row_stride + share * share_length
                count = min(share_length, length - share * share_length)
                total = identity if has_identity else widen(x[start])
                quarter = count // 128 * 32
                for i in range(quarter):
                    total = combine(total, four(x, start + i, quarter))
                for i in range(4 * quarter, count):
                    total = combine(total, widen(x[start + i]))
                totals[share * rows + row] = total

    return loop


def reduce_columns(function: str, dtype: str, total_dtype: str) -> Any:
    """totals[share, plane, :] = the reduction of that share of the rows of x[plane, :, :]."""
    combine, widen = getattr(scalars, function), np.dtype(total_dtype).type
    four = _combine_four(combine, widen)

    @inlined
    def reduce_band(
        totals: Any, to: int, x: Any, at: int, rows: int, width: int, step: int
    ) -> None:
        for i in range(width):
            totals[to + i] = widen(x[at + i])
        for _ in range((rows - 1) // 4):
            for i in range(width):
                totals[to + i] = combine(totals[to + i], four(x, at + step + i, step))
            at += 4 * step
        for _ in range((rows - 1) % 4):
            at += step
            for i in range(width):
                totals[to + i] = combine(totals[to + i], widen(x[at + i]))

    @loop_of(total_dtype, dtype)
    def loop(
        totals: Any, x: Any, planes: int, length: int, columns: int,
        plane_stride: int, row_stride: int, share_length: int, band_width: int,
        first_plane: int, last_plane: int, first_share: int, last_share: int,
        first_band: int, last_band: int,
    ) -> None:  # fmt: skip
        for plane in range(first_plane, last_plane):
            for share in range(first_share, last_share):
                rows = min(share_length, length - share * share_length)
                for band in range(first_band, last_band):
                    left = band * band_width
                    width = min(band_width, columns - left)
                    to = (share * planes + plane) * columns + left
                    at = plane * plane_stride + share * share_length * row_stride + left
                    reduce_band(totals, to, x, at, rows, width, row_stride)

    return loop
