"""Finds the separate arrays in a function's local memory, so that each has bounds of its own.

LLVM puts them all in one variable, its depot, and gives each array's address by one instruction,
`add.u64 %rd, %SP, offset`. Unless its size is given, an array ends where the next begins.
"""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lanewise.devices.sim.runtime.addresses import FRAME_ALIGN
from lanewise.kernels.compile.ptx.syntax import (
    Address,
    Function,
    Immediate,
    Instruction,
    Register,
    Variable,
)

_DEPOT = "__local_depot"
_DEPOT_POINTERS = ("%SP", "%SPL")


@dataclass(eq=False, kw_only=True)
class LocalArray(Variable):
    """Its `size` bytes lie `place` bytes into the depot. The first `skew` are not the array's.

    So its place is as round as a frame's, and an access is aligned if it would be on a card.
    """

    depot: Variable
    place: int
    skew: int


class LocalSize(NamedTuple):
    """The declared size of the array at `start` in a function's depot."""

    function: str
    start: int
    size: int


def starts_array(op: Instruction) -> bool:
    match op.operands:
        case _, Register(name), Immediate(int()):
            return op.opcode == "add" and op.type.bits == 64 and name in _DEPOT_POINTERS
    return False


def skew_of(variable: Variable) -> int:
    return variable.skew if isinstance(variable, LocalArray) else 0


def _starts(function: Function) -> dict[Instruction, int]:
    return {
        op: int(offset.value)
        for op in function.instructions()
        if starts_array(op) and isinstance(offset := op.operands[2], Immediate)
    }


def slots_of(function: Function) -> tuple[Variable | None, list[range]]:
    """Return a function's depot, and the bytes there of each array with its padding."""
    depots = [item for item in function.variables if item.name.startswith(_DEPOT)]
    starts = set(_starts(function).values()) if len(depots) == 1 else set()
    if not starts or not all(0 <= start < depots[0].size for start in starts):
        return None, []
    borders = itertools.pairwise(sorted({*starts, depots[0].size}))
    return depots[0], list(itertools.starmap(range, borders))


def _has_short_pointers(function: Function) -> bool:
    """Say whether local addresses are cut to 32 bits, which leaves no room for an array's tag."""
    places = (x for op in function.instructions() if op.has("local") for x in op.operands)
    bases = (place.base for place in places if isinstance(place, Address))
    return any(isinstance(base, Register) and base.type.bits < 64 for base in bases)


def array_addresses(
    function: Function, declared: Iterable[LocalSize]
) -> dict[Instruction, Instruction]:
    """Return what to lower in place of each instruction that gives an array's address."""
    depot, slots = slots_of(function)
    sizes = {each.start: each.size for each in declared if each.function == function.name}
    if depot is None or (len(slots) == 1 and not sizes) or _has_short_pointers(function):
        return {}
    arrays = {}
    for slot in slots:
        skew = slot.start % FRAME_ALIGN
        size, place = sizes.get(slot.start, len(slot)) + skew, slot.start - skew
        arrays[slot.start] = LocalArray(
            depot.name, "local", size, 1, depot=depot, place=place, skew=skew
        )
    return {
        op: dataclasses.replace(
            op, operands=(op.operands[0], arrays[start], Immediate(arrays[start].skew))
        )
        for op, start in _starts(function).items()
    }
