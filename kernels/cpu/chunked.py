"""Reductions by NumPy, of any dtype and strides: chunk by chunk in the cache, on all threads."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lanewise.kernels.cpu.parts import Array, Box, chunk_shape, for_each_chunk
from lanewise.plugin_api.dtypes import DType


def reduce_chunks(
    reduce: Callable[[Array, Box], Any], x: Array, axes: Sequence[int], dtype: DType
) -> Array:
    """Return `reduce(chunk, kept)` of each chunk, side by side along the reduced axes.

    `reduce` keeps the rank. `kept` is the chunk's place in a result whose `axes` have length 1.
    """
    chunk = chunk_shape(x, axes)
    counts = [-(-n // chunk[axis]) if axis in axes else n for axis, n in enumerate(x.shape)]
    partials = np.empty(counts, dtype)

    def run(box: Box) -> None:
        kept, place = list(box), list(box)
        for axis in axes:
            number = box[axis].start // chunk[axis]
            kept[axis], place[axis] = slice(None), slice(number, number + 1)
        partials[tuple(place)] = reduce(x[box] if box else x, tuple(kept))

    for_each_chunk(run, x, axes)
    return partials
