"""The `nan` check: arithmetic that makes a NaN or an infinity from finite numbers.

Compilers compute both sides of a choice, as in `b != 0 ? a / b : 0`. So such a result only gets a
mark, which names the instruction and passes to all that is computed from it. The fault comes when a
marked value is stored or decides what the thread does. Within a line that has a math function, a
mark lasts only as long as the value is not finite.
"""

import functools
import operator

from lanewise.devices.sim.checks.instrumentation.numbers.math_lines import (
    Line,
    MathLines,
    computes_float,
    float_type,
    is_library,
)
from lanewise.devices.sim.checks.instrumentation.taint import Shadow, aside, is_clean
from lanewise.devices.sim.checks.instrumentation.usage import (
    ACTS,
    LOADS,
    MATRIX,
    inputs,
    registers_in,
    results,
)
from lanewise.devices.sim.checks.shadow.state import Clocks
from lanewise.devices.sim.compiler.instructions.arithmetic.floats import rounded
from lanewise.devices.sim.compiler.instructions.arithmetic.packed import split, unpack
from lanewise.devices.sim.compiler.instructions.arithmetic.rounding import decode
from lanewise.devices.sim.compiler.instructions.matrix.fragments import wait_for_whole_warp
from lanewise.devices.sim.compiler.lowering import markers, warp_steps
from lanewise.devices.sim.compiler.lowering.emitter import Emitter
from lanewise.devices.sim.compiler.lowering.observer import Access, Observer
from lanewise.devices.sim.native import translate
from lanewise.devices.sim.native.intrinsics import lanes_equal
from lanewise.devices.sim.native.structs import fields
from lanewise.kernels.compile.llvm.ir import Value
from lanewise.kernels.compile.ptx.syntax import Instruction, Register, Vector, leaves
from lanewise.kernels.compile.ptx.types import F16, PRED, Type

# A mark is this less the site, so that the earlier of two sites prevails.
_SITES = 1 << 30
# With this bit, a mark stays even if what is computed from the value is finite.
_LASTING = 1 << 31
_EXPONENTS = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0xFF << 23, "tf32": 0xFF << 23}
_EXPONENTS |= {"f64": 0x7FF << 52, "e5m2": 0x7C, "e4m3": 0x7F}


def _is_not_finite(value: Value, element: Type) -> Value:
    """Say whether any of the floats that a value holds is a NaN or an infinity."""
    exponent = _EXPONENTS[element.name]
    parts = split(value.as_bits(), element.bits)
    return functools.reduce(
        operator.or_,
        ((part & exponent).eq(exponent) for part in parts),
        value.builder.const("i1", 0),
    )


def _is_group_product(op: Instruction) -> bool:
    return op.opcode == "wgmma" and op.has("mma_async") and op.type.kind == "f"


class NonFinite(Observer):
    def __init__(self, e: Emitter) -> None:
        self._e = e
        self._lines_of = functools.cache(functools.partial(MathLines, e.layout.unit))
        self._marks = Shadow(e, self._followed, lambda a, b: a.intrinsic("umax", b))
        self._passed_on = self._was_given = e.const("i64", 0)
        self._addends: list[Value] = []

    @property
    def _lines(self) -> MathLines:
        return self._lines_of(self._e.piece.function)

    def _followed(self) -> set[Register]:
        return set() if is_library(self._e.piece.function) else self._lines.followed

    def _given(self, line: Line | Instruction) -> Register:
        """Return the flag that says that a line or a product was given a NaN or an infinity."""
        return self._e.hidden_register((self, line), PRED)

    def _any_not_finite(self, typed: list[tuple[Register, Type | None]]) -> Value:
        e = self._e
        found = (_is_not_finite(e.get(item), type_.element) for item, type_ in typed if type_)
        return functools.reduce(operator.or_, found, e.const("i1", 0))

    def _fresh(self, is_lasting: bool) -> Value:
        return self._e.const("i64", _SITES - self._e.site("nan", "") | _LASTING * is_lasting)

    def _require(self, mark: Value, how: str, only_lasting: bool = False) -> None:
        if not is_clean(mark):
            is_fine = mark.compare("ult", _LASTING if only_lasting else 1)
            self._e.require(
                is_fine, self._e.site("nan", how), mark.like(_SITES) - (mark & ~_LASTING)
            )

    def _take_in(self, op: Instruction, registers: list[Register]) -> None:
        """Make the marks of values last that have left their line."""
        lines = self._lines
        for register in self._marks.covers(registers):
            writers = [x for x in lines.writers[register] if lines.lines[x] != lines.lines[op]]
            if any(map(lines.is_math, writers)):
                mark = self._marks.of([register])
                self._marks.set([register], mark.eq(0).select(mark, mark | _LASTING))

    def entered(self) -> None:
        self._marks.clear()
        for line in self._lines.first_steps:
            self._e.set(self._given(line), self._e.const("i1", 0))

    def guard(self, op: Instruction) -> None:
        self._require(self._marks.of(registers_in([op.guard])), "branches on it", only_lasting=True)

    def before(self, op: Instruction) -> None:
        e, lines, marks = self._e, self._lines, self._marks
        # The `index` check shows the observers an instruction that is not in the code.
        if is_library(e.piece.function) or op not in lines.lines:
            return
        with aside(e, op):
            self._take_in(op, inputs(op))
            self._passed_on = e.const("i64", 0)
            if op.opcode in LOADS:
                self._require(marks.of(inputs(op)), "uses it in an address", only_lasting=True)
            elif op.opcode == "st":
                is_inner = not lines.library_parameters.isdisjoint(leaves(op.operands[0]))
                self._require(marks.of(inputs(op)), "stores it", only_lasting=is_inner)
            elif op.opcode in (*ACTS, *MATRIX, "shfl"):
                self._require(marks.of(inputs(op)), f"passes it to {op.opcode}")
            else:
                self._passed_on = marks.passed_on(op)
            if self._multiplies_in_registers(op):
                self._offer_factors(op)
                return
            if _is_group_product(op):
                self._note_registers_of_group(op)
                return
            if op.opcode in ("atom", "red") and op.has("add") and op.type.kind == "f":
                sources = leaves(op.operands[2 if op.opcode == "atom" else 1])
                self._addends = [e.read(source, op.type) for source in sources]
            if lines.is_math(op):
                self._note_given(op)
            elif computes_float(op):
                types = op.types[1:] if op.opcode == "cvt" else op.types
                self._was_given = self._any_not_finite(
                    [(register, float_type(types, register)) for register in inputs(op)]
                )
                for literal in (x for x in op.operands[1:] if not isinstance(x, Register)):
                    if types[-1].element.name in _EXPONENTS:
                        self._was_given |= _is_not_finite(
                            e.read(literal, types[-1]), types[-1].element
                        )

    def _multiplies_in_registers(self, op: Instruction) -> bool:
        is_product = op.opcode == "mma" or (op.opcode == "wmma" and op.has("mma"))
        return is_product and all(type_.name in _EXPONENTS for type_ in op.types)

    def _offer_factors(self, op: Instruction) -> None:
        """Find out whether any lane gives a product a value that is not finite."""
        e = self._e
        warp_steps.run_pending(e)
        types = op.types[1:] if len(op.types) == 4 else (F16, F16, op.types[1])
        sources = zip(op.operands[1:4], types, strict=True)
        typed = [(item, type_) for source, type_ in sources for item in registers_in([source])]
        wait_for_whole_warp(e, op, [self._any_not_finite([*typed])])
        words = e.warp_words()
        agreed = markers.reading(
            "finite", lambda at: translate.call(at.builder, lanes_equal, at, 0, 0), words
        )
        e.set(self._given(op), agreed.resize(32).ne(-1))

    def _bad_factor_flag(self) -> Value:
        """A warpgroup's threads share the reading of its tiles, so the flag is their block's."""
        clocks = self._e.block_field("observed", "ptr")
        return clocks.offset(fields(Clocks)["has_bad_factor"].offset)

    def _note_factor(self, is_bad: Value) -> None:
        with self._e.when(is_bad):
            self._bad_factor_flag().store(self._e.const("i64", 1))

    def _note_registers_of_group(self, op: Instruction) -> None:
        warp_steps.run_pending(e := self._e)
        e.set(self._given(op), self._any_not_finite([(item, op.type) for item in results(op)]))
        if isinstance(op.operands[1], Vector):
            factors = registers_in(op.operands[1:2])
            self._note_factor(self._any_not_finite([(item, op.types[1]) for item in factors]))

    def _mark_of_group_product(self, op: Instruction) -> Value:
        warp_steps.run_pending(e := self._e)
        is_excused = e.get(self._given(op)) | self._bad_factor_flag().load("i64").ne(0)
        earlier = self._marks.of(results(op))
        mark = (earlier.ne(0) | is_excused).select(earlier, self._fresh(True))
        return self._any_not_finite([(item, op.type) for item in results(op)]).select(mark, 0)

    def _note_given(self, op: Instruction) -> None:
        e, lines = self._e, self._lines
        flag = self._given(lines.lines[op])
        is_first = lines.first_steps[lines.lines[op]] is op
        outer = [x for x in inputs(op) if lines.comes_from_outside(x, op)]
        typed = [(x, lines.floats.get(x)) for x in outer if not lines.is_constant(x)]
        if is_first or typed:
            e.set(flag, self._any_not_finite(typed) | (0 if is_first else e.get(flag)))

    def after(self, op: Instruction) -> None:
        e, lines, marks = self._e, self._lines, self._marks
        if not marks.covers(results(op)):
            return
        with aside(e, op):
            mark = self._passed_on
            if op.opcode in MATRIX:
                mark = e.const("i64", 0)
                if self._multiplies_in_registers(op):
                    warp_steps.run_pending(e)
                    is_bad = self._any_not_finite([(item, op.type) for item in results(op)])
                    mark = (is_bad & ~e.get(self._given(op))).select(self._fresh(True), mark)
                elif _is_group_product(op):
                    mark = self._mark_of_group_product(op)
                marks.set(results(op), mark)
                return
            typed = [(register, lines.floats.get(register)) for register in results(op)]
            is_float = any(type_ for _, type_ in typed) and not lines.is_constant(op.operands[0])
            if lines.is_math(op) and is_float:
                is_bad, flag = self._any_not_finite(typed), self._given(lines.lines[op])
                if lines.is_library_step(op):
                    mark = (mark.eq(0) & ~e.get(flag)).select(self._fresh(False), mark)
                else:
                    e.set(flag, e.get(flag) | is_bad & mark.eq(0))
                mark = (is_bad | mark.compare("uge", _LASTING)).select(mark, 0)
            elif computes_float(op) and not lines.is_math(op):
                is_made = self._any_not_finite([(results(op)[0], op.type)]) & ~self._was_given
                mark = (is_made & mark.eq(0)).select(self._fresh(True), mark)
            marks.set(results(op), mark)

    def accessed(self, op: Instruction, found: Access) -> None:
        if _is_group_product(op):
            words = [found.pointer.offset(n, 8).load("i64") for n in range(found.size // 8)]
            tests = (_is_not_finite(x, type_) for x in words for type_ in op.types[1:])
            self._note_factor(functools.reduce(operator.or_, tests))
        # An atomic sum's result is in memory, where no mark can follow it.
        addends, self._addends, e = self._addends, [], self._e
        for index, addend in enumerate(addends):
            old, element = (
                found.pointer.offset(index, op.type.size).load(addend.type),
                op.type.element,
            )
            for a, b in zip(unpack(old, op.type), unpack(addend, op.type), strict=True):
                total = rounded("add", element, "rn", decode(a, element), decode(b, element))
                was_given = _is_not_finite(a, element) | _is_not_finite(b, element)
                site = e.site("nan", "stores it")
                e.require(was_given | ~_is_not_finite(total, element), site, e.const("i64", site))
