"""The loop for layer and RMS normalization."""

import math
from typing import Any

import numpy as np

from lanewise.kernels.cpu.loops.signature import loop_of
from lanewise.kernels.cpu.scalars import add


def norm_rows(kind: str, dtype: str, parameters: str) -> Any:
    """Normalize each contiguous x[row, :], with 0, 1 or 2 of `weight` and `bias`."""
    real, centers, count = np.dtype(dtype).type, kind == "layer", int(parameters)
    # Sums about the first element lose log2(length) bits at worst, which only float32 can spare.
    needs_mean = centers and dtype == "float64"

    @loop_of(dtype, dtype, "float64", dtype, dtype)
    def loop(
        out: Any, x: Any, eps: Any, weight: Any, bias: Any, length: int, row_stride: int,
        first: int, last: int,
    ) -> None:  # fmt: skip
        for row in range(first, last):
            at, to = row * row_stride, row * length
            origin = np.float64(x[at]) if centers and not needs_mean else 0.0
            if needs_mean:
                for i in range(length):
                    origin = add(origin, x[at + i])
                origin /= length
            total = squares = 0.0
            for i in range(length):
                deviation = x[at + i] - origin
                total, squares = add(total, deviation), add(squares, deviation * deviation)
            shift = total / length if centers else 0.0
            scale = real(1 / math.sqrt(squares / length - shift * shift + eps[0]))
            # The mean comes as two numbers, so that its rounding does not shift the row.
            coarse = real(origin + shift)
            fine = real(origin - coarse + shift)
            for i in range(length):
                y = (x[at + i] - coarse - fine if centers else x[at + i]) * scale
                y = y * weight[i] if count > 0 else y
                out[to + i] = y + bias[i] if count > 1 else y

    return loop
