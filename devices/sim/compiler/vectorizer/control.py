"""Vectorizes a region's control flow: blocks run in turn, each for the lanes that reach it."""

import functools
import operator
from collections import defaultdict
from typing import NamedTuple

from lanewise.devices.sim.compiler.lowering.flow import postorder
from lanewise.devices.sim.compiler.vectorizer import arithmetic, memory, reasons
from lanewise.devices.sim.compiler.vectorizer.instructions import InstructionWriter
from lanewise.devices.sim.compiler.vectorizer.lanes import (
    GroupBuilder,
    Lanes,
    any_lane,
    masked,
    varying,
)
from lanewise.devices.sim.compiler.vectorizer.order import Checks, Products, SharedLoads, in_order
from lanewise.devices.sim.compiler.vectorizer.patterns import Patterns
from lanewise.devices.sim.compiler.vectorizer.reasons import NotVectorizableError
from lanewise.devices.sim.compiler.vectorizer.sums import Sums, operands_used
from lanewise.kernels.compile.llvm.bitcode import Instruction, Number, Operand
from lanewise.kernels.compile.llvm.ir import Phi, Value

# A block is skipped together with those that it dominates, if at most this many edges leave them.
# Each such edge needs phis, at every level of nesting.
_MOST_EXITS = 4


class Reach(NamedTuple):
    """The lanes that take an edge or run a block: those of `mask` if `flag` holds, else none."""

    flag: Value
    mask: Value

    def exact_mask(self) -> Value:
        return self.flag.select(self.mask, 0)

    def union(self, other: "Reach") -> "Reach":
        same = self.mask is other.mask
        mask = self.mask if same else self.exact_mask() | other.exact_mask()
        return Reach(self.flag | other.flag, mask)


class BlockWriter:
    """Writes a function for the lanes of the writer's mask. Its result is stored at `states`.

    Blocks are known by their index in `blocks`. An instruction whose value the writer has already
    is left out.
    """

    def __init__(
        self,
        w: GroupBuilder,
        blocks: list[list[Instruction]],
        writer: InstructionWriter,
        states: Lanes,
        sums: Sums,
        patterns: Patterns,
    ) -> None:
        self._sums = sums
        self._patterns = patterns
        self._w = w
        self._blocks = blocks
        self._writer = writer
        self._states = states
        self._successors = [block[-1].targets for block in blocks]
        self._order = postorder(0, self._successors.__getitem__)[::-1]
        # For each block, the lanes that come from each of its predecessors.
        self._edges: dict[int, dict[int, Reach]] = defaultdict(dict)
        self._users: dict[Operand, set[int]] = defaultdict(set)
        for number, block in enumerate(blocks):
            for operand in (item for made in block for item in operands_used(made)):
                self._users[operand].add(number)
        self._always = w.const("i1", 1)
        self._reaches = {0: Reach(self._always, writer.mask)}
        self._dominators = self._find_dominators()
        self._equivalents = self._control_equivalents()

    def write(self) -> None:
        rank = {block: index for index, block in enumerate(self._order)}
        # In this order, each block comes after its predecessors and right before all it dominates.
        paths = {x: sorted(map(rank.__getitem__, self._dominators[x] | {x})) for x in self._order}
        self._write_blocks(sorted(self._order, key=paths.__getitem__))

    def _write_blocks(self, blocks: list[int]) -> None:
        index = 0
        while index < len(blocks):
            block, reaches = blocks[index], self._reaches
            if block in self._equivalents:
                reaches[block] = reaches[self._equivalents[block]]
            elif block:
                reaches[block] = functools.reduce(Reach.union, self._edges[block].values())
            flag, self._writer.mask = reaches[block]
            if flag is self._always:
                self._write_block(block)
                index += 1
                continue
            group = [block, *(x for x in blocks[index:] if block in self._dominators[x])]
            if len(self._exits(group)) > _MOST_EXITS:
                group = [block]
            else:
                reaches[block] = reaches[block]._replace(flag=self._always)
            self._write_skippable(group, flag)
            index += len(group)

    def _exits(self, group: list[int]) -> list[tuple[int, int]]:
        inside = set(group)
        edges = ((block, after) for block in group for after in self._successors[block])
        return [edge for edge in dict.fromkeys(edges) if edge[1] not in inside]

    def _find_dominators(self) -> dict[int, set[int]]:
        rank = {block: index for index, block in enumerate(self._order)}
        dominators: dict[int, set[int]] = {0: set()}
        for block in self._order:
            passed = dominators[block] | {block}
            for following in self._successors[block]:
                if rank[following] <= rank[block]:
                    raise NotVectorizableError(reasons.LOOP, self._blocks[block][-1].line)
                dominators[following] = dominators.get(following, passed) & passed
        return dominators

    def _control_equivalents(self) -> dict[int, int]:
        """Map a block to the latest earlier one that exactly the same threads run, if any."""
        dominators = self._dominators
        postdominators: dict[int, set[int]] = {}
        for block in reversed(self._order):
            paths = [postdominators[item] | {item} for item in self._successors[block]]
            postdominators[block] = set.intersection(*paths) if paths else set()
        return {
            block: max(earlier, key=lambda item: len(dominators[item]))
            for block in self._order
            if (earlier := [item for item in dominators[block] if block in postdominators[item]])
        }

    def _write_skippable(self, group: list[int], flag: Value) -> None:
        """Write blocks that are skipped if no lane reaches the first, and phis for their values."""
        w, values = self._w, self._writer.values
        inside, after, skipped_from = w.fresh("some"), w.fresh("joined"), w.current_label
        w.branch(flag, inside, after)
        w.label(inside)
        start = len(w.defined)
        with w.scope():
            self._write_block(group[0])
            self._write_blocks(group[1:])
        defined, last = set(w.defined[start:]), w.current_label
        w.jump(after)
        w.label(after)

        @functools.cache
        def carried(value: Value, if_skipped: Value | None = None) -> Value:
            if value.text not in defined and if_skipped is None:
                return value
            return Phi(w, value, last).add(if_skipped or w.poison(value.type), skipped_from)

        members = set(group)
        instructions = (made for block in group for made in self._blocks[block])
        for made in (made for made in instructions if not self._users[made] <= members):
            values[made] = [
                item._replace(base=carried(item.base), vector=item.vector and carried(item.vector))
                for item in values[made]
            ]
        for block, following in self._exits(group):
            taken, mask = self._edges[following][block]
            self._edges[following][block] = Reach(carried(taken, taken.like(0)), carried(mask))

    def _write_block(self, block: int) -> None:
        writer = self._writer
        left = [made for made in self._blocks[block] if made not in writer.values]
        for step in in_order(left, self._sums, lambda made: not self._users[made] <= {block}):
            try:
                if isinstance(step, Checks):
                    made = step.members[0].model
                    writer.write_checks(step)
                elif isinstance(step, SharedLoads):
                    made = step.members[0][0]
                    writer.write_loads(step)
                elif isinstance(step, Products):
                    made = step.members[0]
                    writer.write_products(step)
                else:
                    self._write_instruction(block, made := step)
            except NotVectorizableError as error:
                error.line = made.line
                raise

    def _write_instruction(self, block: int, made: Instruction) -> None:
        writer = self._writer
        if made.opcode == "phi":
            writer.values[made] = [self._phi(made, self._edges[block])]
        elif made.opcode == "ret":
            memory.store(self._w, self._states, [writer.operand(made.operands[0])], writer.mask)
        elif made.targets:
            self._branch(block, made)
        elif made.opcode != "unreachable":
            writer.values[made] = writer.write(made)
        if made.opcode == "store":
            pointer, value = made.operands
            self._patterns.stored(self._sums.place_in_block(pointer), writer.operand(value))

    def _phi(self, phi: Instruction, edges: dict[int, Reach]) -> Lanes:
        together = len({edge.mask for edge in edges.values()}) == 1
        incoming = [
            (self._writer.operand(operand), edges[source])
            for source, operand in dict(zip(phi.targets, phi.operands, strict=True)).items()
            if source in edges and not (isinstance(operand, Number) and operand.value is None)
        ]
        zeros = [value for value, _ in incoming if value.constant == 0 and value.type != "i1"]
        if zeros and len(zeros) < len(incoming) and not together:
            return self._zero_unless(zeros[0], [x for x in incoming if x[0].constant != 0])
        result = None
        for value, edge in incoming:
            came = Lanes(edge.flag) if together else varying(edge.exact_mask())
            result = arithmetic.select(self._w, came, value, result or value)
        return result or self._writer.operand(phi.operands[0])

    def _zero_unless(self, zero: Lanes, others: list[tuple[Lanes, Reach]]) -> Lanes:
        """Blend only if some lane takes another edge. For the checks' marks, next to none does."""
        w = self._w

        def blend() -> Value:
            result = w.vector(zero)
            for value, edge in others:
                result = edge.exact_mask().select(w.vector(value), result)
            return result

        is_taken = functools.reduce(operator.or_, (edge.flag for _, edge in others))
        return varying(w.either(is_taken, blend, lambda: w.vector(zero)))

    def _branch(self, source: int, branch: Instruction) -> None:
        w, mask, true = self._w, self._writer.mask, self._w.integer("i1", 1)
        cases, targets = [*map(self._writer.operand, branch.operands)], branch.targets
        if branch.opcode == "switch":
            cases = [arithmetic.compare(w, "eq", cases[0], item) for item in cases[1:]]
            targets = [*targets[1:], targets[0]]
        otherwise = true
        for case in cases:
            missed = arithmetic.binary(w, "xor", case, true)
            otherwise = (
                missed if otherwise is true else arithmetic.binary(w, "and", otherwise, missed)
            )
        for target, condition in zip(targets, [*cases, otherwise], strict=True):
            if condition.is_uniform:
                edge = Reach(condition.base, mask)
            else:
                taken = masked(mask, w.vector(condition))
                edge = Reach(any_lane(taken), taken)
            edges = self._edges[target]
            edges[source] = edges[source].union(edge) if source in edges else edge
