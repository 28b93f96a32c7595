"""Finds the warps in which a load cannot race, because they only hold a replica of its value.

When a tensor has fewer elements than the block has threads, Triton makes all threads load it and
compute with it, and guards each store so that one of the replicas is written. The other warps'
loads then have no effect. Triton's kernels are known by `.reqntid`, which fixes the threads.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.devices.sim.checks.instrumentation.usage import ACTS, inputs, registers_in, results
from lanewise.devices.sim.compiler.lowering.layout import Layout
from lanewise.devices.sim.runtime.artifacts import DYNAMIC_SHARED
from lanewise.devices.sim.runtime.state import WARP
from lanewise.kernels.compile.ptx.syntax import (
    Function,
    Immediate,
    Instruction,
    Label,
    Negated,
    Operand,
    Reference,
    Register,
    Special,
)

_Values = NDArray[np.int64]
_OPERATORS: dict[str, Callable[..., Any]] = {
    "mov": lambda value: value,
    "cvt": lambda value: value,
    "add": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda value, count: value << np.minimum(count, 32),
    "shr": operator.rshift,
    "bfe": lambda value, start, count: value >> start & (1 << count) - 1,
}
_COMPARISONS = "eq ne lt le gt ge"


def stores_replicas(layout: Layout) -> bool:
    """Say whether the threads that one line sends to one shared word hold replicas.

    Triton lets them all write. Their values may differ in the last bits, as each lane's sum does
    after a fused multiply-add with a shuffled value, and any of them is right.
    """
    is_tritons = layout.shared[DYNAMIC_SHARED].name == "global_smem"
    return is_tritons and "reqntid" in layout.entry.directives


def warps_that_use_loads(layout: Layout) -> dict[Instruction, int]:
    """Return a mask of those warps for each load of global memory that only some warps use."""
    threads, *others = layout.entry.directives.get("reqntid") or [0]
    if threads <= WARP or threads % WARP or max(others, default=1) > 1:
        return {}
    found = (_warps_that_use_loads_of(function, threads) for function in layout.callees)
    return {load: warps for loads in found for load, warps in loads.items()}


def _warps_that_use_loads_of(function: Function, threads: int) -> dict[Instruction, int]:
    code, guards = list(function.instructions()), _Guards(function, threads)
    effects = [op for op in code if _is_effect(op)]
    if any(op.opcode == "brx" for op in code) or all(guards.of(x) == guards.all for x in effects):
        return {}
    deciding = _deciding_branches(function)
    writers: dict[Register, list[Instruction]] = defaultdict(list)
    for op in code:
        for register in results(op):
            writers[register].append(op)
    # An instruction matters in the warps in which it leads to an effect.
    matters = defaultdict(int, {op: guards.of(op) for op in effects})
    pending = list(effects)
    while pending:
        op = pending.pop()
        causes = [each for x in (*inputs(op), *registers_in([op.guard])) for each in writers[x]]
        for cause in (*causes, *deciding[op]):
            if matters[op] & ~matters[cause]:
                matters[cause] |= matters[op]
                pending.append(cause)
    # A strong load also orders what follows it.
    loads = (op for op in code if op.opcode == "ld" and op.has("global"))
    plain = (op for op in loads if not op.choice("volatile relaxed acquire"))
    return {op: matters[op] for op in plain if 0 != matters[op] != guards.all}


def _is_effect(op: Instruction) -> bool:
    if op.opcode in ("bra", "ret", "exit", "vote", "match", "redux") or op.has("warp"):
        return False
    return op.opcode in ACTS or not results(op)


class _Guards:
    """Works out the registers that depend on the thread's index alone, for every thread."""

    def __init__(self, function: Function, threads: int) -> None:
        self.all = (1 << threads // WARP) - 1
        self._index = np.arange(threads)
        self._values: dict[Operand, _Values] = {Special("%tid.x"): self._index}
        self._possible: dict[Operand, int] = {}
        # LLVM may repeat one definition on several paths.
        definitions: dict[Register, set[object]] = defaultdict(set)
        for op in function.instructions():
            for register in results(op):
                definitions[register].add((op.name, op.operands, op.guard))
        for op in function.instructions():
            if op.guard is None and [len(definitions[each]) for each in results(op)] == [1]:
                self._learn(op)

    def of(self, op: Instruction) -> int:
        """Return the warps in which an instruction's guard may hold."""
        return self.all if op.guard is None else self._warps(op.guard)

    def _warps(self, predicate: Operand) -> int:
        if (values := self._read(predicate)) is None:
            return self._possible.get(predicate, self.all)
        return sum(1 << int(warp) for warp in np.unique(np.flatnonzero(values) // WARP))

    def _read(self, operand: Operand) -> _Values | None:
        if isinstance(operand, Immediate) and isinstance(operand.value, int):
            return np.full_like(self._index, operand.value) if abs(operand.value) < 2**31 else None
        if isinstance(operand, Negated) and (values := self._read(operand.predicate)) is not None:
            return np.where(values, 0, 1)
        return self._values.get(operand)

    def _learn(self, op: Instruction) -> None:
        target, *sources = op.operands
        if not op.types or any(type_.kind == "f" for type_ in op.types):
            return
        known = [values for values in map(self._read, sources) if values is not None]
        if len(known) < len(sources):
            if op.opcode in ("and", "or") and op.type.bits == 1:
                self._possible[target] = _OPERATORS[op.opcode](*map(self._warps, sources))
            return
        # Small numbers that are not negative mean the same in every type.
        limit = 1 << max(min(min(type_.bits for type_ in op.types), 32) - 1, 1)
        small = [bool(((values >= 0) & (values < limit)).all()) for values in known]
        if op.opcode == "and" and any(small):
            self._values[target] = known[0] & known[1]
        elif op.opcode == "setp" and len(known) == 2 and op.choice(_COMPARISONS) and all(small):
            self._values[target] = getattr(operator, op.choice(_COMPARISONS))(*known) * 1
        elif op.opcode in _OPERATORS and all(small) and not (op.type.signed and op.opcode == "bfe"):
            self._values[target] = _OPERATORS[op.opcode](*known)
        elif op.opcode == "shfl" and (known[0] == known[0][self._index & -WARP]).all():
            # Triton gets the warp's index in this way, from a value that all lanes share.
            self._values[target] = known[0]


def _deciding_branches(function: Function) -> dict[Instruction, list[Instruction]]:
    """Return, for each instruction, the guarded branches that decide whether it runs."""
    blocks: list[list[Instruction]] = [[]]
    starts: dict[Label, int] = {}
    for item in function.body or ():
        if isinstance(item, Label):
            starts[item] = len(blocks)
        else:
            blocks[-1].append(item)
        if isinstance(item, Label) or item.opcode in ("bra", "ret", "exit"):
            blocks.append([])
    end = len(blocks)
    following = []
    for number, block in enumerate(blocks):
        after, last = [number + 1], block[-1] if block else None
        if last is not None and last.opcode in ("bra", "ret", "exit"):
            target = last.operands[0] if last.operands else None
            taken = starts[target.label] if isinstance(target, Reference) else end
            after = [taken, *after * (last.guard is not None)]
        following.append(after)
    # For each block, a mask of the blocks that are on every path from it to the end.
    certain, changed = [*[-1] * end, 0], True
    while changed:
        before = certain.copy()
        for number in reversed(range(end)):
            first, *rest = (certain[each] for each in following[number])
            certain[number] = 1 << number | first & (rest[0] if rest else -1)
        changed = certain != before
    deciding: dict[Instruction, list[Instruction]] = defaultdict(list)
    for number, after in enumerate(following):
        if len(after) == 2:
            decided = certain[after[0]] ^ certain[after[1]]
            for other in (block for index, block in enumerate(blocks) if decided >> index & 1):
                for op in other:
                    deciding[op].append(blocks[number][-1])
    return deciding
