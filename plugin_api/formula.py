"""An elementwise op's arithmetic, from which plugins make its kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Formula(NamedTuple):
    """One output element from the matching element of each input, after broadcasting.

    `numpy` is a ufunc, or a function of arrays that returns the result. `cuda` is a CUDA C++
    expression over the inputs `a`, `b`, `c`, ..., in which 16-bit floats arrive as `float`. Each
    result is converted to the output's dtype.
    """

    numpy: Callable[..., Any]
    cuda: str
