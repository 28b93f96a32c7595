"""Finds where a C++ kernel's local arrays end, and the padding that aligns the next ones begins.

Optimized PTX shows only where each array starts. A debug compile has the declared sizes, but
another layout, so the two are matched by the lines that use them. In doubt, the padding stays.
"""

from collections.abc import Iterator
from typing import NamedTuple

from lanewise.devices.sim.checks.instrumentation.usage import ACTS, LOADS, DataFlow, registers_in
from lanewise.devices.sim.compiler.lowering.layout import Layout
from lanewise.devices.sim.compiler.lowering.local_arrays import LocalSize, slots_of, starts_array
from lanewise.kernels.compile.cpp.declarations import parameter_of
from lanewise.kernels.compile.cpp.scopes import DebugInfo
from lanewise.kernels.compile.ptx.sources import frames_of, is_library
from lanewise.kernels.compile.ptx.syntax import Address, Immediate, Instruction, Register, Unit


class _Slot(NamedTuple):
    """An array with its padding, which is less than `alignment`."""

    function: str
    depot: str
    start: int
    size: int
    alignment: int
    lines: set[tuple[str, int]]
    escapes: bool
    """Whether its address is stored or passed on, so that `lines` may lack some uses."""
    may_be_padded: bool
    fixed_loads: list[range]
    """The bytes of the loads at constant offsets, which the compiler may have widened."""


class _Declared(NamedTuple):
    slot: _Slot
    size: int
    is_flat_array: bool


def _place(op: Instruction, bases: set[Register]) -> Address | None:
    places = (item for item in op.operands if isinstance(item, Address) and item.base in bases)
    return next(places, None) if op.opcode in ("ld", "st") else None


def _slots(unit: Unit, symbol: str) -> Iterator[_Slot]:
    layout = Layout(unit, unit.functions[symbol])
    for function in layout.callees:
        depot, slots = slots_of(function)
        if depot is None:
            continue
        flow = DataFlow(function)
        for slot in slots:
            first = Immediate(slot.start)
            starts = [op for op in flow.instructions if starts_array(op) and first in op.operands]
            seeds = registers_in(op.operands[0] for op in starts)
            fixed = flow.spread(seeds, lambda op, _: op.opcode in ("mov", "cvta"))
            inside = flow.spread(seeds, lambda op, _: op.opcode not in (*LOADS, *ACTS, "setp"))
            users = {op for register in inside for op in flow.readers[register]}
            stores = (op for op in users if op.opcode in ("st", "call"))
            escapes = any(not inside.isdisjoint(registers_in(op.operands[1:])) for op in stores)
            # Other instructions often have no line of their own.
            accesses = (op for op in users if op.opcode in ("ld", "st", "call"))
            frames = (frame for op in accesses for frame in frames_of(unit, op))
            lines = {(x.file, x.line) for x in frames if not is_library(x.file)}
            alignment = min(depot.align, slot.stop & -slot.stop)
            indexed = [op.type.size for op in users if _place(op, inside - fixed)]
            indexed += [1] * (escapes and bool(layout.callees[function]))
            loads = ((op, _place(op, fixed)) for op in users if op.opcode == "ld")
            fixed_loads = [
                range(at.offset, at.offset + op.type.size * int(op.choice("v2 v4 v8", "v1")[1]))
                for op, at in loads
                if at is not None
            ]
            may_be_padded = bool(lines) and min(indexed, default=alignment) < alignment
            place = function.name, depot.name, slot.start, len(slot), alignment
            yield _Slot(*place, lines, escapes, may_be_padded, fixed_loads)


def may_have_padding(unit: Unit, symbol: str) -> bool:
    """Say whether a debug compile could tell anything about a kernel's local arrays."""
    return any(slot.may_be_padded for slot in _slots(unit, symbol))


def _declarations(debug: Unit, symbol: str) -> Iterator[_Declared]:
    variables = DebugInfo(debug.sections).variables_by_place()
    for slot in _slots(debug, symbol):
        dtypes = [parameter_of(node) for node in variables.get((slot.depot, slot.start), ())]
        match [item.dtype for item in dtypes if item.kind == "value"]:
            case [dtype] if dtype is not None and 0 < dtype.itemsize <= slot.size:
                yield _Declared(slot, dtype.itemsize, dtype.ndim == 1 and dtype.base.kind != "V")
            case _:
                yield _Declared(slot, slot.size, False)


def declared_sizes(unit: Unit, debug: Unit, symbol: str) -> Iterator[LocalSize]:
    """Yield the arrays that are smaller than their slots."""
    declarations = list(_declarations(debug, symbol))
    for slot in _slots(unit, symbol):
        fitting = [
            each
            for each in declarations
            if each.size > slot.size - slot.alignment
            # The optimizer may have made the slot of one member of something larger.
            and (each.size <= slot.size or not each.is_flat_array)
        ]
        matches = [each.slot.lines & slot.lines for each in fitting]
        possible = [
            each
            for each, lines in zip(fitting, matches, strict=True)
            if each.slot.escapes or not any(lines < others for others in matches)
        ]
        if any(matches):
            size = max(each.size for each in possible)
            size = max([size, *(load.stop for load in slot.fixed_loads if load.start < size)])
            if size < slot.size:
                yield LocalSize(slot.function, slot.start, size)
