"""The text of one LLVM function, on vectors of one width."""

import contextlib
import itertools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from lanewise.plugin_api.dtypes import DType

Integer = int | str
"""A 64-bit constant, or a register."""


def scalar_type(dtype: DType) -> str:
    """Return LLVM's type for a dtype in a register."""
    if dtype.kind == "f":
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


class Code:
    """Instructions are appended in order. Variables are stack slots, which LLVM makes registers."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._numbers = itertools.count()
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}

    def module(self, heading: str) -> str:
        body = "\n".join(["entry:", *self._slots, *self._lines, "ret void"])
        attributes = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        return "\n".join([*self._declarations.values(), f"{heading} {attributes} {{", body, "}"])

    def emit(self, instruction: str) -> str:
        """Add an instruction, and return its result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        """Add an instruction that has no result."""
        self._lines.append(instruction)

    def call(
        self, result: str, name: str, *arguments: tuple[str, object], is_pure: bool = False
    ) -> str:
        """Call an intrinsic or a library function, with pairs of a type and a value."""
        types = ", ".join(kind for kind, _ in arguments)
        purity = " nounwind willreturn memory(none)" if is_pure else ""
        self._declarations[name] = f"declare {result} @{name}({types}){purity}"
        text = f"call {result} @{name}({', '.join(f'{kind} {value}' for kind, value in arguments)})"
        if result != "void":
            return self.emit(text)
        self.do(text)
        return ""

    def slot(self, kind: str) -> str:
        name = f"%s{next(self._numbers)}"
        self._slots.append(f"{name} = alloca {kind}, align 64")
        return name

    @contextlib.contextmanager
    def loop(self, start: Integer, stop: Integer, step: int = 1) -> Iterator[str]:
        """Repeat what is added within, and yield the counter."""
        counter, label = self.slot("i64"), f"loop{next(self._numbers)}"
        self.do(f"store i64 {start}, ptr {counter}\nbr label %{label}\n{label}:")
        index = self.emit(f"load i64, ptr {counter}")
        goes_on = self.emit(f"icmp slt i64 {index}, {stop}")
        self.do(f"br i1 {goes_on}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield index
        self.do(f"store i64 {self.integer('add nsw', index, step)}, ptr {counter}")
        self.do(f"br label %{label}\n{label}.end:")

    def integer(self, operation: str, first: Integer, second: Integer) -> str:
        """Compute with indices. "smin" is the lesser."""
        if operation == "smin":
            return self.call("i64", "llvm.smin.i64", ("i64", first), ("i64", second))
        return self.emit(f"{operation} i64 {first}, {second}")

    def vector(self, element: str, width: int | None = None) -> str:
        return f"<{width or self.width} x {element}>"

    def suffix(self, element: str) -> str:
        """Return a vector type as intrinsics' names spell it."""
        return f"v{self.width}" + {"half": "f16", "float": "f32", "double": "f64"}.get(
            element, element
        )

    def constant(self, number: Any) -> str:
        """Return a vector of one NumPy scalar."""
        dtype = number.dtype
        if dtype.kind == "f":
            text = "0x" + struct.pack(">d", number).hex()
        else:
            text = str(np.array(number).view(f"i{dtype.itemsize}"))
        return f"splat ({scalar_type(dtype)} {text})"

    def splat(self, element: str, value: str) -> str:
        kind = self.vector(element)
        first = self.emit(f"insertelement {kind} poison, {element} {value}, i32 0")
        return self.shuffle(kind, first, "poison", [0] * self.width)

    def shuffle(self, kind: str, first: str, second: str, lanes: list[int]) -> str:
        mask = f"{self.vector('i32', len(lanes))} {self.sequence('i32', lanes)}"
        return self.emit(f"shufflevector {kind} {first}, {kind} {second}, {mask}")

    def sequence(self, element: str, numbers: list[int]) -> str:
        return f"<{', '.join(f'{element} {number}' for number in numbers)}>"
