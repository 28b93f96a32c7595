"""Lowers `ld` and `st`: the accesses that move values between registers and memory."""

import itertools
from collections.abc import Sequence

from lanewise.devices.sim.compiler.lowering import markers
from lanewise.devices.sim.compiler.lowering.access import access, kernel_parameter, space_of
from lanewise.devices.sim.compiler.lowering.emitter import Emitter
from lanewise.devices.sim.compiler.lowering.observer import Access
from lanewise.kernels.compile.ptx.syntax import Address, Instruction, Operand, Variable

_STRONG = "volatile relaxed acquire release mmio"


def _fence_if(e: Emitter, op: Instruction, ordering: str) -> None:
    if op.has(ordering):
        e.fence(ordering)


def _as_one_row(e: Emitter, op: Instruction, count: int) -> bool:
    return bool(e.mode.lanes) and not e.mode.checks and count > 1 and not op.choice(_STRONG)


def _prefetch(e: Emitter, found: Access) -> None:
    # A vector load already asks for several cache lines at once, and a hint only slows it.
    if e.mode.lanes and found.space == "global" and found.size <= 8:
        markers.prefetch(found.pointer, found.size)


def load_registers(
    e: Emitter, op: Instruction, source: Operand, targets: Sequence[Operand]
) -> None:
    type_ = op.type
    size, unused = (type_.size * count for count in (len(targets), unused_at_end(e, targets)))
    found = access(e, source, space_of(op), size, "read", unused=unused)
    _prefetch(e, found)
    strong = bool(op.choice(_STRONG))
    if strong or op.choice("cv cg"):
        e.polls()
    parameter = _kernel_parameter_offset(e, source)
    if parameter is None and _as_one_row(e, op, len(targets)):
        row = markers.load_row(found.pointer, type_.llvm, len(targets))
        for target, value in zip(targets, row, strict=True):
            e.write(target, value, type_.signed)
        return
    for index, target in enumerate(targets):
        element = found.element(index, type_.size)
        if parameter is None:
            value = element.pointer.load(type_.llvm, volatile=strong)
        else:
            value = kernel_parameter(e, parameter + index * type_.size, type_.llvm)
        e.write(target, value, type_.signed)
        e.observer.loaded(op, element, target)
    _fence_if(e, op, "acquire")


def unused_at_end(e: Emitter, targets: Sequence[Operand]) -> int:
    return len([*itertools.takewhile(lambda item: e.mentions[item] <= 1, targets[:0:-1])])


def _kernel_parameter_offset(e: Emitter, source: Operand) -> int | None:
    match source:
        case Address(Variable() as variable, offset) if variable in e.layout.parameters:
            return e.layout.parameters[variable] + offset
    return None


def store_registers(
    e: Emitter, op: Instruction, target: Operand, sources: Sequence[Operand]
) -> None:
    type_ = op.type
    found = access(e, target, space_of(op), type_.size * len(sources), "write")
    _prefetch(e, found)
    _fence_if(e, op, "release")
    if _as_one_row(e, op, len(sources)):
        markers.store_row(found.pointer, [e.read(source, type_) for source in sources])
        return
    for index, source in enumerate(sources):
        element, value = found.element(index, type_.size), e.read(source, type_)
        e.observer.storing(op, element, source, value)
        element.pointer.store(value, volatile=bool(op.choice(_STRONG)))
