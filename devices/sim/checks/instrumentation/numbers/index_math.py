"""Finds the 32-bit arithmetic of a function that leads to addresses."""

import enum
import functools
import math
from collections import defaultdict, deque

from lanewise.devices.sim.checks.instrumentation.usage import (
    ACTS,
    LOADS,
    MATRIX,
    DataFlow,
    inputs,
    registers_in,
    results,
)
from lanewise.devices.sim.compiler.lowering.layout import callee_of
from lanewise.kernels.compile.ptx.syntax import (
    Address,
    Function,
    Immediate,
    Instruction,
    Operand,
    Register,
    Special,
    Variable,
    leaves,
)

LIMIT = 1 << 31
# A word further below zero than this is more likely an unsigned number, or a pattern of bits.
LEAST = -(1 << 30)
_SPECIAL_BOUNDS = {"%tid": 1024, "%ntid": 1024, "%laneid": 32, "%ctaid": LIMIT - 1}
_SPECIAL_BOUNDS["%nctaid"] = LIMIT - 1
_PRODUCTS = ("mul", "mad", "shl")
_WRAPPING = ("add", "sub", *_PRODUCTS)
_LARGEST_EXACT_DIVISOR = 1 << 16
# An index of vectors or of words of bits is shifted by up to this. A hash is shifted further.
_LARGEST_SCALING_SHIFT = 5
_LARGEST_PITCH = 1 << 24


class Step(enum.Enum):
    """What an instruction is to index arithmetic."""

    SOURCE = enum.auto()
    """It brings in a number, as a load does."""
    LINEAR = enum.auto()
    """It adds, multiplies, picks or copies, so a wrap in a source is an error in its result."""
    WIDENING = enum.auto()
    """It makes 64 bits of 32, after which nothing can undo a wrap."""
    REDUCING = enum.auto()
    """It divides, masks or mixes, as hashes and generators do after wrapping on purpose."""


def immediate(operand: Operand) -> int | None:
    """Return a literal as a signed word."""
    if isinstance(operand, Immediate) and isinstance(operand.value, int):
        return (operand.value + LIMIT) % (2 * LIMIT) - LIMIT
    return None


def _takes_sign(op: Instruction) -> bool:
    """Say whether an instruction looks only at a sign, as numba does for a negative index."""
    last, top = op.operands[-1], op.type.bits - 1
    if not isinstance(last, Immediate):
        return False
    return abs(last.value) == {"shr": top, "and": 1 << top}.get(op.opcode)


def step_of(op: Instruction) -> Step:
    target, types = op.operands[0], op.types
    if op.opcode == "shfl":
        return Step.LINEAR
    computes = op.opcode not in (*ACTS, *LOADS, *MATRIX, "setp", "set") and types
    if not computes or any(type_.kind not in "bus" for type_ in types) or _takes_sign(op):
        return Step.SOURCE
    if not isinstance(target, Register) or op.choice("hi sat relu") or op.type.lanes > 1:
        return Step.REDUCING
    if target.type.bits == 64 and types[-1].bits == 32 and (op.has("wide") or op.type.bits == 64):
        return Step.WIDENING
    is_plain = target.type.bits == op.type.bits and op.type.bits in (32, 64)
    is_plain &= all(len(registers_in([item])) <= 1 for item in op.operands)
    linear = (*_WRAPPING, "neg", "not", "or", "mov", "selp", "cvta", "min", "max")
    return Step.LINEAR if is_plain and op.opcode in linear else Step.REDUCING


def address_registers(op: Instruction) -> list[Register]:
    if op.opcode.startswith("prefetch") or op.has("prefetch"):
        return []
    bases = (item.base for item in op.operands if isinstance(item, Address) and not item.is_value)
    return [register for register in registers_in(bases) if register.type.bits == 64]


def _scalar_parameters(function: Function) -> set[Variable]:
    """Return the words that a function exchanges with its callers and with its PTX callees."""
    found: list[object] = [] if function.is_entry else [*function.results, *function.parameters]
    for op in function.instructions():
        if op.opcode == "call" and ((callee := callee_of(op)) is None or callee.is_defined):
            found += (leaf for operand in op.operands for leaf in leaves(operand))
    return {x for x in found if isinstance(x, Variable) and x.space == "param" and x.size in (4, 8)}


class IndexMath(DataFlow):
    """`checked` has the addresses that a wrap may reach, and `followed` what they depend on.

    What a function hands to another may become an address there, so that is followed too.
    """

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.steps = {op: step_of(op) for op in self.instructions if results(op)}
        self.steps |= dict.fromkeys(filter(self._scales_down, self.steps), Step.LINEAR)
        self.parameters = _scalar_parameters(function)
        crossing = [op for op in self.instructions if self.moves_whole_parameter(op)]
        taken = [register for op in crossing for register in results(op)]
        handed_on = [register for op in crossing for register in inputs(op)]
        self.bounds: dict[Register, int] = {}
        for op in self.steps:
            self._bound(op)
        wrapping = (results(op)[0] for op in self.steps if self._may_wrap(op))
        wrapped = self.spread(
            (register for register in (*wrapping, *taken) if register not in self.bounds),
            lambda op, _: self.steps[op] in (Step.LINEAR, Step.WIDENING),
        )
        self.checked = wrapped.intersection(
            register for op in self.instructions for register in address_registers(op)
        )
        ends = self.checked | wrapped.intersection(handed_on)
        sources = self.sources(ends, self._computes) - self.bounds.keys()
        narrow = [register for register in sources if register.type.bits == 32]
        reduced = (results(op) for op, step in self.steps.items() if step is Step.REDUCING)
        seeds = [*narrow, *taken, *(register for group in reduced for register in group)]
        self.followed = {
            register
            for register in self.spread(seeds, lambda op, _: self._computes(op)) & sources
            if register.type.bits in (32, 64) and any(map(self._computes, self.writers[register]))
        } | sources.intersection(taken)

    def parameter_of(self, op: Instruction) -> Variable | None:
        """Return the word of `parameters` that an instruction loads or stores, even in part."""
        places = (item.base for item in op.operands if isinstance(item, Address))
        base = next(places, None) if op.opcode in ("ld", "st") else None
        return base if isinstance(base, Variable) and base in self.parameters else None

    def moves_whole_parameter(self, op: Instruction) -> bool:
        if (variable := self.parameter_of(op)) is None or op.type.kind not in "bus":
            return False
        sizes = {op.type.size, *(register.type.size for register in registers_in(op.operands))}
        return sizes == {variable.size}

    def _scales_down(self, op: Instruction) -> bool:
        """Say whether a shift only changes the unit of an index, as in `vectors[i / 4]`."""
        if op.opcode != "shr" or op.type.bits != 32 or self.steps[op] is not Step.REDUCING:
            return False
        if not 0 < (immediate(op.operands[2]) or 0) <= _LARGEST_SCALING_SHIFT:
            return False
        # The compiler multiplies a quotient to get the remainder, and shifts up to get a field.
        if any(x.opcode in _PRODUCTS and not x.has("wide") for x in self.readers[results(op)[0]]):
            return False
        if any(x.opcode == "shl" for source in inputs(op) for x in self.writers[source]):
            return False
        terms = self.sources(inputs(op), self._computes)
        products = (x for term in terms for x in self.writers[term] if x.opcode in _PRODUCTS)
        literals = (immediate(item) or 0 for x in products for item in x.operands)
        return all(abs(literal) < _LARGEST_PITCH for literal in literals)

    def _computes(self, op: Instruction) -> bool:
        return self.steps[op] is not Step.SOURCE

    def _may_wrap(self, op: Instruction) -> bool:
        is_sum = self.steps[op] is Step.LINEAR and op.opcode in _WRAPPING and op.type.bits == 32
        return is_sum or self.narrows_product(op)

    def narrows_product(self, op: Instruction) -> bool:
        """Say whether an instruction keeps 32 bits of a 64-bit product, as `int i = n * m` does."""
        if op.opcode != "cvt" or not self._computes(op) or op.has("sat"):
            return False
        wide = [register for register in inputs(op) if register.type.bits == 64]
        if not wide or min(type_.bits for type_ in op.types) != 32:
            return False
        terms = self.sources(wide, lambda writer: writer.opcode == "add")
        writers = (writer for term in terms for writer in self.writers[term])
        return any(x.opcode in ("mul", "mad") and not x.has("hi") for x in writers)

    def _bound_of(self, operand: Operand) -> float:
        if isinstance(operand, Special):
            return _SPECIAL_BOUNDS.get(operand.name.partition(".")[0], math.inf)
        if isinstance(operand, Register):
            return self.bounds.get(operand, math.inf)
        value = immediate(operand)
        return value if value is not None and 0 <= value < 1 << 12 else math.inf

    def _bound(self, op: Instruction) -> None:
        """Note a result that surely lies between 0 and a limit, with no wrap on the way."""
        target = op.operands[0]
        if not isinstance(target, Register) or len(self.writers[target]) > 1 or not op.types:
            return
        if not self._computes(op) or op.type.bits != 32 or op.choice("hi wide sat"):
            return
        bound = math.inf
        match op.opcode, [self._bound_of(source) for source in op.operands[1:]]:
            case "mov" | "shr" | "div" | "rem", [a, *_]:
                bound = a
            case "add" | "or" | "xor", [a, b]:
                bound = a + b
            case "and", [a, b]:
                bound = min(a, b)
            case "mul" | "mad", [a, b, *addend]:
                bound = a * b + sum(addend)
            case "shl", [a, b]:
                bound = a * 2 ** min(b, 32)
        if bound < LIMIT and not self.has_disguised_constant(op):
            self.bounds[target] = int(bound)

    @functools.cached_property
    def _needed_bits(self) -> dict[Register, int]:
        """How many of each register's lowest bits matter."""
        needed: dict[Register, int] = defaultdict(int)
        pending = deque(reversed(self.instructions))
        while pending:
            bits = self._needed_by(op := pending.popleft(), needed)
            for register in inputs(op):
                if bits > needed[register]:
                    needed[register] = bits
                    pending += self.writers[register]
        return needed

    def _needed_by(self, op: Instruction, needed: dict[Register, int]) -> int:
        is_narrow = op in self.steps and op.types and op.type.bits == 32
        if not is_narrow or not (self.steps[op] is Step.LINEAR or op.opcode in ("and", "xor")):
            return 32
        if op.opcode in ("shr", "min", "max"):
            return 32
        bits, constant = needed[results(op)[0]], immediate(op.operands[-1]) or 0
        if op.opcode == "mul" and constant:
            return max(1, bits - (constant & -constant).bit_length() + 1)
        return max(1, bits - constant) if op.opcode == "shl" else bits

    def has_disguised_constant(self, op: Instruction) -> bool:
        """Say whether a literal stands for another number, in one of the compiler's own tricks.

        It may be a negative one whose unneeded top bits were cleared, or the inverse of a divisor.
        """
        constants = [value for value in map(immediate, op.operands[1:]) if value is not None]
        if not constants or op.opcode in ("shl", "shr") or results(op)[0].type.bits != 32:
            return False
        bits = self._needed_bits[results(op)[0]]
        for value in constants:
            if value < LEAST or (0 < bits < 32 and value >> bits - 1 == 1):
                return True
            if op.opcode in ("mul", "mad") and abs(value) > _LARGEST_EXACT_DIVISOR:
                zeros = (value & -value).bit_length() - 1
                odd, modulus = value >> zeros, 1 << 32 - zeros
                inverse = pow(odd, -1, modulus)
                if min(inverse, modulus - inverse) < min(abs(odd), _LARGEST_EXACT_DIVISOR) >> 4:
                    return True
        return False

    def culprit(self, widening: Instruction) -> Instruction:
        """Return the likeliest place of a wrap: the last product, or else the last sum."""
        pending, seen, sums = deque([widening]), {widening}, []
        while pending:
            for register in inputs(pending.popleft()):
                for op in self.writers[register] if register not in self.bounds else ():
                    is_narrow = register.type.bits == 32 and op not in seen
                    if is_narrow and self._may_wrap(op) and op.opcode not in ("add", "sub"):
                        return op
                    if is_narrow and self.steps[op] is Step.LINEAR:
                        seen.add(op)
                        pending.append(op)
                        sums += [op] * self._may_wrap(op)
        return sums[0] if sums else widening
