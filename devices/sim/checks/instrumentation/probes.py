"""The code that checks one access to shared or global memory against its shadows.

The usual cases are handled inline, in code that runs for one thread or for a vector of them. The
rest go to the native library in `checks.shadow`, which vector code calls lane by lane.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from lanewise.devices.sim.checks.instrumentation.granularity import CellSizes
from lanewise.devices.sim.checks.instrumentation.replicas import stores_replicas
from lanewise.devices.sim.checks.instrumentation.synchronization import (
    Meaning,
    Synchronization,
    ordering_of,
)
from lanewise.devices.sim.checks.instrumentation.volatile_flags import is_fence
from lanewise.devices.sim.checks.shadow import (
    deferred_reads,
    lookup,
    proxies,
    races,
    stream_conflicts,
)
from lanewise.devices.sim.checks.shadow import state as c
from lanewise.devices.sim.checks.shadow.order import (
    cluster_order,
    flags,
    mbarriers,
    pending_copies,
)
from lanewise.devices.sim.checks.shadow.order.happens_before import BULK_READS, BULK_WRITES, COPIES
from lanewise.devices.sim.checks.shadow.state import Checker, Clocks, ShadowRow
from lanewise.devices.sim.compiler.lowering import markers
from lanewise.devices.sim.compiler.lowering.access import (
    allocation_number,
    owner_distance,
)
from lanewise.devices.sim.compiler.lowering.emitter import Emitter
from lanewise.devices.sim.compiler.lowering.observer import Access
from lanewise.devices.sim.native import translate
from lanewise.devices.sim.native.structs import fields, size_of
from lanewise.devices.sim.runtime import addresses
from lanewise.kernels.compile.llvm.ir import Value
from lanewise.kernels.compile.ptx.syntax import Instruction
from lanewise.kernels.compile.ptx.types import U32

_STREAM_CELL_SIZE = 4
# In a small launch of a kernel with more loads and stores, the usual cases cost more to compile
# than they save.
_MOST_ACCESSES = 40


def _field(pointer: Value, struct: type, name: str, type_: str = "i64") -> Value:
    return pointer.offset(fields(struct)[name].offset).load(type_)


class _Cell(NamedTuple):
    """Pointers to a cell's fields, and the record of the access.

    Records below `floor` count for nothing, and those from there to `foreign` are of other
    blocks of the grid. Those from `turn` on are the block's own.
    """

    write: Value
    read: Value
    far: Value
    record: Value
    floor: Value
    foreign: Value
    turn: Value

    def is_foreign(self, record: Value) -> Value:
        return record.compare("sge", self.floor) & record.compare("slt", self.foreign)

    def is_own(self, record: Value) -> Value:
        alike = (record ^ self.record) & (c.THREAD_BITS | c.FLAVOR_BITS)
        return alike.eq(0) & record.compare("sge", self.turn)

    def is_present(self, record: Value) -> Value:
        """Say whether a record is the thread's own, and nothing has synchronized since."""
        return ((record ^ self.record) & -2 * c.WRITES).eq(0)

    def is_usual(self, record: Value) -> Value:
        """Say whether a record counts for nothing, or is a plain read by a block that is known."""
        is_known = record.compare("slt", self.foreign) | record.compare("sge", self.turn)
        return record.compare("slt", self.floor) | (record & c.KIND_BITS).eq(0) & is_known


class Probes:
    def __init__(self, e: Emitter) -> None:
        self._e = e
        self.cell_sizes = CellSizes(e.layout)
        self.synchronization = Synchronization(e.layout)
        code = (op for function in e.layout.callees for op in function.instructions())
        accesses = sum(op.opcode in ("ld", "st") and not op.has("param") for op in code)
        self._settles_usual_cases = bool(e.mode.lanes) or accesses <= _MOST_ACCESSES

    def call(self, function: Callable[..., Any], *arguments: Value | int) -> Value:
        """Call one of the library's functions, with the block's `Clocks` first."""
        self._e.impure()
        return translate.call(self._e, function, self._e.block_field("observed"), *arguments)

    # Finding shadows

    def _clocks(self, name: str, type_: str = "i64") -> Value:
        """Return a field that only the scheduler changes."""
        e = self._e
        return e.uniform(
            (Clocks, name), lambda: _field(e.block_field("observed", "ptr"), Clocks, name, type_)
        )

    def _checker(self, name: str, type_: str = "i64") -> Value:
        e = self._e
        return e.uniform(
            (Checker, name), lambda: _field(e.launch_field("checker", "ptr"), Checker, name, type_)
        )

    def _offset(self, found: Access) -> Value:
        """Return how far an access lies into its allocation, or into a block's shared memory."""
        if found.space == "shared":
            start = self._e.block_field("shared") + owner_distance(self._e, found)
            return found.pointer.cast("ptrtoint", "i64") - start
        number = allocation_number(self._e, found.address, found.root)
        return found.address - (number << addresses.OFFSET_BITS | addresses.ORIGIN)

    def _words(
        self, found: Access, plane: Value, cell_size: int, start: int = 0
    ) -> tuple[Value, int]:
        """Return an access's first word in a plane that begins at `start`, and how many it has."""
        offset = self._offset(found) - start
        # Without a shift, vector code sees that neighbouring threads' words lie together.
        if found.size >= cell_size and cell_size <= 8:
            return plane.offset(offset, 8 // cell_size), found.size // cell_size
        return plane.offset(offset >> cell_size.bit_length() - 1, 8), max(
            1, found.size // cell_size
        )

    def _shared_words(self, found: Access, name: str) -> tuple[Value, int]:
        """Like `_words`. Each array has the room that the smallest cells would take."""
        cell_size, start = self.cell_sizes.of_shared(found.root)
        plane = self._clocks(name, "ptr").offset(start // self.cell_sizes.table["shared"] * 8)
        return self._words(found, plane.offset(owner_distance(self._e, found)), cell_size, start)

    def attach(self, found: Access) -> None:
        """Make sure that a global access's `ShadowRow` is valid. The launch does so for roots."""
        e = self._e
        if found.space == "global" and found.root is None:
            number = allocation_number(e, found.address, None)
            serial = e.launch_field("attached", "ptr").offset(number, 8).load("i64")
            with e.when(serial.ne(self._checker("serial")).intrinsic("expect", 0)):
                translate.call(e, lookup.attach, e.block_field("launch"), number)

    def _row(self, found: Access) -> Value:
        number = allocation_number(self._e, found.address, found.root)
        return self._checker("shadows", "ptr").offset(number, size_of(ShadowRow))

    def _global_field(self, found: Access, name: str) -> Value:
        """Return a field of the allocation's `ShadowRow`."""

        def look_up() -> Value:
            return _field(self._row(found), ShadowRow, name)

        key = found.root, ShadowRow, name
        return look_up() if found.root is None else self._e.uniform(key, look_up)

    @contextmanager
    def _global_shadow(self, found: Access, name: str) -> Iterator[Value]:
        """Give such a field as a pointer, if it is not null."""
        shadow = self._global_field(found, name)
        with self._e.when(shadow.ne(0)):
            yield shadow.cast("inttoptr", "ptr")

    # race

    def _race_fields(self, found: Access) -> list[Value]:
        """Return the first three fields of the `ShadowRow`, in one gather if lanes may differ."""
        if found.root is None and self._e.mode.lanes:
            return markers.load_row(self._row(found), "i64", 4)[:3]
        return [self._global_field(found, name) for name in list(fields(ShadowRow))[:3]]

    def check_race(
        self,
        found: Access,
        meaning: Meaning,
        stored: Value | None = None,
        deferred: Value | None = None,
    ) -> None:
        """Given the variable `deferred`, defer a plain read and store its number there."""
        e, (flavor, role) = self._e, meaning
        if stored is not None and found.space == "shared" and stores_replicas(e.layout):
            role |= c.STORES_REPLICAS
        what = flavor | found.site % c.SITES | (0 if found.action == "read" else c.WRITES)
        who = e.thread << c.THREAD_SHIFT | what
        defers = deferred is not None and flavor == c.PLAIN
        may_settle = flavor == c.PLAIN and not defers and self._settles_usual_cases

        def ask_library(place: Value, count: Value | int) -> None:
            common = place, who, found.address, count
            if deferred is not None and defers:
                deferred.store(self.call(deferred_reads.defer_read, *common))
            elif found.action == "read" and role & (c.LEARNS | c.ON_MBARRIER):
                self.call(races.read_flag, *common, role)
            elif found.action == "read" and flavor in (c.BULK, c.BULK_IN_GROUP, c.PRODUCT):
                self.call(races.read_by_proxy, *common)
            elif found.action == "read":
                self.call(races.read_cells, *common)
            elif stored is not None and stored.bits <= 64:
                self.call(races.store_cells, *common, role, found.pointer, found.size, stored)
            elif role & (c.UPDATES | c.LEARNS) == c.UPDATES and not self.synchronization.releases:
                self.call(races.update_cells, *common, role)
            else:
                self.call(races.write_cells, *common, role)

        if found.space == "shared":
            if found.may_be_remote:
                with e.when(owner_distance(e, found).ne(0)):
                    self.call(cluster_order.visit, who, found.address)
            place, count = self._shared_words(found, "shared_cells")
            apart, unsettled = self._checker("shared_plane_bytes"), e.const("i1", 1)
            if may_settle and count == 1:
                unsettled = self._settle(found, place, apart, who, stored, e.const("i1", 1))
            with e.when(unsettled):
                ask_library(place, count)
            return
        first_plane, apart, shift = self._race_fields(found)
        with e.when(first_plane.ne(0)):
            plane, unsettled = first_plane.cast("inttoptr", "ptr"), e.const("i1", 1)

            def find() -> tuple[Value, Value]:
                count = (e.const("i64", found.size) >> shift).intrinsic("umax", 1)
                return plane.offset(self._offset(found) >> shift, 8), count

            cell_size = self.cell_sizes.coarsest(found.root)
            if may_settle and found.root is None:
                place, cells = find()
                unsettled = self._settle(found, place, apart, who, stored, cells.eq(1))
            elif may_settle and cell_size >= found.size:
                place = self._words(found, plane, cell_size)[0]
                is_right = shift.eq(cell_size.bit_length() - 1)
                unsettled = self._settle(found, place, apart, who, stored, is_right)
            with e.when(unsettled):
                ask_library(*find())

    def follow_order(self, op: Instruction) -> None:
        """Tell the clocks of what orders accesses without being one."""
        e = self._e
        if is_fence(op):
            self.call(flags.fence, e.thread, ordering_of(op))
        elif op.opcode in ("fence", "membar") and op.choice("async async::generic"):
            self.call(proxies.fence_proxy, e.thread)
        elif op.opcode == "barrier" and op.has("cluster") and op.has("arrive"):
            self.call(cluster_order.arrive_at_cluster, e.thread, not op.has("relaxed"))
        if op.opcode == "cp" and op.choice("commit_group wait_all"):
            self.call(pending_copies.commit_copies, e.thread, op.has("bulk"))
        if op.opcode == "cp" and op.choice("wait_group wait_all"):
            bulk = BULK_READS if op.has("read") else BULK_WRITES
            left = e.read(op.operands[0], U32) if op.operands else 0
            self.call(
                pending_copies.await_copies, e.thread, bulk if op.has("bulk") else COPIES, left
            )

    def follow_order_after(self, op: Instruction) -> None:
        """Do the same for what takes effect only when the instruction's threads have met."""
        e = self._e
        if op.has("cp_fenceproxy"):
            self.call(flags.fence, e.thread, ordering_of(op))
        elif op.opcode == "wgmma" and op.has("commit_group"):
            self.call(pending_copies.commit_products, e.thread)
        elif op.opcode == "wgmma" and op.has("wait_group"):
            self.call(pending_copies.await_products, e.thread, e.read(op.operands[0], U32))

    def end_phase(self, mbarrier: Access) -> None:
        if mbarrier.space == "shared":
            self.call(mbarriers.end_phase, *self._shared_words(mbarrier, "shared_cells"))

    def _settle(
        self,
        found: Access,
        place: Value,
        apart: Value,
        who: Value,
        stored: Value | None,
        applies: Value,
    ) -> Value:
        """Record a plain access that follows no other thread's write, without a call.

        Return whether the library must still be asked. That is always so unless `applies` holds,
        which means that `place` is the access's only cell. Its planes lie `apart` bytes apart.
        """
        e, is_shared = self._e, found.space == "shared"
        stamp = _field(e.block_field("observed", "ptr"), Clocks, "stamp")
        if is_shared and not e.layout.uses_clusters:
            floors = [self._clocks("barrier_floor")] * 3
        else:
            names = "start_floor" if is_shared else "launch_floor", "foreign_floor", "turn_floor"
            floors = [self._clocks(name) for name in names]
        cell = _Cell(place, place.offset(apart), place.offset(apart, 2), stamp | who, *floors)
        if e.mode.lanes and not is_shared:
            markers.prefetch(cell.write, 8)
        unsettled = e.variable(e.const("i1", 1))
        # Below `blank` lie the cells that this core has yet to claim.
        blank = e.const("i64", 0) if is_shared else self._checker("blank")
        age = cell.write.load("i64") - blank
        unwritten = age.compare("ult", applies.select(cell.floor - blank, 0))
        alone, is_covered = e.variable(unwritten), e.variable(e.const("i1", 0))
        with e.when(~unwritten):
            # A marker, or LLVM would do these rarer tests for every access.
            write = markers.load_row(cell.write, "i64", 1)[0]
            # Whatever races with this access races with such a write too.
            is_covered.store(is_present := applies & cell.is_present(write))
            with e.when(~is_present):
                alone.store(applies & cell.is_own(markers.load_row(cell.write, "i64", 1)[0]))
        if found.action == "read":
            unsettled.store(~is_covered.load("i1"))
            with e.when(alone.load("i1")):
                self._remember_read(cell, cell.read.load("i64"), unsettled)
            return unsettled.load("i1").intrinsic("expect", 0)
        free = e.variable(alone.load("i1") | is_covered.load("i1"))
        with self._if_read(found), e.when(alone.load("i1")):
            last = cell.read.load("i64")
            with e.when(last.compare("sge", cell.floor)):
                free.store(cell.is_own(last) & cell.far.load("i64").compare("slt", cell.floor))
        with e.when(free.load("i1")):
            if e.mode.lanes and stored is not None:
                # Lanes that lose the claim compare their values with the winner's.
                markers.store_row(found.pointer, [stored])
            unsettled.store(~self._claim(cell.write, cell.record))
        return unsettled.load("i1").intrinsic("expect", 0)

    def _if_read(self, found: Access) -> AbstractContextManager[object]:
        """Skip the history of an allocation that nothing reads, which halves its cache misses."""
        if found.space == "shared" or found.root is None:
            return nullcontext()
        return self._e.when(self._global_field(found, "is_unread").eq(0))

    def _claim(self, word: Value, record: Value) -> Value:
        """Store a record, and say whether it stayed: another lane may have stored there at once."""
        if self._e.mode.lanes:
            return markers.claim(word, record)
        word.store(record)
        return self._e.const("i1", 1)

    def _remember_read(self, cell: _Cell, last: Value, unsettled: Value) -> None:
        """Do as `histories.remember` does, where two records are sure to be enough."""
        e, barrier = self._e, self._clocks("barrier_floor")
        unread = last.compare("slt", cell.floor)
        if self.synchronization.traits & c.ORDERS_THREADS:
            with e.when(unread | cell.is_own(last)):
                unsettled.store(~self._claim(cell.read, cell.record))
            return
        is_usual = e.variable(unread)
        with e.when(~unread):
            is_usual.store(cell.is_usual(last) & cell.is_usual(cell.far.load("i64")))
        with e.when(is_usual.load("i1")):
            unsettled.store(e.const("i1", 0))
            lost = ~self._claim(cell.read, cell.record)
            with e.when(~unread | lost):

                def differs(record: Value, bits: int) -> Value:
                    return record.compare("sge", barrier) & ((record ^ cell.record) & bits).ne(0)

                far = markers.load_row(cell.far, "i64", 1)[0]
                far_stays = cell.is_foreign(far) | differs(far, c.WARP_BITS)
                with e.when(cell.is_foreign(last) | differs(last, c.THREAD_BITS) & ~far_stays):
                    cell.far.store(last)
                if e.mode.lanes:
                    # A lane that lost the claim is a later reader than any other of its warp.
                    is_distant = far_stays | cell.is_foreign(last) | differs(last, c.WARP_BITS)
                    with e.when(lost & ~is_distant):
                        cell.far.store(cell.record)

    # stream

    def check_stream(self, found: Access, flavor: int) -> None:
        e = self._e
        if found.space != "global" or "stream" not in e.mode.checks:
            return
        what = found.site % c.SITES << c.STREAM_SITE_SHIFT
        what |= c.STREAM_STRONG if flavor in (c.STRONG, c.VOLATILE) else 0
        with self._global_shadow(found, "stream_cells") as cells:
            writes, alone = found.action != "read", e.const("i1", 0)
            if found.size >= _STREAM_CELL_SIZE and self._settles_usual_cases:
                # What is there is ordered before this work, so it can only be overwritten.
                alone = (
                    self._global_field(found, "contended").cast("inttoptr", "ptr").load("i64").eq(0)
                )
                with e.when(alone):
                    plane = cells
                    if not writes:
                        plane = cells.offset(self._global_field(found, "stream_plane_bytes"))
                    first, count = self._words(found, plane, _STREAM_CELL_SIZE)
                    for index in range(count):
                        first.offset(index, 8).store(self._checker("work_stamp") + (what | 15))
            with e.when(~alone):
                arguments = self._row(found), what, found.address, found.size, writes, e.thread
                self.call(stream_conflicts.touch_from_kernel, *arguments)

    # init

    def shared_marks(self, found: Access) -> tuple[Value, Value]:
        """Return the shadow of the shared memory that an access is in, and the offset there."""
        start = self._clocks("shared_marks", "ptr").offset(owner_distance(self._e, found))
        return start, self._offset(found)

    @contextmanager
    def written_bits(self, found: Access) -> Iterator[Value]:
        """Give a pointer to the shadow of a global access, if its allocation has one."""
        with self._global_shadow(found, "written") as shadow:
            yield shadow.offset(self._offset(found))
