"""Vectors that answer NumPy's functions by writing code, so that an op's NumPy formula compiles.

What they do not know raises, and that op then stays out of fusion.
"""

from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from lanewise.kernels.fusion.cpu.code import Code, scalar_type
from lanewise.plugin_api.dtypes import DType

BOOL = np.dtype(bool)

IMPLEMENTATIONS: dict[Any, Any] = {}
"""By NumPy's ufunc or function. `ufuncs` fills it."""


class Lanes(NDArrayOperatorsMixin):
    """A vector of bools, integers, float32 or float64."""

    def __init__(self, code: Code, dtype: DType, name: str) -> None:
        self.code = code
        self.dtype = dtype
        self.name = name

    @property
    def element(self) -> str:
        return scalar_type(self.dtype)

    @property
    def kind(self) -> str:
        return self.code.vector(self.element)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def __array__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError("the elements are not known yet")

    __bool__ = __array__

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords or ufunc not in IMPLEMENTATIONS:
            return NotImplemented
        given = [getattr(x, "dtype", BOOL if type(x) is bool else type(x)) for x in inputs]
        *kinds, _ = ufunc.resolve_dtypes((*given, None))
        return IMPLEMENTATIONS[ufunc](*map(self.like, inputs, kinds))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return (
            IMPLEMENTATIONS[function](*args, **kwargs)
            if function in IMPLEMENTATIONS
            else NotImplemented
        )

    def like(self, value: Any, dtype: DType | None = None) -> "Lanes":
        """Return a vector or a number as a vector of some dtype, by default of this one's."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(value, Lanes):
            return value.astype(dtype)
        return number(self.code, np.array(value, dtype).reshape(())[()])

    def result(self, instruction: str, dtype: DType | None = None) -> "Lanes":
        return Lanes(self.code, self.dtype if dtype is None else dtype, self.code.emit(instruction))

    def binary(self, operation: str, other: "Lanes", dtype: DType | None = None) -> "Lanes":
        return self.result(f"{operation} {self}, {other.name}", dtype)

    def intrinsic(self, name: str, *others: Any) -> "Lanes":
        arguments = [(x.kind, x.name) for x in (self, *map(self.like, others))]
        full_name = f"llvm.{name}.{self.code.suffix(self.element)}"
        return Lanes(self.code, self.dtype, self.code.call(self.kind, full_name, *arguments))

    def converted(self, operation: str, dtype: Any) -> "Lanes":
        dtype = np.dtype(dtype)
        return self.result(f"{operation} {self} to {self.code.vector(scalar_type(dtype))}", dtype)

    def view(self, dtype: Any) -> "Lanes":
        if np.dtype(dtype).itemsize != self.dtype.itemsize or "b" in (
            self.dtype.kind,
            np.dtype(dtype).kind,
        ):
            raise NotImplementedError("a view must keep the size")
        return self.converted("bitcast", dtype)

    def astype(self, dtype: Any) -> "Lanes":
        old, new = self.dtype, _supported(np.dtype(dtype))
        if old == new:
            return self
        if new.kind == "b":
            return self.binary("fcmp une" if old.kind == "f" else "icmp ne", self.like(0), BOOL)
        if old.kind == new.kind == "f":
            return self.converted("fpext" if new.itemsize > old.itemsize else "fptrunc", new)
        if new.kind == "f":
            return self.converted("sitofp" if old.kind == "i" else "uitofp", new)
        if old.kind == "f":
            # As NumPy's C code does it, for numbers that are out of range too.
            through = np.int32 if np.can_cast(new, np.int32) else np.int64
            whole = (
                self.converted("fptoui", new)
                if new == np.uint64
                else self.converted("fptosi", through)
            )
            return whole.result(f"freeze {whole}").astype(new)
        if old.kind == "b" or new.itemsize > old.itemsize:
            return self.converted("sext" if old.kind == "i" else "zext", new)
        return self.converted("trunc" if new.itemsize < old.itemsize else "bitcast", new)


def number(code: Code, value: Any) -> Lanes:
    """Return a vector of one NumPy scalar."""
    return Lanes(code, _supported(value.dtype), code.constant(value))


def _supported(dtype: DType) -> DType:
    if dtype.kind not in "biu" and dtype not in (np.float32, np.float64):
        raise NotImplementedError(f"there are no vectors of {dtype}")
    return dtype
