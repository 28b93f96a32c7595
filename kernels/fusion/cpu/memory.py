"""Vectors to and from memory, where a bool is a byte and a 16-bit float is not yet a float32."""

from typing import Any

import numpy as np

from lanewise.kernels.fusion.cpu.code import Code, scalar_type
from lanewise.kernels.fusion.cpu.lanes import BOOL, Lanes
from lanewise.plugin_api.dtypes import DType

_QUIET_NAN = 0x7FC0


def _stored(dtype: DType) -> DType:
    return np.dtype({"b": np.uint8, "V": np.uint16}.get(dtype.kind, dtype))


def _widened(raw: Lanes, dtype: DType) -> Any:
    if dtype.name == "bfloat16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    if dtype == np.float16:
        return raw.converted("fpext", np.float32)
    return raw.astype(BOOL) if dtype.kind == "b" else raw


def _narrowed(x: Any, dtype: DType) -> Any:
    if dtype.name == "bfloat16":
        bits = x.astype(np.float32).view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(x != x, _QUIET_NAN, nearest).astype(np.uint16)
    if dtype == np.float16:
        return x.astype(np.float32).converted("fptrunc", dtype)
    return x.astype(dtype).astype(_stored(dtype))


def rounded(x: Lanes, dtype: DType) -> Lanes:
    """Return what would be read back after `x` was stored as `dtype`."""
    result: Lanes = x.astype(BOOL) if dtype.kind == "b" else _widened(_narrowed(x, dtype), dtype)
    return result


def load(code: Code, pointer: str, stride: int, dtype: DType, mask: str | None) -> Lanes:
    """Read lanes that are `stride` bytes apart. Those outside the mask are zeros."""
    element = scalar_type(_stored(dtype))
    kind = code.vector(element)
    if not stride:
        name = code.splat(element, code.emit(f"load {element}, ptr {pointer}, align 1"))
    elif stride == dtype.itemsize and mask is None:
        name = code.emit(f"load {kind}, ptr {pointer}, align 1")
    else:
        function, *operands = _masked(code, pointer, stride, dtype, mask, ("load", "gather"))
        name = code.call(kind, function, *operands, (kind, "zeroinitializer"))
    result: Lanes = _widened(Lanes(code, _stored(dtype), name), dtype)
    return result


def store(x: Lanes, pointer: str, stride: int, dtype: DType, mask: str | None) -> None:
    """Write the lanes within the mask; with no stride, the first."""
    code, raw = x.code, _narrowed(x, dtype)
    if not stride:
        first = code.emit(f"extractelement {raw}, i32 0")
        code.do(f"store {raw.element} {first}, ptr {pointer}, align 1")
    elif stride == dtype.itemsize and mask is None:
        code.do(f"store {raw}, ptr {pointer}, align 1")
    else:
        function, *operands = _masked(code, pointer, stride, dtype, mask, ("store", "scatter"))
        code.call("void", function, (raw.kind, raw.name), *operands)


def _masked(
    code: Code, pointer: str, stride: int, dtype: DType, mask: str | None, verbs: tuple[str, str]
) -> tuple[Any, ...]:
    """Return an intrinsic's name, and its address, alignment and mask."""
    suffix = code.suffix(scalar_type(_stored(dtype)))
    rest = ("i32", 1), (code.vector("i1"), mask or code.constant(np.True_))
    if stride == dtype.itemsize:
        return f"llvm.masked.{verbs[0]}.{suffix}.p0", ("ptr", pointer), *rest
    offsets = code.sequence("i64", [lane * stride for lane in range(code.width)])
    pointers = code.emit(f"getelementptr i8, ptr {pointer}, {code.vector('i64')} {offsets}")
    return f"llvm.masked.{verbs[1]}.{suffix}.v{code.width}p0", (code.vector("ptr"), pointers), *rest


def prefetch(code: Code, pointer: str, distance: int, nbytes: int) -> None:
    """Start to fetch some bytes that lie ahead. They need not exist."""
    for offset in range(distance, distance + nbytes, 64):
        line = code.emit(f"getelementptr i8, ptr {pointer}, i64 {offset}")
        code.call("void", "llvm.prefetch.p0", ("ptr", line), ("i32", 0), ("i32", 3), ("i32", 1))
