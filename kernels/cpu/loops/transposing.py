"""The loop that copies a transposed matrix."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from lanewise.kernels.cpu.loops.signature import loop_of

_SIDE = 16
_TILE = 128


@intrinsic  # type: ignore[untyped-decorator]
def _turn_square(_: Any, out: Any, to: Any, out_step: Any, x: Any, at: Any, x_step: Any) -> Any:
    """Transpose a square in registers, so that each cache line is touched once."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        line = ir.VectorType(context.get_value_type(x.dtype), _SIDE)

        def places(base: Any, first: Any, step: Any) -> list[Any]:
            starts = (builder.add(first, builder.mul(step, step.type(i))) for i in range(_SIDE))
            return [builder.bitcast(builder.gep(base, [i]), line.as_pointer()) for i in starts]

        half, lines = _SIDE // 2, [builder.load(place, align=1) for place in places(*values[3:])]
        zips = [[start + i // 2 + i % 2 * _SIDE for i in range(_SIDE)] for start in (0, half)]
        for _ in range(half.bit_length()):
            lines = [
                builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), _SIDE)(lanes))
                for a, b in zip(lines[:half], lines[half:], strict=True)
                for lanes in zips
            ]
        for value, place in zip(lines, places(*values[:3]), strict=True):
            builder.store(value, place, align=1)

    return numba.void(out, numba.intp, numba.intp, x, numba.intp, numba.intp), lower


def transpose(itemsize: str) -> Any:
    """out[plane, row, column] = x[plane, column, row]. The last axes are contiguous."""
    dtype = np.dtype(f"u{itemsize}").name

    @loop_of(dtype, dtype)
    def loop(
        out: Any, x: Any, out_plane: int, out_step: int, x_plane: int, x_step: int,
        first_plane: int, last_plane: int, top: int, bottom: int, left: int, right: int,
    ) -> None:  # fmt: skip
        for plane in range(first_plane, last_plane):
            for band in range(top, bottom, _TILE):
                for column in range(left, right, _SIDE):
                    for row in range(band, min(band + _TILE, bottom), _SIDE):
                        to = plane * out_plane + row * out_step + column
                        at = plane * x_plane + column * x_step + row
                        if row + _SIDE <= bottom and column + _SIDE <= right:
                            _turn_square(out, to, out_step, x, at, x_step)
                            continue
                        for i in range(min(_SIDE, bottom - row)):
                            for j in range(min(_SIDE, right - column)):
                                out[to + i * out_step + j] = x[at + j * x_step + i]

    return loop
