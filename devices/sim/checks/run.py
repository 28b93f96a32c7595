"""Sets the checks up around one launch."""

import ctypes
import functools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lanewise
from lanewise.devices.sim.checks import written
from lanewise.devices.sim.checks.reports import marked_address
from lanewise.devices.sim.checks.shadow import lookup
from lanewise.devices.sim.checks.shadow import state as c
from lanewise.devices.sim.checks.shadow.claims import Claim
from lanewise.devices.sim.checks.shadow.library import LIBRARY
from lanewise.devices.sim.checks.shadow.order import (
    arena,
    cluster_order,
    happens_before,
    relatives,
    turns,
)
from lanewise.devices.sim.checks.shadow.state import (
    Checker,
    Clocks,
    DeferredRead,
    Lineage,
    ShadowRow,
    ThreadClocks,
    Timeline,
)
from lanewise.devices.sim.machine.memory import Buffer, SimMemory
from lanewise.devices.sim.native.structs import Words, packer, size_of
from lanewise.devices.sim.runtime import addresses
from lanewise.devices.sim.runtime.artifacts import Site
from lanewise.devices.sim.runtime.state import WARP, Block, Launch
from lanewise.plugin_api import Dim3
from lanewise.plugin_api.errors import OutOfMemoryError

if TYPE_CHECKING:
    from lanewise.devices.sim.launch import KernelLaunch

# Cells are kept for the next launch up to this size, since fresh pages cost more than checking.
_KEPT_BYTES = 1 << 29
_KEPT_UNTIL = c.LAST_TIME // 8
# A chunk's cells, and as much again as one plane for its saved bytes.
_CHUNK_BYTES = 8 * c.CHUNK * (c.PLANES + 1)

new_checker = packer(Checker)
_new_lineage = packer(Lineage)
_new_timeline = packer(Timeline)
_FillRow = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


class _Workspace:
    """Shadow memory that one launch after another uses.

    The logical clock keeps rising, so the records of earlier launches need no clearing.
    """

    def __init__(self) -> None:
        self.shadows = Buffer(addresses.ALLOCATIONS * size_of(ShadowRow))
        self.attached = Buffer(addresses.ALLOCATIONS * 8)
        self.deferred = Buffer(c.DEFERRED_READS * size_of(DeferredRead))
        self.cells = Buffer(_KEPT_BYTES)
        self.launches = self.now = self.deferred_count = 0
        # What stays in memory is counted only where cores claim chunks.
        self.claimed_bytes, self.is_counted = 0, True

    @functools.cached_property
    def room(self) -> Buffer:
        """Memory for what is not a cell, and would later be taken for a record among them."""
        return Buffer(_KEPT_BYTES)


_spare: deque[_Workspace] = deque()


def _take_workspace() -> _Workspace:
    try:
        return _spare.pop()
    except IndexError:
        return _Workspace()


def _reads_gaps(launch: "KernelLaunch") -> bool:
    """Say whether a launch may read global memory that has unwritten bytes, as far as we know."""
    kernel, blocks = launch.loaded.kernel, launch.function.module.space.blocks
    sources = [launch.pointer_at(offset) for offset in kernel.read_pointers]
    found = [blocks.get(addresses.allocation_of(address)) for address in sources]
    found += launch.memories if kernel.reads_anywhere else ()
    return any(written.has_gaps(memory) for memory in found if memory is not None)


def _has_memory_of_its_own(launch: "KernelLaunch") -> bool:
    """Say whether a launch has shared or local memory, whose padding it may copy out."""
    kernel = launch.loaded.kernel
    return bool(kernel.static_shared_bytes or launch.config.shared_bytes or kernel.stack_bytes)


def _written_whole(launch: "KernelLaunch", numbers: Iterable[int]) -> set[int]:
    blocks = filter(None, map(launch.function.module.space.blocks.get, numbers))
    return {each.number for each in blocks if not (each.is_shared or written.has_gaps(each))}


@dataclass
class Team:
    """The cores that check one launch. They share a table of claims for each allocation."""

    cores: int
    last_claims: dict[int, NDArray[np.int64]] = field(default_factory=dict)


class Ran(NamedTuple):
    """A grid of a family that has begun. `kept` has the memory that its `lineage` points into."""

    lineage: Lineage
    name: str
    sites: Sequence[Site]
    block: Dim3
    kept: list[Any]


class Shadows:
    """The shadow memory of one launch by the host, and of the kernels that descend from it.

    Such a family has a `room` for parameter buffers, which is not checked. With a `team`, this
    serves one of its cores.
    """

    def __init__(
        self, launch: "KernelLaunch", room: SimMemory | None = None, team: Team | None = None
    ) -> None:
        try:
            self.workspace = _take_workspace()
        except OSError:
            name = launch.function.entry.name
            raise OutOfMemoryError(f"the host has too little memory to check {name}") from None
        self.workspace.launches += 1
        self.team, self.timeline = team, _new_timeline()
        self.floor = self.workspace.now + 1 << c.TIME_SHIFT
        self.heap_arena = 0
        self.grids: list[Ran] = []
        self._launch, self._room = launch, room
        self._used_bytes: dict[Buffer, int] = {}
        self._extra_cells: list[Buffer] = []
        self._known = launch.known_allocations()
        self._may_copy_gaps = "init" in launch.mode.checks and _reads_gaps(launch)
        may_make_gaps = self._may_copy_gaps or room is not None or _has_memory_of_its_own(launch)
        needs_all = may_make_gaps or "init" not in launch.mode.checks
        # Found before any core runs, so that all of them agree.
        self._whole = set() if needs_all else _written_whole(launch, self._known)
        sizes = launch.loaded.kernel.cell_sizes
        self._cell_size = sizes["global" if room is None else "family"]
        self._cell_sizes: dict[int, int] = {}
        for offset, _ in launch.loaded.kernel.pointers:
            number = addresses.allocation_of(launch.pointer_at(offset))
            number = addresses.HEAP_ARENA if number >= addresses.FIRST_HEAP_BLOCK else number
            size = self._cell_sizes.get(number, self._cell_size)
            self._cell_sizes[number] = min(size, sizes.get(str(offset), size))

    def first_lineage(self) -> Lineage:
        return _new_lineage()

    def lineage_at(self, block: Block, thread: int, **place: int) -> Lineage:
        """Return the lineage of the child that a thread is launching."""
        lineage = _new_lineage(**place)
        LIBRARY.run(relatives.record_launch, block.observed, thread, lineage.address)
        return lineage

    def begin(self, checker: Checker, native: Launch, launch: "KernelLaunch") -> None:
        self._checker = checker
        self.timeline.launch = native.address
        if launch.grid is None or (lineage := launch.grid.lineage) is None:
            return
        checker.lineage = lineage
        checker.traits = c.ALL_SCOPES | c.ORDERS_THREADS | c.ORDERS_BLOCKS
        lineage.start = checker.start
        if (parent := lineage.parent).address:
            parent.children[parent.child_count] = lineage.address
            parent.child_count += 1
        name, sites = launch.function.entry.name, launch.loaded.kernel.sites
        self.grids.append(Ran(lineage, name, sites, launch.config.block, []))

    def end(self, checker: Checker, launch: "KernelLaunch") -> None:
        self.workspace.now, self.workspace.deferred_count = checker.now, checker.deferred_count
        self.workspace.claimed_bytes += checker.fresh_claims * _CHUNK_BYTES
        if (grid := launch.grid) is None or (lineage := grid.lineage) is None:
            return
        children = np.zeros(len(grid.children) + len(grid.tails), np.int64)
        lineage.end, lineage.children = checker.now, Words(children.ctypes.data)
        self.grids[-1].kept.append(children)

    def close(self) -> None:
        LIBRARY.run(arena.free_all, self.timeline.address)
        workspace = self.workspace
        workspace.is_counted &= self.team is not None
        fits = workspace.claimed_bytes <= _KEPT_BYTES // (self.team.cores if self.team else 1)
        fits &= workspace.is_counted or all(other.is_counted for other in list(_spare))
        if fits and workspace.now <= _KEPT_UNTIL and len(_spare) < lanewise.thread_count():
            _spare.append(workspace)

    def fill_row(self, number: int) -> bool:
        """Fill in an allocation's `ShadowRow`, and say whether the host had the memory for it."""
        launch, space = self._launch, self._launch.function.module.space
        writes = self._known.get(number, launch.loaded.kernel.writes_anywhere)
        memory = space.blocks.get(number)
        if number == addresses.HEAP_ARENA:
            memory, writes = space.heap_arena, True
            self.heap_arena = self._checker.heap_arena = memory.buffer.host
        try:
            if memory is not None and memory is not self._room:
                self._fill(self._checker.shadows.at(number), memory, writes or bool(self._room))
        except OSError:
            return False
        return True

    def _fill(self, row: ShadowRow, memory: SimMemory, writes: bool) -> None:
        launch = self._launch
        # Reads cannot race where the kernel writes nothing.
        if writes and "race" in launch.mode.checks:
            size = self._cell_sizes.get(memory.number, self._cell_size)
            plane_bytes = c.plane_bytes(memory.nbytes, size)
            row.race_cells = self._take(self.workspace.cells, c.PLANES * plane_bytes)
            row.race_plane_bytes, row.shift = plane_bytes, size.bit_length() - 1
            row.is_unread = self._room is None and not self._may_read(memory)
            if self.team is not None:
                self._prepare_claims(row, memory, self.team)
        if writes and self._may_copy_gaps and memory.number != addresses.HEAP_ARENA:
            written.expect_gaps(memory)
        is_whole = memory.all_defined or memory.number in self._whole
        if "init" in launch.mode.checks and not is_whole:
            row.written = written.shadow_of(memory).ctypes.data
            if writes and _has_memory_of_its_own(launch):
                memory.defined_prefix = 0
        if launch.stream_work is not None:
            launch.stream_work.touch(memory, writes).fill(row)
            launch.stream_work.wait_for_unordered_work()

    def _prepare_claims(self, row: ShadowRow, memory: SimMemory, team: Team) -> None:
        chunks = row.race_plane_bytes // (8 * c.CHUNK) + 1
        row.claims = self._take(self.workspace.room, chunks * size_of(Claim))
        table = team.last_claims.setdefault(memory.number, np.zeros(chunks, np.int64))
        row.last_claims = Words(table.ctypes.data)
        # What the kernel never reads cannot change what it does the second time.
        if not row.is_unread:
            row.saved = self._take(self.workspace.room, 2 * memory.nbytes)

    def _may_read(self, memory: SimMemory) -> bool:
        launch, kernel = self._launch, self._launch.loaded.kernel
        read = (addresses.allocation_of(launch.pointer_at(at)) for at in kernel.read_pointers)
        return kernel.reads_anywhere or bool(kernel.variables) or memory.number in read

    def _take(self, kept: Buffer, nbytes: int) -> int:
        start = self._used_bytes.get(kept, 0)
        if start + nbytes > _KEPT_BYTES:
            self._extra_cells.append(Buffer(nbytes))
            return self._extra_cells[-1].host
        self._used_bytes[kept] = start + nbytes + -nbytes % 64
        return kept.host + start


def _is_marked(checker: Checker) -> bool:
    """Say whether the race that was found is on the array from which the unwritten value came."""
    address = marked_address(checker.mark)
    bits = addresses.SHARED_OFFSET_BITS if turns.is_shared(address) else addresses.OFFSET_BITS
    return address >> bits == checker.target >> bits


@contextmanager
def checking(
    launch: "KernelLaunch", native: Launch, shadows: Shadows | None = None
) -> Iterator[Checker]:
    """Attach the checks to `native`."""
    checks, cell_sizes = launch.mode.checks, launch.loaded.kernel.cell_sizes
    shadows = shadows or (launch.grid and launch.grid.family.shadows) or Shadows(launch)
    workspace = shadows.workspace
    shared_plane_bytes = c.plane_bytes(native.shared_bytes, cell_sizes["shared"])
    checker = new_checker(
        now=workspace.now,
        start=workspace.now + 1,
        launch_floor=shadows.floor,
        heap_arena=shadows.heap_arena,
        finds_races="race" in checks and shadows.team is None,
        traits=launch.loaded.kernel.traits,
        timeline=shadows.timeline.address,
        blank=0 if shadows.team is None else shadows.floor - 1,
        shadows=workspace.shadows.host,
        serial=workspace.launches,
        deferred=workspace.deferred.host,
        deferred_count=workspace.deferred_count,
        shared_plane_bytes=shared_plane_bytes * ("race" in checks),
        uses_clusters=native.uses_clusters,
        shared_mark_bytes=c.shared_mark_bytes(native.shared_bytes) * ("init" in checks),
    )
    if launch.stream_work is not None:
        launch.stream_work.begin(checker, launch.loaded.kernel.sites)
    shadows.begin(checker, native, launch)
    # The pointer is good only while `callback` lives.
    callback = _FillRow(shadows.fill_row)
    checker.fill_row = ctypes.c_void_p.from_buffer(callback).value or 0
    native.checker, native.attached = checker.address, Words(workspace.attached.host)
    # The kernel reads these rows once for many threads, so they must be ready before it starts.
    for number in launch.known_allocations():
        LIBRARY.run(lookup.attach, native.address, number)
    observe = cluster_order.observe if native.runs_clusters else happens_before.observe
    native.observer = LIBRARY.address_of(observe)
    native.stack_shadows = 3 * ("init" in checks)
    native.observer_bytes = (
        size_of(Clocks)
        + (native.threads + WARP) * size_of(ThreadClocks)
        + c.PLANES * checker.shared_plane_bytes
        + checker.shared_mark_bytes
    )
    try:
        yield checker
    finally:
        shadows.end(checker, launch)
        if launch.grid is None and shadows.team is None:
            shadows.close()
    blame_unwritten_value(checker, native)


def blame_unwritten_value(checker: Checker, native: Launch) -> None:
    """Make the use of an unwritten value the launch's failure, unless a race explains it."""
    if checker.mark and not (native.failure == c.RACE and _is_marked(checker)):
        native.failure = c.UNWRITTEN_VALUE
        native.failed_block, native.failed_thread = checker.use_block, checker.use_thread
