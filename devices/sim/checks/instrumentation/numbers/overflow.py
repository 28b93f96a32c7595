"""The `overflow` check: 32-bit arithmetic that wraps on its way into an address.

Compilers reorder sums freely, so a wrap in one step means nothing. Instead, each 32-bit register of
index arithmetic has an estimate of the value that it would hold if nothing wrapped. That is a
float, since it need only be right to within 2**31. Where the register is widened, the two are
compared. The verdict travels with the 64-bit value, and counts if a thread uses that as an address.

Dividing or masking a wrapped value shows that it wrapped on purpose. The estimate then becomes NaN.
This also excuses `h - h / n * n`, which is how compilers write `h % n`.

A parameter or a result takes its estimate or its verdict along, in the spare half of its slot.
"""

import functools
import math
from collections.abc import Sequence

from lanewise.devices.sim.checks.instrumentation.numbers.index_math import (
    LEAST,
    LIMIT,
    IndexMath,
    Step,
    address_registers,
    immediate,
)
from lanewise.devices.sim.checks.instrumentation.taint import aside, is_clean
from lanewise.devices.sim.checks.instrumentation.usage import MATRIX, inputs, results
from lanewise.devices.sim.compiler.lowering.emitter import Emitter
from lanewise.devices.sim.compiler.lowering.observer import Access, Observer
from lanewise.devices.sim.runtime.addresses import FRAME_ALIGN
from lanewise.kernels.compile.llvm.ir import Value
from lanewise.kernels.compile.ptx.syntax import Instruction, Operand, Register, Variable, leaves
from lanewise.kernels.compile.ptx.types import B32, B64, F32, PRED

# A verdict is 0, or one more than the site of the wrap, or this, which prevails over the others.
_EXCUSED = LIMIT
_SPARE_HALF = FRAME_ALIGN // 2


def _estimate_of(word: Value) -> Value:
    estimate = word.cast("sitofp", "float")
    return word.compare("sge", LEAST).select(estimate, math.nan)


def _worst(first: Value, second: Value) -> Value:
    if is_clean(first) or is_clean(second):
        return second if is_clean(first) else first
    return first.intrinsic("umax", second)


class Overflow(Observer):
    def __init__(self, e: Emitter) -> None:
        self._e = e
        self._math_of = functools.cache(IndexMath)
        self._outcome: Value | None = None
        self._of_copy = e.const("i32", 0)
        self._offered_word = 0

    @property
    def _math(self) -> IndexMath:
        return self._math_of(self._e.piece.function)

    def _hidden(self, register: Register) -> Register:
        return self._e.hidden_register((self, register), F32 if register.type.bits == 32 else B32)

    def _verdict(self, operand: Operand) -> Value:
        is_followed = operand in self._math.followed
        if isinstance(operand, Register) and is_followed and operand.type.bits == 64:
            return self._e.get(self._hidden(operand))
        return self._e.const("i32", 0)

    def _estimate(self, operand: Operand) -> Value:
        e = self._e
        if isinstance(operand, Register) and operand in self._math.followed:
            return e.get(self._hidden(operand))
        word = e.read(operand, B32)
        is_exact = operand in self._math.bounds or immediate(operand) is not None
        return word.cast("sitofp", "float") if is_exact else _estimate_of(word)

    def _of_narrowed(self, source: Operand) -> Value:
        estimate = self._e.read(source, B64).cast("sitofp", "float")
        return self._verdict(source).eq(0).select(estimate, math.nan)

    def entered(self) -> None:
        for register in sorted(self._math.followed, key=lambda item: item.name):
            hidden = self._hidden(register)
            self._e.set(hidden, self._e.const(hidden.type.llvm, 0))
        for result in self._e.piece.function.results:
            if isinstance(result, Register) and result.type.size in (4, 8):
                self._spare_half_of(result).store(self._carried(None, result.type.size))

    def before(self, op: Instruction) -> None:
        e, found = self._e, self._math
        if not found.followed:
            return
        with aside(e, op):
            verdicts = [self._verdict(x) for x in address_registers(op) if x in found.checked]
            self._of_copy = functools.reduce(_worst, verdicts, e.const("i32", 0))
            # A copy that is told to read no bytes may have any address.
            if op.opcode != "cp":
                self._require(self._of_copy)
            if not found.followed.isdisjoint(results(op)) and op.opcode != "shfl":
                self._outcome = self._follow(op)

    def accessed(self, op: Instruction, found: Access) -> None:
        if op.opcode == "cp" and found.space == "global" and self._math.checked:
            self._require(self._of_copy)

    # Shuffles and calls

    def offered(self, op: Instruction, words: Sequence[Value]) -> Sequence[Value]:
        if not self._follows_shuffle(op):
            return words
        self._offered_word = len(words)
        return [*words, self._estimate(op.operands[1])]

    def shuffled(self, op: Instruction, lane: Value) -> None:
        e = self._e
        if self._follows_shuffle(op):
            estimate = e.word_from(lane, self._offered_word).cast("bitcast", "float")
            self._outcome = (e.group() >> (lane & 31)).resize(1).select(estimate, math.nan)

    def _follows_shuffle(self, op: Instruction) -> bool:
        return op.opcode == "shfl" and next(leaves(op.operands[0])) in self._math.followed

    def _spare_half_of(self, formal: Variable | Register) -> Value:
        e = self._e
        return e.stack(e.frame_offset() + (e.layout.frame_places[formal] + _SPARE_HALF))

    def _carried(self, operand: Operand | None, size: int) -> Value:
        """Return what goes with a parameter of some size, or with one that is no whole integer."""
        e = self._e
        if size == 8:
            return e.const("i32", 0) if operand is None else self._verdict(operand)
        return (
            e.const("float", math.nan) if operand is None else self._estimate(operand)
        ).as_bits()

    def storing(self, op: Instruction, found: Access, source: Operand, value: Value) -> None:
        if variable := self._math.parameter_of(op):
            whole = source if self._math.moves_whole_parameter(op) else None
            self._spare_half_of(variable).store(self._carried(whole, variable.size))

    def passed(self, place: Value, item: Operand, size: int) -> None:
        if size in (4, 8) and isinstance(item, Variable):
            place.offset(_SPARE_HALF).store(self._spare_half_of(item).load("i32"))
        elif size in (4, 8):
            place.offset(_SPARE_HALF).store(self._carried(item, size))

    def received(self, item: Operand, place: Value, size: int) -> None:
        if size in (4, 8) and isinstance(item, Variable):
            self._spare_half_of(item).store(place.offset(_SPARE_HALF).load("i32"))

    # Arithmetic

    def _require(self, verdict: Value) -> None:
        if not is_clean(verdict):
            site = self._e.site("overflow", "uses it in an address")
            self._e.require(verdict.compare("sle", 0), site, verdict - 1)

    def after(self, op: Instruction) -> None:
        e, outcome, self._outcome = self._e, self._outcome, None
        for register in results(op):
            if register not in self._math.followed:
                continue
            with aside(e, op):
                is_wide = register.type.bits == 64
                if outcome is not None and outcome.type != "i1":
                    hidden = outcome
                else:
                    hidden = e.const("i32", 0) if is_wide else _estimate_of(e.read(register, B32))
                    if outcome is not None:
                        hidden = outcome.select(hidden, _EXCUSED if is_wide else math.nan)
                e.set(self._hidden(register), hidden)

    def _follow(self, op: Instruction) -> Value | None:
        """Return the result's estimate or verdict, or else whether its value can be trusted."""
        step, found = self._math.steps[op], self._math
        if (variable := found.parameter_of(op)) and found.moves_whole_parameter(op):
            return self._spare_half_of(variable).load("float" if variable.size == 4 else "i32")
        if step is Step.SOURCE and op.opcode not in MATRIX:
            return None
        # The results of a warp's step are not there yet.
        if op.opcode in MATRIX or found.has_disguised_constant(op):
            return self._e.const("i1", 0)
        if step is Step.WIDENING:
            return self._widened(op)
        if found.narrows_product(op) and results(op)[0].type.bits == 32:
            return self._of_narrowed(op.operands[1])
        if step is Step.REDUCING:
            return self._are_small(op)
        if op.opcode in ("selp", "min", "max"):
            either = self._verdict if op.type.bits == 64 else self._estimate
            return self._picks_first(op).select(*map(either, op.operands[1:3]))
        if op.type.bits == 64:
            return functools.reduce(_worst, map(self._verdict, op.operands[1:]))
        return self._computed(op)

    def _picks_first(self, op: Instruction) -> Value:
        if op.opcode == "selp":
            return self._e.read(op.operands[3], PRED)
        a, b = self._e.sources(op)
        return a.compare("us"[op.type.signed] + ("lt" if op.opcode == "min" else "gt"), b)

    def _scaled_down(self, op: Instruction, estimate: Value) -> Value:
        """A wrap's error is kept at its full size, or it would no longer show."""
        (word, amount), is_signed = self._e.sources(op), op.type.signed
        conversion = "sitofp" if is_signed else "uitofp"
        result = word.binary("ashr" if is_signed else "lshr", amount).cast(conversion, "float")
        error = estimate - word.cast(conversion, "float")
        return estimate.compare("ord" if is_signed else "oge", 0).select(result + error, math.nan)

    def _are_small(self, op: Instruction) -> Value:
        """Say whether all sources lie from 0 to 2**31, and have not wrapped."""
        e = self._e
        small = e.const("i1", 1)
        for register in inputs(op):
            if register.type.bits == 64:
                small &= self._verdict(register).eq(0) & e.read(register, B64).compare("ult", LIMIT)
            elif register.type.bits == 32 and register not in self._math.bounds:
                estimate = self._estimate(register)
                small &= estimate.compare("oge", 0) & estimate.compare("olt", LIMIT)
        return small

    def _computed(self, op: Instruction) -> Value:
        e = self._e
        a, *others = map(self._estimate, op.operands[1:])
        match op.opcode, others:
            case "add", [b]:
                return a + b
            case "sub", [b]:
                return a - b
            case "mul", [b]:
                return a * b
            case "mad", [b, addend]:
                return a * b + addend
            case "shl", _:
                amount = e.read(op.operands[2], B32)
                factor = (amount.like(1) << (amount & 31)).cast("uitofp", "float")
                return amount.compare("ult", 32).select(a * factor, math.nan)
            case "shr", _:
                return self._scaled_down(op, a)
            case "or", [b]:
                common = e.read(op.operands[1], B32) & e.read(op.operands[2], B32)
                return common.eq(0).select(a + b, math.nan)
            case "neg" | "not", _:
                return -a - float(op.opcode == "not")
        return a

    def _widened(self, op: Instruction) -> Value:
        e, is_signed = self._e, op.types[-1].signed
        with aside(e, self._math.culprit(op)):
            wrapped = e.const("i32", e.site("overflow", "") + 1)
        verdict = self._verdict(op.operands[3]) if op.opcode == "mad" else wrapped.like(0)
        for source in op.operands[1:3]:
            if not isinstance(source, Register) or source in self._math.bounds:
                continue
            if source.type.bits == 32:
                estimate = self._estimate(source)
            elif self._math.narrows_product(op):
                estimate = self._of_narrowed(source)
            else:
                verdict = _worst(verdict, self._are_small(op).select(wrapped.like(0), _EXCUSED))
                continue
            actual = e.read(source, B32).cast("sitofp" if is_signed else "uitofp", "float")
            error = (estimate - actual).intrinsic("fabs")
            # An unsigned word from memory or from a parameter may have been taken for negative.
            is_known = estimate.compare("ord" if is_signed else "oge", 0)
            own = error.compare("ogt", LIMIT).select(wrapped, 0)
            verdict = _worst(verdict, is_known.select(own, _EXCUSED))
        return verdict
