"""How a loop is compiled."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from lanewise.kernels.cpu.scalars import OPTIONS


def loop_of(*pointees: str) -> Callable[[Callable[..., None]], Any]:
    """Compile a function of pointers to these dtypes, and then integers."""

    def compile_now(function: Callable[..., None]) -> Any:
        pointers = [numba.types.CPointer(numba.from_dtype(np.dtype(name))) for name in pointees]
        integers = [numba.intp] * (function.__code__.co_argcount - len(pointers))
        return numba.njit(numba.void(*pointers, *integers), **OPTIONS)(function)

    return compile_now
