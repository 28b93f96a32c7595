"""StableHLO's syntax: types, constants and operations."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lanewise.plugin_api.dtypes import DType

Shape = tuple[int, ...]

BOOL, INDEX = np.dtype(bool), np.dtype(np.int64)
_LONGEST_SPELLED_CONSTANT = 16


class Ssa(NamedTuple):
    """A value of the text. It never changes."""

    name: str
    dtype: DType
    shape: Shape

    @property
    def type(self) -> str:
        return tensor_type(self.dtype, self.shape)


def tensor_type(dtype: DType, shape: Shape) -> str:
    return f"tensor<{'x'.join([*map(str, shape), _element_type(dtype)])}>"


def _element_type(dtype: DType) -> str:
    bits = 8 * dtype.itemsize
    by_kind = {"b": "i1", "i": f"i{bits}", "u": f"ui{bits}", "f": f"f{bits}", "V": "bf16"}
    return by_kind.get(dtype.kind, f"complex<f{bits // 2}>")


def names(values: Sequence[Ssa]) -> str:
    return ", ".join(value.name for value in values)


def types(values: Sequence[Ssa]) -> str:
    return ", ".join(value.type for value in values)


def parameters(values: Sequence[Ssa]) -> str:
    return ", ".join(f"{value.name}: {value.type}" for value in values)


def _literal(array: Any) -> str:
    if array.ndim:
        return f"[{', '.join(map(_literal, array))}]"
    if array.dtype.kind == "c":
        return f"({_literal(array.real)}, {_literal(array.imag)})"
    if array.dtype.kind in "biu":
        return str(array.item()).lower()
    if not np.isfinite(array):
        return f"0x{int(np.array(array).view(f'u{array.dtype.itemsize}')):X}"
    return np.format_float_scientific(float(array), trim="0")


class Block:
    """Lines of operations. A region within it continues its numbering."""

    def __init__(self, outer: "Block | None" = None) -> None:
        self.lines: list[str] = []
        self._numbers: Any = outer._numbers if outer else itertools.count()

    def fresh(self, dtype: DType, shape: Shape) -> Ssa:
        return Ssa(f"%v{next(self._numbers)}", dtype, tuple(shape))

    def many(self, heading: str, operands: Sequence[Ssa], likes: Sequence[Any]) -> list[Ssa]:
        """Add an operation that has a result like each of `likes`. The heading lacks the types."""
        results = [self.fresh(like.dtype, like.shape) for like in likes]
        defined = types(results) if len(results) == 1 else f"({types(results)})"
        text = f"{heading} : ({types(operands)}) -> {defined}"
        self.lines += (f"{names(results)} = {text}" if results else text).splitlines()
        return results

    def op(
        self,
        name: str,
        *operands: Ssa,
        dtype: DType | None = None,
        shape: Shape | None = None,
        more: str = "",
    ) -> Ssa:
        """Add an operation. Its result is like the last operand, but for what is given."""
        last = operands[-1]
        like = Ssa(
            "", last.dtype if dtype is None else dtype, last.shape if shape is None else shape
        )
        return self.many(f"stablehlo.{name} {names(operands)}{more}", operands, [like])[0]

    def source(self, heading: str, dtype: DType, shape: Shape) -> Ssa:
        """Add an operation that has no operands."""
        result = self.fresh(dtype, shape)
        self.lines.append(f"{result.name} = stablehlo.{heading} : {result.type}")
        return result

    def constant(self, array: Any) -> Ssa:
        is_spelled = array.size <= _LONGEST_SPELLED_CONSTANT or array.dtype == BOOL
        elements = _literal(array) if is_spelled else f'"0x{array.tobytes().hex()}"'
        return self.source(
            f"constant dense<{elements * bool(array.size)}>", array.dtype, array.shape
        )

    def full(self, number: Any, dtype: DType, shape: Shape = ()) -> Ssa:
        return self.source(f"constant dense<{_literal(np.array(number, dtype))}>", dtype, shape)

    def iota(self, count: int) -> Ssa:
        return self.source("iota dim = 0", INDEX, (count,))

    def compare(self, relation: str, first: Ssa, second: Ssa) -> Ssa:
        return self.op(f"compare {relation},", first, second, dtype=BOOL)

    def convert(self, x: Ssa, dtype: DType) -> Ssa:
        if x.dtype == dtype:
            return x
        if dtype == BOOL:
            return self.compare("NE", x, self.full(0, x.dtype, x.shape))
        return self.op("convert", x, dtype=dtype)

    def reshape(self, x: Ssa, shape: Shape) -> Ssa:
        return x if x.shape == shape else self.op("reshape", x, shape=shape)

    def broadcast(self, x: Ssa, shape: Shape) -> Ssa:
        if x.shape == shape:
            return x
        axes = list(range(len(shape) - len(x.shape), len(shape)))
        return self.op("broadcast_in_dim", x, shape=shape, more=f", dims = {axes}")

    def braced(
        self, results: Sequence[Ssa], ending: str = "stablehlo.return", label: str = ""
    ) -> str:
        """Return this block as a region or a function's body."""
        last = f"{ending} {names(results)} : {types(results)}" if results else ending
        lines = [f"  {line}" for line in (*self.lines, last)]
        return "\n".join(["{", *[label] * bool(label), *lines, "}"])

    def region(self, arguments: Sequence[Ssa], results: Sequence[Ssa]) -> str:
        return self.braced(results, label=f"^entry({parameters(arguments)}):" * bool(arguments))
