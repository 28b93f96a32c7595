"""What each instruction means to the `race` check, and which kinds of order a kernel can make."""

import functools
from collections import defaultdict
from typing import NamedTuple

from lanewise.devices.sim.checks.instrumentation.usage import inputs, registers_in, results
from lanewise.devices.sim.checks.instrumentation.volatile_flags import (
    VOLATILE,
    flag_loads,
    is_fence,
)
from lanewise.devices.sim.checks.shadow import state as c
from lanewise.devices.sim.compiler.lowering.access import space_of
from lanewise.devices.sim.compiler.lowering.layout import Layout, callee_of
from lanewise.devices.sim.compiler.lowering.observer import Access
from lanewise.devices.sim.compiler.lowering.provenance import Provenance
from lanewise.devices.sim.runtime.state import ALL_LANES
from lanewise.kernels.compile.ptx.syntax import (
    Address,
    Function,
    Immediate,
    Instruction,
    Operand,
    Variable,
)

_ATOMICS = ("atom", "red", "sured")
_SCOPED = "relaxed acquire release acq_rel mmio"
_MBARRIER_BYTES = 8


class Meaning(NamedTuple):
    """An access's flavor, and its role in ordering others. `shadow.state` lists both."""

    flavor: int = c.PLAIN
    role: int = 0


def _scope(op: Instruction) -> int:
    return {"cta": c.BLOCK, "cluster": c.CLUSTER}.get(op.choice("cta cluster"), c.DEVICE)


def ordering_of(op: Instruction) -> int:
    """Return the role that a fence or an access gets from its scope and its semantics."""
    both = op.has("acq_rel") or (is_fence(op) and not op.choice("acquire release"))
    acquires, releases = (both or op.has(name) for name in ("acquire", "release"))
    return _scope(op) | acquires * c.ACQUIRES | releases * c.RELEASES


def _mbarrier_meaning(op: Instruction, found: Access) -> Meaning:
    if op.has("init"):
        return Meaning()
    if op.opcode == "cp":
        role = c.AWAITS_COPIES if op.has("mbarrier") else c.AWAITS_BULK | c.RELEASES
    elif op.choice("arrive arrive_drop"):
        role = 0 if op.has("relaxed") else c.RELEASES
    else:
        role = 0 if op.choice("expect_tx inval") or found.action == "read" else c.RELEASES
    return Meaning(c.STRONG, c.ON_MBARRIER | role)


def _copy_meaning(op: Instruction, found: Access) -> Meaning:
    if found.action != "update":
        bulk = c.BULK_IN_GROUP if op.has("bulk_group") else c.BULK
        return Meaning(bulk if op.has("bulk") else c.ASYNC)
    is_mbarrier = found.space == "shared" and found.size == _MBARRIER_BYTES
    return _mbarrier_meaning(op, found) if is_mbarrier else Meaning(c.STRONG)


def _names_its_barrier(op: Instruction) -> bool:
    """Say whether an instruction is a barrier that only some warps may wait at."""
    if op.opcode not in ("bar", "barrier") or op.choice("warp cluster"):
        return False
    return len(op.operands) > (3 if op.has("red") else 1)


def _takes_mask(op: Instruction) -> bool:
    return op.opcode in ("shfl", "vote", "match", "redux", "elect") or op.has("warp")


class Synchronization:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._code = {op: function for function in layout.callees for op in function.instructions()}
        self._flags = flag_loads(layout)
        self._provenance = functools.cache(functools.partial(Provenance, layout))
        self._used: set[object] = {item for function in layout.callees for item in function.results}
        self._writers: dict[Operand, list[Instruction]] = defaultdict(list)
        for op in self._code:
            self._used.update(inputs(op), registers_in([op.guard]))
            for register in results(op):
                self._writers[register].append(op)
        self._ordering = [
            op
            for op in self._code
            if (is_fence(op) or op.opcode in ("ld", "st", "tensormap", *_ATOMICS))
            and ordering_of(op) & ~c.SCOPE_BITS
        ]
        self.releases = any(ordering_of(op) & c.RELEASES for op in self._ordering)
        loads = (op for op in self._code if op.opcode == "ld" and self._learns(op))
        self._looks_back = any(self._may_be_global(op, self._code[op]) for op in loads)
        shared = [op for op in self._code if space_of(op) in ("shared", "generic")]
        self._initializes_flags = any(map(self._needs_initial_value, shared)) and any(
            op.opcode == "st" and op.choice(f"volatile {_SCOPED}") for op in shared
        )
        self.traits = self._find_traits()

    def _constant(self, operand: Operand) -> int | None:
        match self._writers.get(operand):
            case [op] if op.opcode == "mov":
                operand = op.operands[1]
        is_known = isinstance(operand, Immediate) and isinstance(operand.value, int)
        return int(operand.value) if is_known and isinstance(operand, Immediate) else None

    def _learns(self, op: Instruction) -> bool:
        """Say whether an access reads a value by which its thread may come after others."""
        if op.opcode not in ("ld", "atom"):
            return False
        if op.choice("acquire acq_rel"):
            return True
        is_strong = op.opcode == "atom" or op.choice(_SCOPED) or op in self._flags
        is_strong = is_strong or (op.has("volatile") and self.releases)
        return bool(is_strong) and not self._used.isdisjoint(results(op))

    def _needs_initial_value(self, op: Instruction) -> bool:
        return self._learns(op) or (op.opcode in _ATOMICS and not op.has("exch"))

    def meaning(self, op: Instruction, found: Access, is_guess: bool = False) -> Meaning:
        """`is_guess` says that a load seeds a compare-and-swap loop, and so may be stale."""
        if op.opcode == "mbarrier":
            return _mbarrier_meaning(op, found)
        if op.opcode == "cp":
            return _copy_meaning(op, found)
        if op.opcode == "wgmma":
            return Meaning(c.PRODUCT)
        flavor = (c.STRONG_IN_BLOCK, c.STRONG_IN_CLUSTER, c.STRONG)[_scope(op)]
        role = ordering_of(op) | c.LEARNS * self._learns(op)
        if self._initializes_flags and found.space == "shared":
            role |= c.INITIALIZES * (op.opcode == "st")
            role |= c.NEEDS_INITIAL_VALUE * self._needs_initial_value(op)
        if op.opcode in _ATOMICS:
            return Meaning(flavor, role | c.SIGNALS | c.UPDATES | self._purpose(op))
        if op.opcode not in ("ld", "st") or not op.choice(f"{_SCOPED} {VOLATILE}"):
            return Meaning(c.STRONG if is_guess else c.PLAIN)
        if not (op.choice(_SCOPED) or op in self._flags or is_guess):
            flavor = c.VOLATILE
        if op.opcode == "st":
            ends_reads = self._looks_back and found.space == "global" and not op.choice("cg cta")
            return Meaning(flavor, role | c.SIGNALS | c.ENDS_READS * ends_reads)
        return Meaning(flavor, role | c.POLLS * (flavor != c.VOLATILE))

    def _purpose(self, atomic: Instruction) -> int:
        if atomic.opcode != "atom":
            return 0
        amount = self._constant(atomic.operands[2])
        if atomic.choice("add or xor") and amount == 0:
            return c.POLLS
        steps_by_one = atomic.has("add") and amount in (1, -1, ALL_LANES)
        return c.TAKES_TICKET if atomic.choice("inc dec") or steps_by_one else 0

    def _may_be_global(self, op: Instruction, function: Function) -> bool:
        if space_of(op) != "generic":
            return space_of(op) == "global"
        address = next((item for item in op.operands if isinstance(item, Address)), None)
        root = address and self._provenance(function).root(address)
        return not isinstance(root, Variable) or root.space == "global"

    def _find_traits(self) -> int:
        code, clusters = self._code, self._layout.uses_clusters
        learning = [op for op in code if self._learns(op)]
        learns_globally = any(self._may_be_global(op, code[op]) for op in learning)
        has_mbarriers = any(op.opcode == "mbarrier" for op in code)
        traits = 0
        if self.releases and (learning or has_mbarriers or clusters):
            for op in self._ordering:
                traits |= 1 << _scope(op)
        if clusters or (learns_globally and traits >> c.CLUSTER):
            traits |= c.ORDERS_BLOCKS
        masks = (self._constant(op.operands[-1]) for op in code if _takes_mask(op))
        splits_warps = any(mask not in (-1, ALL_LANES) for mask in masks)
        if traits or has_mbarriers or splits_warps or any(map(_names_its_barrier, code)):
            traits |= c.ORDERS_THREADS
        if learns_globally or any(self._cannot_be_undone(*item) for item in code.items()):
            traits |= c.NEEDS_ONE_CORE
        return traits

    def _cannot_be_undone(self, op: Instruction, function: Function) -> bool:
        """Say whether an instruction prints, allocates, launches or signals to other work."""
        if op.opcode == "call":
            callee = callee_of(op)
            return callee is not None and not callee.is_defined and callee.name != "__assertfail"
        signals = op.opcode == "st" and bool(op.choice(f"volatile {_SCOPED}"))
        signals = signals or (op.opcode in _ATOMICS and op.has("sys"))
        return signals and self._may_be_global(op, function)
