"""The loops for a matrix by a vector. One core fetches most when it reads many places at once.

So a chunk of rows is walked as `_STREAMS` runs, side by side. Every thread makes the same call,
and takes chunks by a shared counter, since these calls are too short to go back to Python for more.
"""

from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.extending import intrinsic

from lanewise.kernels.cpu.loops.signature import loop_of
from lanewise.kernels.cpu.loops.simd import (
    LANES,
    add,
    fold,
    load,
    multiply_add,
    prefetch,
    repeat,
    store,
)

_STREAMS = 8


@intrinsic  # type: ignore[untyped-decorator]
def _take_number(_: Any, counter: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], values[0].type.pointee(1), "acq_rel")

    return numba.int64(counter), lower


def dot_rows(dtype: str) -> Any:
    """Set out[row] to the dot product of x[row, :] and `vector`."""
    zero = np.dtype(dtype).type(0)

    @loop_of(dtype, dtype, dtype, "int64")
    def loop(
        out: Any, x: Any, vector: Any, counters: Any, rows: int, length: int, stride: int,
        chunk: int,
    ) -> None:  # fmt: skip
        while True:
            first = _take_number(counters) * chunk
            if first >= rows:
                return
            last = min(first + chunk, rows) - 1
            run = (last - first) // _STREAMS + 1
            for row in range(first, first + run):
                none = repeat(zero)
                sums = (none, none, none, none, none, none, none, none)
                for i in range(0, length, LANES):
                    factors = load(vector, i, length - i, zero)
                    for stream in range(_STREAMS):
                        # Past the end, a stream does the last row again.
                        at = min(row + stream * run, last) * stride + i
                        prefetch(x, at)
                        total = multiply_add(load(x, at, length - i, zero), factors, sums[stream])
                        sums = tuple_setitem(sums, stream, total)
                for stream in range(_STREAMS):
                    out[min(row + stream * run, last)] = fold(add, sums[stream])

    return loop


def weigh_rows(dtype: str) -> Any:
    """Set `out` to the sum of vector[row] * x[row, :], by way of one row of `partials` a chunk."""
    zero = np.dtype(dtype).type(0)

    @loop_of(dtype, dtype, dtype, "int64", dtype, "int64")
    def loop(
        out: Any, x: Any, vector: Any, counters: Any, partials: Any, finished: Any, rows: int,
        length: int, stride: int, chunk: int,
    ) -> None:  # fmt: skip
        chunks = (rows - 1) // chunk + 1
        while True:
            number = _take_number(counters)
            if number >= chunks:
                return
            first, end = number * chunk, min(number * chunk + chunk, rows)
            run = (end - first - 1) // _STREAMS + 1
            for start in range(first, first + run):
                for i in range(0, length, LANES):
                    left, to = length - i, number * length + i
                    total = repeat(zero) if start == first else load(partials, to, left, zero)
                    for row in range(start, end, run):
                        prefetch(x, row * stride + i)
                        total = multiply_add(
                            vector[row], load(x, row * stride + i, left, zero), total
                        )
                    store(partials, to, left, total)
            if _take_number(finished) == chunks - 1:
                for i in range(0, length, LANES):
                    total = repeat(zero)
                    for other in range(chunks):
                        total = total + load(partials, other * length + i, length - i, zero)
                    store(out, i, length - i, total)

    return loop
