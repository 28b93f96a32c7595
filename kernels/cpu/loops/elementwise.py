"""Loops in which no element depends on another."""

from typing import Any

import numpy as np

from lanewise.kernels.cpu import scalars
from lanewise.kernels.cpu.generators import philox
from lanewise.kernels.cpu.loops.signature import loop_of


def unary(function: str, dtype: str) -> Any:
    """out = function(x), on contiguous elements. `function` names a factory in `scalars`."""
    apply = getattr(scalars, function)(dtype)

    @loop_of(dtype, dtype)
    def loop(out: Any, x: Any, start: int, stop: int) -> None:
        for i in range(start, stop):
            out[i] = apply(x[i])

    return loop


def random_words() -> Any:
    """out[i, :] = Philox of the counter `first + i`."""
    words = scalars.inlined(philox)

    @loop_of("int32")
    def loop(out: Any, low: int, high: int, first: int, start: int, stop: int) -> None:
        for i in range(start, stop):
            a, b, c, d = words(np.uint64(first + i), np.uint64(low), np.uint64(high))
            out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3] = a, b, c, d

    return loop
