"""Loops in which no element depends on another."""

from typing import Any

import numpy as np

from lanewise.kernels.cpu.generators import philox
from lanewise.kernels.cpu.loops import functions
from lanewise.kernels.cpu.loops.signature import inlined, loop_of
from lanewise.kernels.cpu.loops.simd import LANES, load, prefetch, store


def unary(function: str, dtype: str) -> Any:
    """out = function(x), on contiguous elements. `function` names a factory in `functions`."""
    if (function, dtype) == ("gelu", "float64"):
        return _one_by_one(functions.gelu_of_one_float64, dtype)
    apply, zero = getattr(functions, function)(dtype), np.dtype(dtype).type(0)

    @loop_of(dtype, dtype)
    def loop(out: Any, x: Any, start: int, stop: int) -> None:
        for i in range(start, stop, LANES):
            prefetch(x, i)
            prefetch(out, i)
            store(out, i, stop - i, apply(load(x, i, stop - i, zero)))

    return loop


def _one_by_one(apply: Any, dtype: str) -> Any:
    @loop_of(dtype, dtype)
    def loop(out: Any, x: Any, start: int, stop: int) -> None:
        for i in range(start, stop):
            out[i] = apply(x[i])

    return loop


def random_words() -> Any:
    """out[i, :] = Philox of the counter `first + i`."""
    words = inlined(philox)

    @loop_of("int32")
    def loop(out: Any, low: int, high: int, first: int, start: int, stop: int) -> None:
        for i in range(start, stop):
            a, b, c, d = words(np.uint64(first + i), np.uint64(low), np.uint64(high))
            out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3] = a, b, c, d

    return loop
