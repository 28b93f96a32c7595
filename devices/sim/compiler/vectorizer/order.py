"""Orders the instructions of a block, and finds those that are best written together.

Bounds checks go ahead of the loads between them, so that one test serves many. Other work waits
until its result is needed. Each accumulator of a matrix product is then finished before the next
is begun, and only the factors compete for the CPU's registers.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from lanewise.devices.sim.compiler.lowering import markers
from lanewise.devices.sim.compiler.vectorizer.sums import NEAR, Sums, callee
from lanewise.devices.sim.runtime.state import STRIDE
from lanewise.kernels.compile.llvm.bitcode import Instruction, Number, Operand

_COMPUTING = ("binary", "cast", "compare", "select", "fneg", "freeze", "getelementptr")
# Fewer checks or products in a row than this are each made by themselves.
_FEWEST_CHECKS = _FEWEST_PRODUCTS = 4
# In bytes. Loads of shared memory that lie so close together are taken from the same vectors.
_LONGEST_ROW = 32
_LONGEST_ARRAY = 8 * STRIDE
# Stands for the place of shared memory, which is far from all of the `Block`'s arrays.
_IN_SHARED = -_LONGEST_ARRAY


class Check(NamedTuple):
    """A bounds check whose address lies `distance` bytes after that of `model`."""

    model: Instruction
    distance: int
    state: int


class Checks(NamedTuple):
    """Bounds checks in the program's order, with no effect between them."""

    members: list[Check]


class SharedLoads(NamedTuple):
    """Loads of one type from shared memory, with their distances from the first."""

    members: list[tuple[Instruction, int]]


class Products(NamedTuple):
    """Multiply-adds that flush. Each but the last is used only as the addend of the next."""

    members: list[Instruction]


Step = Instruction | Checks | SharedLoads | Products


def loaded_pointer(made: Instruction) -> Operand | None:
    if made.opcode == "load" and made.flag != "volatile":
        return made.operands[0]
    return made.operands[1] if callee(made).startswith(markers.LOAD_ROW) else None


def _only_computes(made: Instruction) -> bool:
    if name := callee(made):
        is_intrinsic = name.startswith("llvm.") and made.type.name != "void"
        return name in (markers.WIDENED, markers.FLUSHING_FMA) or (
            is_intrinsic and len(made.operands) > 1
        )
    return made.opcode in (*_COMPUTING, "extractvalue") or made.flag == "invariant"


def in_order(
    block: list[Instruction], sums: Sums, is_used_later: Callable[[Instruction], bool]
) -> list[Step]:
    uses = Counter(operand for made in block for operand in made.operands)
    order = _Order(sums, lambda made: uses[made] == 1 and not is_used_later(made))
    for made in block[:-1]:
        order.add(made)
    order.end_checks()
    order.need(made for made in block[:-1] if is_used_later(made))
    order.need(block[-1].operands)
    return [*order.steps, block[-1]]


class _Order:
    def __init__(self, sums: Sums, is_used_once: Callable[[Instruction], bool]) -> None:
        self._is_used_once = is_used_once
        self._sums = sums
        self.steps: list[Step] = []
        self._waiting: set[Operand] = set()
        # The waiting loads, by their place in the `Block`. None stands for any memory.
        self._loads: dict[int | None, list[Instruction]] = defaultdict(list)
        self._neighbours: dict[Hashable, list[Instruction]] = defaultdict(list)
        self._checks: list[Instruction] = []
        # These wait for the checks around them, so as not to part those.
        self._prefetches: list[Instruction] = []
        # The results that must not be computed before those checks have passed.
        self._unchecked: set[Operand] = set()

    def add(self, made: Instruction) -> None:
        pointer = loaded_pointer(made)
        is_unchecked = not self._unchecked.isdisjoint(made.operands)
        if made.opcode == "phi":
            self.steps.append(made)
        elif _only_computes(made):
            self._waiting.add(made)
            may_trap = made.operation[1:] in ("div", "rem") or made.opcode == "load"
            if is_unchecked or (may_trap and self._checks and not self._is_safe(pointer)):
                self._unchecked.add(made)
        elif pointer is not None:
            self._waiting.add(made)
            place, is_shared = self._sums.place_in_block(pointer), self._sums.is_shared(pointer)
            self._loads[_IN_SHARED if is_shared else place].append(made)
            if is_unchecked or (place is None and self._checks):
                self._unchecked.add(made)
            if is_shared:
                self._neighbours[self._sums.of(pointer).terms, made.type].append(made)
        elif callee(made) == markers.REQUIRE_WITHIN and isinstance(made.operands[4], Number):
            if is_unchecked:
                self.end_checks()
            self._checks.append(made)
        elif callee(made) == markers.PREFETCH:
            self._prefetches.append(made)
        else:
            self._add_effect(made)

    def _is_safe(self, pointer: Operand | None) -> bool:
        return pointer is not None and self._sums.place_in_block(pointer) is not None

    def _add_effect(self, made: Instruction) -> None:
        self.end_checks()
        self.need(made.operands)
        place = self._sums.place_in_block(made.operands[0]) if made.opcode == "store" else None
        # A store to one of the block's own arrays leaves the others, and shared memory, alone.
        for key in [*self._loads]:
            if place is None or key is None or abs(key - place) < _LONGEST_ARRAY:
                self.need(self._loads.pop(key))
        self.steps.append(made)

    def end_checks(self) -> None:
        self._add_checks()
        for made in self._prefetches:
            self.need(made.operands)
            self.steps.append(made)
        self._prefetches.clear()

    def _add_checks(self) -> None:
        checks, self._checks = self._checks, []
        self._unchecked.clear()
        if len(checks) < _FEWEST_CHECKS:
            for made in checks:
                self.need(made.operands)
                self.steps.append(made)
            return
        models: dict[Hashable, tuple[Instruction, int]] = {}
        members = []
        for made in checks:
            _, offset, limit, align, state, address = made.operands
            assert isinstance(align, Number)
            assert isinstance(state, Number)
            (terms, at), shown = self._sums.of(offset), self._sums.of(address)
            alike = terms, limit, align, at % (align.value or 1), shown.terms, shown.constant - at
            model, first = models.setdefault(alike, (made, at))
            if abs(at - first) >= NEAR:
                model, first = made, at
            self.need(model.operands)
            members.append(Check(model, at - first, state.value or 0))
        self.steps.append(Checks(members))

    def need(self, operands: Iterable[Operand]) -> None:
        """Write the waiting instructions from which these values come."""
        stack = [*operands][::-1]
        while stack:
            if (made := stack[-1]) not in self._waiting:
                stack.pop()
                continue
            assert isinstance(made, Instruction)
            chain = self._products_ending_in(made)
            inputs = [item for member in chain or [made] for item in member.operands]
            if missing := [item for item in inputs if item in self._waiting and item not in chain]:
                stack += missing[::-1]
                continue
            self._waiting.difference_update([made, *chain])
            self.steps.append(Products(chain) if chain else self._with_neighbours(made))

    def _products_ending_in(self, last: Instruction) -> list[Instruction]:
        chain = [last] * (callee(last) == markers.FLUSHING_FMA)
        while chain and callee(addend := chain[-1].operands[3]) == markers.FLUSHING_FMA:
            assert isinstance(addend, Instruction)
            if addend not in self._waiting or not self._is_used_once(addend):
                break
            chain.append(addend)
        return chain[::-1] if len(chain) >= _FEWEST_PRODUCTS else []

    def _with_neighbours(self, made: Instruction) -> Step:
        pointer = loaded_pointer(made)
        if pointer is None or not self._sums.is_shared(pointer):
            return made
        terms, start = self._sums.of(pointer)
        members, others = [(made, 0)], []
        for other in self._neighbours[terms, made.type]:
            if other in self._waiting:
                distance = self._sums.of(other.operands[-1]).constant - start
                if 0 <= distance < _LONGEST_ROW:
                    members.append((other, distance))
                    self._waiting.remove(other)
                else:
                    others.append(other)
        self._neighbours[terms, made.type] = others
        return SharedLoads(members)
