"""How a loop is compiled."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

Function = Callable[..., Any]

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
"""With these nothing raises or refers to numba's runtime, so the code loads without numba."""


def inlined(function: Function) -> Function:
    """Compile a function into its callers."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)  # type: ignore[no-any-return]


def loop_of(*pointees: str) -> Callable[[Callable[..., None]], Any]:
    """Compile a function of pointers to these dtypes, and then integers."""

    def compile_now(function: Callable[..., None]) -> Any:
        pointers = [numba.types.CPointer(numba.from_dtype(np.dtype(name))) for name in pointees]
        integers = [numba.intp] * (function.__code__.co_argcount - len(pointers))
        return numba.njit(numba.void(*pointers, *integers), **_OPTIONS)(function)

    return compile_now
