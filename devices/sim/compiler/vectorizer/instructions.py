"""Vectorizes single instructions, other than those that pass control between blocks."""

from typing import NamedTuple

from lanewise.devices.sim.compiler.lowering import markers
from lanewise.devices.sim.compiler.vectorizer import (
    arithmetic,
    bounds,
    memory,
    products,
    reasons,
    shared,
    sums,
)
from lanewise.devices.sim.compiler.vectorizer.lanes import (
    GroupBuilder,
    Lanes,
    any_lane,
    each_lane,
    mask_bits,
    masked,
    varying,
)
from lanewise.devices.sim.compiler.vectorizer.order import Checks, Products, SharedLoads
from lanewise.devices.sim.compiler.vectorizer.reasons import NotVectorizableError, no_vector_form
from lanewise.kernels.compile.llvm.bitcode import Array, Global, Instruction, Number, Operand, Type
from lanewise.kernels.compile.llvm.ir import Function, Value, bit_width, vector_type

_NUMBERS = ("i8", "i16", "i32", "i64", "half", "float", "double")


class Fault(NamedTuple):
    """The lanes of `mask` failed a check, and jump from the block `label` to the one "fault"."""

    label: str
    mask: Value
    state: Value
    details: Value


def scalar_type(type_: Type) -> str:
    """Return the type in which a lane holds a value."""
    if type_.members or type_.name == "other":
        raise NotVectorizableError(no_vector_form(f"a value of LLVM's {type_.name} type"))
    return "i64" if type_.name == "ptr" else type_.name


def _size(type_: Type) -> int:
    if type_.name == "array":
        return type_.length * _size(type_.members[0])
    return bit_width(scalar_type(type_)) // 8


class InstructionWriter:
    """Writes instructions for the lanes of `mask`, which is never empty.

    `values` has the lanes of each result so far: one item, or one for each member of a struct.
    """

    def __init__(self, w: GroupBuilder, values: dict[Operand, list[Lanes]], mask: Value) -> None:
        self._w = w
        self.values = values
        self.mask = mask
        self.faults: list[Fault] = []

    def operand(self, operand: Operand) -> Lanes:
        w, type_ = self._w, scalar_type(operand.type)
        if operand in self.values:
            return self.values[operand][0]
        if isinstance(operand, Number) and type_.startswith("i"):
            return w.integer(type_, operand.value or 0)
        if isinstance(operand, Number):
            return Lanes(w.from_bits(type_, operand.value or 0))
        if isinstance(operand, Global) and operand.name in w.definitions:
            return Lanes(w.address_of_global(operand.name).cast("ptrtoint", "i64"))
        # LLVM makes tables out of some switches.
        table = operand.initial if isinstance(operand, Global) else None
        if isinstance(table, Array) and all(isinstance(item, Number) for item in table.items):
            assert isinstance(operand, Global)
            items = [self.operand(item).base for item in table.items]
            return Lanes(w.table(operand.name, items[0].type, items).cast("ptrtoint", "i64"))
        raise NotVectorizableError(no_vector_form("a constant that is made from an address"))

    def write(self, instruction: Instruction) -> list[Lanes]:
        """Return the lanes of the instruction's result, if it has one."""
        w, operation, flag = self._w, instruction.operation, instruction.flag
        if flag == "volatile":
            raise NotVectorizableError(reasons.ONE_AT_A_TIME)
        if instruction.opcode == "call":
            return self._call(instruction)
        if instruction.opcode == "extractvalue" and instruction.operands[0] in self.values:
            return [self.values[instruction.operands[0]][instruction.member]]
        type_, operands = scalar_type(instruction.type), [*map(self.operand, instruction.operands)]
        match instruction.opcode:
            case "binary":
                operation = "add" if flag == "disjoint" else operation
                return [arithmetic.binary(w, operation, operands[0], operands[1], self.mask)]
            case "cast":
                return [arithmetic.cast(w, operation, operands[0], type_, flag == "nneg")]
            case "compare":
                return [arithmetic.compare(w, operation, *operands)]
            case "select":
                return [arithmetic.select(w, *operands)]
            case "fneg" | "freeze":
                return [arithmetic.unary(w, instruction.opcode, operands[0])]
            case "getelementptr":
                return [self._element_pointer(instruction, operands)]
            case "load" if flag == "invariant" and operands[0].is_uniform:
                return [Lanes(memory.pointer(operands[0].base).load_invariant(type_))]
            case "load":
                return memory.load(w, operands[0], type_, 1, self.mask)
            case "store":
                memory.store(w, operands[0], operands[1:], self.mask)
            case "fence":
                w.fence(operation)
            case _:
                raise AssertionError(f"the vectorizer has no rule for {instruction.opcode}")
        return []

    def write_checks(self, checks: Checks) -> None:
        def fault_unless(condition: Value, state: Value, addresses: Value) -> None:
            self._require(varying(condition), Lanes(state), varying(addresses))

        bounds.write_checks(self._w, checks.members, self.mask, self.operand, fault_unless)

    def write_loads(self, loads: SharedLoads) -> None:
        w, (first, _) = self._w, loads.members[0]
        address, row = self.operand(first.operands[-1]), first.type.members or (first.type,)
        type_, count = scalar_type(row[0]), len(row)
        distances = [at + i * _size(row[0]) for _, at in loads.members for i in range(count)]
        found = shared.load(w, address, type_, distances)
        for index, (made, distance) in enumerate(loads.members):
            if found is None:
                moved = arithmetic.binary(w, "add", address, w.integer("i64", distance))
                self.values[made] = memory.load(w, moved, type_, count, self.mask)
            else:
                self.values[made] = found[index * count : (index + 1) * count]

    def write_products(self, chain: Products) -> None:
        start = self.operand(chain.members[0].operands[3])
        lefts, rights = ([self.operand(x.operands[i]) for x in chain.members] for i in (1, 2))
        total = products.sum_of_products(self._w, start, lefts, rights, self.mask)
        self.values[chain.members[-1]] = [total]

    def _element_pointer(self, made: Instruction, operands: list[Lanes]) -> Lanes:
        inner = made.operands[0]
        if (
            not isinstance(inner, Instruction)
            or inner.opcode != "getelementptr"
            or any(isinstance(item, Instruction) for item in inner.operands)
        ):
            return self._element_address(made.pointee, *operands)
        # With the constant added last, all slots of a thread are reached from one register.
        start, *constants = map(self.operand, inner.operands)
        moved = self._element_address(made.pointee, start, *operands[1:])
        return self._element_address(inner.pointee, moved, *constants)

    def _element_address(self, pointee: Type, address: Lanes, *indices: Lanes) -> Lanes:
        w = self._w
        for index in indices:
            distance = arithmetic.cast(w, "sext", index, "i64")
            if (stride := _size(pointee)) != 1:
                distance = arithmetic.binary(w, "mul", distance, w.integer("i64", stride))
            address = arithmetic.binary(w, "add", address, distance)
            pointee = pointee.members[0] if pointee.members else pointee
        return address

    def _call(self, call: Instruction) -> list[Lanes]:
        w, (callee, *operands) = self._w, call.operands
        if not isinstance(callee, Global):
            raise NotVectorizableError(no_vector_form("a call through a pointer"))
        name, arguments = callee.name, [*map(self.operand, operands)]
        if name == markers.WIDENED:
            # Accesses at several distances from one register then share its vector.
            rest, constant = sums.without_constant(operands[0])
            wide = arithmetic.widened(w, self.operand(rest), sums.NEAR)
            return [arithmetic.binary(w, "add", wide, w.integer("i64", constant))]
        types = [
            *map(scalar_type, call.type.members if call.type.name == "struct" else [call.type])
        ]
        if name == markers.REQUIRE:
            self._require(*arguments)
        elif name == markers.REQUIRE_WITHIN:
            self._require_within(*arguments)
        elif name.startswith(markers.STORE_ROW):
            memory.store(w, arguments[0], arguments[1:], self.mask)
        elif name.startswith(markers.LOAD_ROW):
            return memory.load(w, arguments[0], types[0], len(types), self.mask)
        elif name == markers.FLUSHING_FMA:
            return [products.multiply_add(w, arguments[:3], arguments[3].constant or 0)]
        elif name == markers.PREFETCH:
            memory.prefetch(w, arguments[0], arguments[1].constant or 0)
        elif name == markers.CLAIM:
            return [memory.claim(w, arguments[0], arguments[1], self.mask)]
        elif name == markers.LANE_WORD:
            # A group lies within one warp, so all of its lanes have the same pointer.
            words = memory.first_active(w, arguments[0], self.mask)
            return [memory.lane_word(w, words, arguments[1])]
        elif name.startswith(markers.READS) and all(item.is_uniform for item in arguments):
            return [Lanes(self._call_once(name, call, [item.base for item in arguments]))]
        elif not name.startswith("llvm."):
            return [self._call_for_each_lane(name, call, arguments)]
        elif name != "llvm.assume":
            return arithmetic.intrinsic(w, name, types, arguments)
        return []

    def _require(self, condition: Lanes, state: Lanes, detail: Lanes) -> None:
        w = self._w
        if condition.constant == -1:
            return
        if condition.is_uniform:
            failed, passed = self.mask, condition.base
        else:
            failed = masked(self.mask, ~w.vector(condition))
            passed = ~any_lane(failed)
        bad, good = w.fresh("bad"), w.fresh("good")
        w.branch(passed, good, bad, likely=True)
        w.label(bad)
        with w.scope():
            first_state = memory.first_active(w, state, failed)
            self.faults.append(Fault(bad, failed, first_state, w.vector(detail)))
        w.jump("fault")
        w.label(good)

    def _require_within(
        self, offset: Lanes, limit: Lanes, alignment: Lanes, state: Lanes, address: Lanes
    ) -> None:
        w, align = self._w, alignment.constant
        assert align is not None
        surely = memory.surely_within(w, offset, limit, align, self.mask)
        with w.unless(surely, likely=True) if surely else w.scope():
            below = arithmetic.compare(w, "ult", offset, limit)
            excess = arithmetic.binary(w, "and", offset, w.integer("i64", align - 1))
            aligned = arithmetic.compare(w, "eq", excess, w.integer("i64", 0))
            self._require(arithmetic.binary(w, "and", below, aligned), state, address)

    def _call_once(self, name: str, call: Instruction, arguments: list[Value]) -> Value:
        types = [operand.type.name for operand in call.operands[1:]]
        # The call goes to the function as we wrote it, but LLVM may have dropped parameters.
        callee = self._w.definitions.get(name)
        if isinstance(callee, Function) and callee.parameters != types:
            raise NotVectorizableError(no_vector_form(f"a specialized copy of {name}"))
        passed = [
            value.cast("inttoptr", type_) for value, type_ in zip(arguments, types, strict=True)
        ]
        return self._w.call(name, call.type.name, *passed)

    def _call_for_each_lane(self, name: str, call: Instruction, arguments: list[Lanes]) -> Lanes:
        """Call a scalar function in a loop, passing the lanes through buffers on the stack."""
        w, type_ = self._w, call.type.name
        if not all(item in _NUMBERS for item in (type_, *(item.type for item in arguments))):
            raise NotVectorizableError(no_vector_form(f"a call of {name}"))
        results = w.scratch("results", 8 * w.width)
        buffers = [w.scratch(f"argument {i}", 8 * w.width) for i in range(len(arguments))]
        for buffer, argument in zip(buffers, arguments, strict=True):
            if not argument.is_uniform:
                buffer.store(w.vector(argument))
        with each_lane(mask_bits(self.mask)) as lane:
            passed = [
                item.base
                if item.is_uniform
                else buffer.offset(lane, item.bits // 8).load(item.type)
                for buffer, item in zip(buffers, arguments, strict=True)
            ]
            result = self._call_once(name, call, passed)
            results.offset(lane, result.bits // 8).store(result)
        return varying(results.load(vector_type(w.width, type_)))
