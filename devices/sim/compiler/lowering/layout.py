"""Finds what an entry can reach, and gives its variables their places."""

import functools
import itertools
from collections.abc import Iterable, Sequence

from lanewise.devices.sim.compiler.lowering.local_arrays import (
    LocalArray,
    LocalSize,
    array_addresses,
)
from lanewise.devices.sim.runtime import addresses
from lanewise.devices.sim.runtime.addresses import FRAME_ALIGN
from lanewise.devices.sim.runtime.artifacts import ALLOCA_NAME, DYNAMIC_SHARED
from lanewise.devices.sim.runtime.device_calls import PREFIX
from lanewise.kernels.compile.ptx.syntax import (
    Function,
    Instruction,
    Register,
    Special,
    Unit,
    Variable,
    leaves,
)
from lanewise.plugin_api.errors import UnimplementedError

# A register, as a recursive call saves it, and what the optional checks may keep beside it.
_SAVED_REGISTER_BYTES = 24
_SAVED_FOR_CHECKS = 40
# Where cooperative groups keep the barriers of tiles that are wider than a warp.
RESERVED_SHARED = Variable("reserved by CUDA", "shared", 288, 16)
_RESERVED_REGISTER = Special("%reserved_smem_offset_1")
# The local symbol of all that `alloca` hands out. Each allocation has a size of its own.
FROM_ALLOCA = Variable(ALLOCA_NAME, "local", 0, 1)
_SWIZZLE_PERIOD = 1024
_STACK_OPCODES = ("alloca", "stacksave", "stackrestore")


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple


def size_in_bytes(formal: Variable | Register) -> int:
    return formal.size if isinstance(formal, Variable) else formal.type.size


def pack_parameters(entry: Function) -> tuple[dict[Variable | Register, int], int]:
    """Return where each kernel parameter lies, and their total size."""
    offsets, end = {}, 0
    for formal in entry.parameters:
        align = formal.align if isinstance(formal, Variable) else formal.type.size
        offsets[formal] = round_up(end, align)
        end = offsets[formal] + size_in_bytes(formal)
    return offsets, end


def frame_offsets(sizes: Iterable[int]) -> list[int]:
    """Lay items out in a frame. The last offset is its end."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + round_up(size, FRAME_ALIGN))
    return offsets


def callee_of(call: Instruction) -> Function | None:
    """Return the function that a direct call names."""
    return next((operand for operand in call.operands if isinstance(operand, Function)), None)


def calls_device_runtime(op: Instruction) -> bool:
    callee = callee_of(op) if op.opcode == "call" else None
    return callee is not None and callee.name.startswith(PREFIX)


class Layout:
    """The memory of one entry and of the functions it may call.

    A thread's stack has two halves of `stack_bytes`. The first holds frames. The second, which no
    address reaches, holds at the same offsets where to return and the registers of recursive calls.
    `stack_bytes` holds one frame of each function; a launch adds room for recursion and `alloca`.
    """

    def __init__(
        self,
        unit: Unit,
        entry: Function,
        is_checked: bool = False,
        local_sizes: Sequence[LocalSize] = (),
    ) -> None:
        self.unit = unit
        self.entry = entry
        self.callees: dict[Function, list[Function]] = {}
        self._discover(entry)
        self.recursive = {caller for caller in self.callees if caller in self.reachable(caller)}
        self.allocating = {
            function
            for function in self.callees
            if any(op.opcode in _STACK_OPCODES for op in function.instructions())
        }
        self.has_unbounded_stack = bool(self.recursive or self.allocating)
        self.has_async_copies = any(
            _is_async_copy(op) for function in self.callees for op in function.instructions()
        )
        self.uses_clusters = any(
            _uses_cluster(op) for function in self.callees for op in function.instructions()
        )
        self.calls_device_runtime = any(
            calls_device_runtime(op) for function in self.callees for op in function.instructions()
        )
        self.parameters, self.parameter_bytes = pack_parameters(entry)
        self.variables = {variable: index for index, variable in enumerate(unit.variables.values())}
        self._saved_bytes = _SAVED_REGISTER_BYTES + _SAVED_FOR_CHECKS * is_checked
        self.frame_places: dict[Variable | Register, int] = {}
        self.frame_bytes = {function: self._lay_frame(function) for function in self.callees}
        self.stack_bytes = self._stack_bytes()
        # Symbol 0 is empty, so that null faults.
        self.shared = [Variable("", "shared", 0, 1), Variable("", "shared", 0, 1, unsized=True)]
        # Where each array is stored in the block's memory, with no gaps.
        self.shared_offsets = [0, 0]
        self.static_shared_bytes = 0
        self.locals = [Variable("", "local", 0, 1), *[FROM_ALLOCA] * bool(self.allocating)]
        self._number_symbols()
        self.rewritten: dict[Instruction, Instruction] = {}
        """What is lowered in place of some instructions."""
        for function in self.callees:
            self._separate_local_arrays(function, local_sizes)
        self.shared_starts = self._lay_shared_window()

    @functools.cached_property
    def pointed_at(self) -> list[Function]:
        """The targets of calls through pointers. Finding them parses every body in the module."""
        return self.unit.address_taken()

    def _discover(self, entry: Function) -> None:
        pending = [entry]
        while pending:
            function = pending.pop()
            if function in self.callees:
                continue
            callees: list[Function] = []
            for call in (item for item in function.instructions() if item.opcode == "call"):
                direct = callee_of(call)
                callees += [direct] if direct else self.pointed_at
            defined = [callee for callee in dict.fromkeys(callees) if callee.body is not None]
            self.callees[function] = defined
            pending += defined

    def reachable(self, function: Function) -> set[Function]:
        """Return the functions that calls from `function` can lead to."""
        found: set[Function] = set()
        pending = list(self.callees[function])
        while pending:
            if (callee := pending.pop()) not in found:
                found.add(callee)
                pending += self.callees[callee]
        return found

    def _lay_frame(self, function: Function) -> int:
        items = [] if function is self.entry else [*function.results, *function.parameters]
        items += (item for item in function.variables if item.space in ("local", "param"))
        *offsets, end = frame_offsets(map(size_in_bytes, items))
        self.frame_places.update(zip(items, offsets, strict=True))
        control = FRAME_ALIGN if len(self.callees) > 1 else 0
        if function in self.recursive:
            control += round_up(self._saved_bytes * (len(function.registers) + 1), FRAME_ALIGN)
        return max(end, control)

    def _stack_bytes(self) -> int:
        needed = sum(self.frame_bytes.values())
        if needed > addresses.LARGEST_STACK:
            raise UnimplementedError(
                f"{self.entry.name} needs {needed} bytes of local memory for each thread; "
                f"the simulator has {addresses.LARGEST_STACK}"
            )
        return needed

    def _number_symbols(self) -> None:
        for function in self.callees:
            for instruction in function.instructions():
                for operand in instruction.operands:
                    for leaf in leaves(operand):
                        if isinstance(leaf, Variable):
                            self._number(leaf, instruction)
                        elif leaf == _RESERVED_REGISTER:
                            self._number(RESERVED_SHARED, instruction)
        self.shared_offsets[DYNAMIC_SHARED] = self.static_shared_bytes
        if max(len(self.shared), len(self.locals)) >= addresses.SYMBOLS:
            raise UnimplementedError(
                f"{self.entry.name} has more than {addresses.SYMBOLS - 3} shared or local variables"
            )

    def _separate_local_arrays(self, function: Function, sizes: Sequence[LocalSize]) -> None:
        rewritten = array_addresses(function, sizes)
        operands = (operand for op in rewritten.values() for operand in op.operands)
        arrays = dict.fromkeys(item for item in operands if isinstance(item, LocalArray))
        if len(self.locals) + len(arrays) < addresses.SYMBOLS:
            self.rewritten |= rewritten
            self.locals += arrays
            for array in arrays:
                self.frame_places[array] = self.frame_places[array.depot] + array.place

    def _number(self, variable: Variable, user: Instruction) -> None:
        if variable.space == "shared" and variable.unsized:
            dynamic = self.shared[DYNAMIC_SHARED]
            dynamic.name, dynamic.align = variable.name, max(dynamic.align, variable.align)
        elif variable.space == "shared" and variable not in self.shared:
            self.shared.append(variable)
            self.shared_offsets.append(self.static_shared_bytes)
            self.static_shared_bytes += round_up(variable.size, 16)
        elif variable.space in ("local", "param") and variable not in self.parameters:
            by_name_only = user.opcode == "call" or user.has("param")
            if not by_name_only and variable not in self.locals:
                self.locals.append(variable)

    def _lay_shared_window(self) -> dict[int, int]:
        """Return the address of each shared symbol, in rising order. Dynamic memory comes last.

        The room that the window has to spare becomes gaps between the arrays, so that an overrun
        faults even through a pointer whose array the code does not show.
        """
        symbols = [*range(DYNAMIC_SHARED + 1, len(self.shared))]
        used = self.static_shared_bytes
        if self.shared[DYNAMIC_SHARED].name:
            symbols.append(DYNAMIC_SHARED)
            used = addresses.LARGEST_SHARED_MEMORY
        aligns = [max(self.shared[symbol].align, 16) for symbol in symbols]
        starts, end = {}, addresses.SHARED_WINDOW_START
        spare = addresses.SHARED_WINDOW_END - end - used - sum(aligns)
        gap = max(16, spare // max(1, len(symbols) - 1))
        # Swizzled tiles count on the alignment that a card gives them by packing them together.
        gap -= gap % _SWIZZLE_PERIOD if gap > _SWIZZLE_PERIOD else 0
        for symbol, align in zip(symbols, aligns, strict=True):
            starts[symbol] = round_up(end, align)
            end = starts[symbol] + self.shared[symbol].size + gap
        return starts

    def shared_arrays(self) -> tuple[list[tuple[int, int, int, int]], list[int]]:
        """Return each array's symbol, address, size and stored place, and the borders between them.

        Each array owns half of the gap on either side of it.
        """
        arrays = [
            (symbol, start, self.shared[symbol].size, self.shared_offsets[symbol])
            for symbol, start in self.shared_starts.items()
        ] or [(0, 0, 0, 0)]
        pairs = itertools.pairwise(arrays)
        return arrays, [(low[1] + low[2] + high[1]) // 2 for low, high in pairs]

    def shared_symbol(self, variable: Variable) -> int:
        return DYNAMIC_SHARED if variable.unsized else self.shared.index(variable)

    def function_address(self, function: Function) -> int:
        return addresses.function_address(list(self.unit.functions).index(function.name))


def _uses_cluster(op: Instruction) -> bool:
    if op.opcode == "barrier":
        return op.has("cluster")
    return op.opcode in ("mapa", "getctarank") or op.has("multicast::cluster")


def _is_async_copy(op: Instruction) -> bool:
    """`wgmma` counts too, since it reads shared memory until its wait."""
    copies = op.opcode == "cp" and len(op.operands) >= 2 and not op.has("prefetch")
    return copies or op.opcode == "wgmma"
