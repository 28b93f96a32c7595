"""Tells the volatile loads that read flags from those that read data.

PTX calls no two volatile accesses a race. But `volatile` on data only hides a missing barrier, so
the `race` check excuses a load only if the code treats it as a signal from another thread.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from lanewise.devices.sim.checks.instrumentation.usage import inputs, registers_in, results
from lanewise.devices.sim.compiler.lowering.access import space_of
from lanewise.devices.sim.compiler.lowering.layout import Layout, callee_of
from lanewise.kernels.compile.ptx.syntax import (
    Address,
    Function,
    Immediate,
    Instruction,
    Label,
    Reference,
    Special,
    Variable,
    leaves,
)

# Older code uses the last two as it would `volatile`, to get past the cache.
VOLATILE = "volatile cg cv"


def is_fence(op: Instruction) -> bool:
    return op.opcode in ("membar", "fence") and not any(x.startswith("proxy") for x in op.modifiers)


def _is_volatile(op: Instruction) -> bool:
    return op.opcode in ("ld", "st") and bool(op.choice(VOLATILE))


def _base(op: Instruction) -> object:
    return next((item.base for item in op.operands if isinstance(item, Address)), None)


class _Flow:
    """Follows values through registers, and through variables that are stored to by name."""

    def __init__(self, function: Function) -> None:
        self._readers: dict[object, list[Instruction]] = defaultdict(list)
        for op in function.instructions():
            sources: Iterable[object] = inputs(op)
            if op.opcode == "ld":
                sources = [base] if isinstance(base := _base(op), Variable) else []
            elif op.opcode == "st":
                sources = registers_in(op.operands[1:])
            for source in (*sources, *registers_in([op.guard])):
                self._readers[source].append(op)

    def reached(self, starts: Iterable[Instruction]) -> set[Instruction]:
        """Return the instructions that depend on the results of some."""
        found: set[Instruction] = set()
        pending = list(starts)
        while pending:
            op = pending.pop()
            for target in _targets(op):
                pending += (reader for reader in self._readers[target] if reader not in found)
                found.update(self._readers[target])
        return found


def _stores_by_name(op: Instruction) -> bool:
    return op.opcode == "st" and isinstance(_base(op), Variable) and not op.has("global")


def _targets(op: Instruction) -> Iterable[object]:
    if op.opcode == "call":
        return leaves(op.operands[0])
    return [_base(op)] if _stores_by_name(op) else results(op)


def _is_block_barrier(op: Instruction) -> bool:
    """A barrier with a count of threads may leave out the warp that sets a flag."""
    is_barrier = op.opcode in ("bar", "barrier") and not op.has("warp")
    return is_barrier and len(op.operands) <= (3 if op.has("red") else 1)


def _tests_a_state(comparison: Instruction) -> bool:
    """Say whether a comparison asks if something is set, and not how large it is."""
    if comparison.choice("eq ne equ neu nan num"):
        return True
    literals = (item.value for item in comparison.operands if isinstance(item, Immediate))
    return comparison.type.kind != "f" and any(value in (-1, 0, 1) for value in literals)


def _across_fences(body: list[Instruction | Label]) -> Iterator[Instruction]:
    """Yield the volatile accesses that have only a fence between them and another."""
    last, is_fenced = None, False
    for item in body:
        if isinstance(item, Label) or item.opcode in ("bra", "bar", "barrier"):
            last = None
        elif is_fence(item):
            is_fenced = True
        elif _is_volatile(item):
            if last is not None and is_fenced:
                yield from (last, item)
            last, is_fenced = item, False


class _Reads:
    """Judges a function's volatile loads, and its calls of functions that return such a load."""

    def __init__(self, function: Function) -> None:
        self._function, self._body = function, function.body or []
        self._places = {item: index for index, item in enumerate(self._body)}
        flow = _Flow(function)
        self._uses = functools.cache(lambda read: flow.reached([read]))
        self._jumps = {
            op: self._places[op.operands[0].label]
            for op in function.instructions()
            if op.opcode == "bra" and isinstance(op.operands[0], Reference)
        }
        spans = (range(target, self._places[op] + 1) for op, target in self._jumps.items())
        self._loops = sorted(filter(None, spans), key=len)
        indices = [op for op in function.instructions() if _reads_thread_index(op)]
        self._by_thread = {x for op in (*indices, *flow.reached(indices)) for x in results(op)}
        self._walks = set(filter(self._steers_a_walk, _volatile_loads(function)))
        self._polled = list(filter(self._is_polled, _volatile_loads(function)))
        self._across_fences = set(_across_fences(self._body))

    def is_returned(self, read: Instruction) -> bool:
        return any(_base(op) in self._function.results for op in self._stores(read))

    def is_flag(self, read: Instruction) -> bool:
        # The compiler may have copied the first turn out of a loop that polls.
        if self._is_polled(read) or any(self._is_copy(read, x) for x in self._polled):
            return True
        is_by_thread = _base(read) in self._by_thread
        # This is how CUDA's guide shows fences: `b = Y; __threadfence(); a = X;`.
        if read in self._across_fences and not is_by_thread:
            return True
        is_shared = space_of(read) == "shared"
        if not self._decides(read) or (is_shared and self._meets_at_each_turn(read)):
            return False
        copies = [
            x for x in self._walks if read.position is not None and x.position == read.position
        ]
        uses = self._uses(read).union(*map(self._uses, copies))
        comparisons = (op for op in uses if op.opcode == "setp")
        is_state, is_acquired = all(map(_tests_a_state, comparisons)), self._is_acquired(read)
        if is_shared and is_by_thread:
            return is_state and is_acquired
        is_data = any(op.guard is None and not _stores_by_name(op) for op in self._stores(read))
        return is_acquired or (is_state and (bool(self._polled) or not is_data))

    def _stores(self, read: Instruction) -> list[Instruction]:
        return [op for op in self._uses(read) if op.opcode == "st"]

    def _decides(self, read: Instruction) -> bool:
        return any(op.guard is not None for op in self._uses(read))

    def _loops_around(self, read: Instruction) -> list[range]:
        return [loop for loop in self._loops if self._places[read] in loop]

    def _innermost_loop(self, read: Instruction) -> list[Instruction]:
        return [op for loop in self._loops_around(read)[:1] for op in self._inside(loop)]

    def _inside(self, loop: range) -> list[Instruction]:
        return [x for x in self._body[loop.start : loop.stop] if isinstance(x, Instruction)]

    def _meets_at_each_turn(self, read: Instruction) -> bool:
        """Warps that do so pass their shared data at those barriers, and need no flag."""
        return any(map(_is_block_barrier, self._innermost_loop(read)))

    def _steers_a_walk(self, read: Instruction) -> bool:
        """Say whether a loop counts up to a shared word, or searches through such words."""
        loops = self._loops_around(read)
        if not loops or space_of(read) != "shared":
            return False
        # A loop around that one may be waiting for a queue to fill.
        outer = (loop for loop in loops if loop.start != loops[0].start)
        if not all(any(map(_is_block_barrier, self._inside(loop))) for loop in outer):
            return False
        inside = self._innermost_loop(read)
        # What depends on its own last value, as a counter does, moves at each turn.
        carried = (self._uses(op) for op in inside if op in self._uses(op))
        moving = {x for op in set().union(*carried).intersection(inside) for x in results(op)}
        comparisons = (op for op in inside if op.opcode == "setp" and op in self._uses(read))
        return _base(read) in moving or any(
            not moving.isdisjoint(inputs(op)) and results(read)[0] in inputs(op)
            for op in comparisons
        )

    def _is_polled(self, read: Instruction) -> bool:
        """Say whether a loop reads a word until it changes, or watches it while it works."""
        if read in self._walks:
            return False
        loops, meets = self._loops_around(read), self._meets_at_each_turn(read)
        if not loops or not self._decides(read) or (meets and space_of(read) == "shared"):
            return False
        jumps = [(self._places[op], self._jumps[op]) for op in self._uses(read) & {*self._jumps}]
        if any(at in loop and to not in loop[1:] for at, to in jumps for loop in loops):
            return True
        varying = self._by_thread.union(*map(results, self._innermost_loop(read)))
        return read.opcode == "ld" and not meets and _base(read) not in varying

    @staticmethod
    def _is_copy(read: Instruction, polled: Instruction) -> bool:
        is_same_line = read.position is not None and read.position == polled.position
        return read.operands[1:] == polled.operands[1:] or (
            is_same_line and read.name == polled.name
        )

    def _is_acquired(self, read: Instruction) -> bool:
        """Say whether a fence follows a read before any barrier does."""
        later = (x for x in self._body[self._places[read] :] if isinstance(x, Instruction))
        return is_fence(next((x for x in later if is_fence(x) or _is_block_barrier(x)), read))


def _volatile_loads(function: Function) -> list[Instruction]:
    return [op for op in function.instructions() if op.opcode == "ld" and _is_volatile(op)]


def flag_loads(layout: Layout) -> set[Instruction]:
    reads_of = functools.cache(_Reads)

    def is_flag(read: Instruction, function: Function, callees: tuple[Function, ...] = ()) -> bool:
        if reads_of(function).is_flag(read):
            return True
        # A function's caller may poll with what it returns.
        return reads_of(function).is_returned(read) and any(
            is_flag(op, caller, (*callees, function))
            for caller, called in layout.callees.items()
            if function in called and caller not in callees
            for op in caller.instructions()
            if op.opcode == "call" and callee_of(op) in (function, None)
        )

    loads = ((op, function) for function in layout.callees for op in _volatile_loads(function))
    return {op for op, function in loads if is_flag(op, function)}


def _reads_thread_index(op: Instruction) -> bool:
    names = (x.name for item in op.operands for x in leaves(item) if isinstance(x, Special))
    return any(name.startswith(("%tid", "%laneid")) for name in names)
