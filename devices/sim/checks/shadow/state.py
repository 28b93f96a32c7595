"""What the checks remember while a launch runs. Each host thread has a `Checker` of its own."""

from typing import Annotated

from lanewise.devices.sim.native.structs import Struct, U32s, Words
from lanewise.devices.sim.runtime.state import BARRIERS, WARP

SITES = 1 << 17

# The `race` check records an access in one word:
#   pending copy (1 bit) | time (31) | thread (10) | flavor (3) | writes (1) | site (17)
# The thread's block is not stored. It is the block that was running at that time.
WRITES = 1 << 17
FLAVOR_SHIFT = 18
THREAD_SHIFT = 21
TIME_SHIFT = 31
LAST_TIME = (1 << 31) - 1
PENDING_COPY = 1 << 62
LANE_BITS = 31 << THREAD_SHIFT
WARP_BITS = 31 << THREAD_SHIFT + 5
THREAD_BITS = WARP_BITS | LANE_BITS
FLAVOR_BITS = PENDING_COPY | 7 << FLAVOR_SHIFT
# Records that agree in these bits conflict with the same accesses.
KIND_BITS = FLAVOR_BITS | WRITES

PLAIN = 0
# The flavors. `AGREED` is a store of the same value that another thread had stored there.
AGREED = 1 << FLAVOR_SHIFT
# A read that has a `DeferredRead`. The record holds that entry's index in place of the site.
DEFERRED = AGREED
# This stands for the records of a `Crowd`, and is as late as the latest of them.
CROWD = 2 << FLAVOR_SHIFT
# Strong accesses do not conflict within their scope, except a volatile store with a volatile load
# of data. The load of a volatile flag is `STRONG`.
AGREED_VOLATILE = 3 << FLAVOR_SHIFT
STRONG = 4 << FLAVOR_SHIFT
STRONG_IN_BLOCK = 5 << FLAVOR_SHIFT
STRONG_IN_CLUSTER = 6 << FLAVOR_SHIFT
VOLATILE = 7 << FLAVOR_SHIFT
# Both ends of `cp.async`, of a bulk copy that signals an mbarrier, and of one in a bulk group.
ASYNC = PENDING_COPY
BULK = PENDING_COPY | 4 << FLAVOR_SHIFT
BULK_IN_GROUP = PENDING_COPY | 5 << FLAVOR_SHIFT
# A read of shared memory by `wgmma`.
PRODUCT = PENDING_COPY | 6 << FLAVOR_SHIFT

# Scopes: which threads a release is for, or how far apart two threads are.
BLOCK, CLUSTER, DEVICE = range(3)
SCOPES = 3
SCOPE_BITS = 3
# The role of an access in ordering others has its scope, and these flags.
LEARNS = 1 << 2
ACQUIRES = 1 << 3
RELEASES = 1 << 4
# A strong store or an atomic. Only an atomic `UPDATES`, and so passes on earlier releases.
SIGNALS = 1 << 5
UPDATES = 1 << 6
# It changes nothing, so it may be a turn of a loop that waits.
POLLS = 1 << 7
# It counts by one, as blocks do to find out which of them is the last.
TAKES_TICKET = 1 << 8
ON_MBARRIER = 1 << 9
# The mbarrier awaits the bulk copy that was just issued, or all of the thread's `cp.async`.
AWAITS_BULK = 1 << 10
AWAITS_COPIES = 1 << 11
# Stores from one site to one place count as equal, whatever their values.
STORES_REPLICAS = 1 << 12
# A store to a flag that says, with no release, that the reads before the last barrier are over.
ENDS_READS = 1 << 13
# A strong store that may be the first to a word of shared memory, and an access that needs one.
INITIALIZES = 1 << 14
NEEDS_INITIAL_VALUE = 1 << 15

# A kernel's traits have a bit for each scope at which it releases or acquires, and these flags.
ALL_SCOPES = (1 << SCOPES) - 1
# Something other than a barrier of a whole block or warp may order two threads, or two blocks.
ORDERS_THREADS = 1 << 3
ORDERS_BLOCKS = 1 << 4
# The order of its blocks may decide what it does.
NEEDS_ONE_CORE = 1 << 5

# The vector clocks of a thread or a block. What it has acquired happens before its next step. It
# has `OBSERVED` what a fence of each scope would acquire, and `RELEASED` what its strong writes
# pass on at each scope. What came with a ticket is acquired at the next barrier. The steps in
# `ENDED_READS` precede it if they are reads.
ACQUIRED = 0
TICKET = 1
ENDED_READS = 2
OBSERVED = 3
RELEASED = OBSERVED + SCOPES
KNOWN = RELEASED + SCOPES

# What is wrong with a visit, which is an access to the shared memory of another block.
BEFORE_START, AFTER_EXIT = 1, 2

# The record of an access, for `stream`:
#   work's sequence (33 bits) | stream's slot (8) | strong (1) | site (17) | bytes of the word (4)
STREAM_SLOTS = 256
SEQUENCE_SHIFT = 30
SLOT_SHIFT = 22
STREAM_STRONG = 1 << 21
STREAM_SITE_SHIFT = 4

# A mark, for `init`, says which load of unwritten memory a value comes from. 0 is clean.
#   global (1 bit) | place (43) | the load's site (17) | flags (3)
# The place is an allocation's number over the offset, if that fits, or else a shared address. With
# `MARK_LOCAL` it is a local symbol over the offset, or the lane if the site's action is `SHUFFLE`.
MARK_SITE_SHIFT = 3
MARK_PLACE_SHIFT = 20
MARK_OFFSET_BITS = 21
MARK_GLOBAL = 1 << 63
MARK_LOCAL = 1 << 62
SHUFFLE = "shuffle"
# The action of a site that reads a register which nothing has set. Its marks have no place.
UNSET = "unset"
# The flags. The bits have only been copied, moved or masked; nothing was computed from them.
COPIED = 1
# The value may be a struct's padding, so copying it to global memory is no fault.
PADDING = 2
# The shadows of shared and local memory have a one for each unwritten bit. For each four bytes they
# also have the mark of the last unwritten value that was stored there, or `NEVER_WRITTEN`. The
# shadow of global memory has a one for each written bit, so a written byte is `DEFINED`.
NEVER_WRITTEN = -1
DEFINED = 0xFF

PLANES = 3
# How many of a thread's latest groups of copies are remembered, and how many bulk copies in all.
GROUPS = 16
BULK_COPIES = 1 << 14
DEFERRED_READS = 1 << 14
# How many cells a core claims at once.
CHUNK = 512
# A turn is a stretch in which one block runs. Once blocks have been resumed this often, the launch
# is taken to spin for ever.
MOST_TURNS = 1 << 25

# Values of `Launch.failure`.
RACE = 100
STREAM_CONFLICT = 101
UNWRITTEN_VALUE = 102
TOO_LONG_TO_CHECK = 103


def shared_mark_bytes(shared_bytes: int) -> int:
    """Return the size of the `init` check's shadow of a block's shared memory."""
    return 3 * (shared_bytes + 15 & -16)


def plane_bytes(nbytes: int, cell_size: int) -> int:
    """Return the size of a plane, which has one word for each `cell_size` bytes of memory.

    It is an odd number of cache lines, so that the planes fall in different cache sets.
    """
    return (nbytes // cell_size // 8 + 1 | 1) * 64


def time_of(record: int) -> int:
    return record >> TIME_SHIFT & LAST_TIME


def thread_of(record: int) -> int:
    return record >> THREAD_SHIFT & 1023


def is_strong(record: int) -> bool:
    return record & FLAVOR_BITS >= AGREED_VOLATILE and record < PENDING_COPY


def is_volatile(record: int) -> bool:
    return record & FLAVOR_BITS == VOLATILE or record & FLAVOR_BITS == AGREED_VOLATILE


def is_agreed(record: int) -> bool:
    return record & KIND_BITS == AGREED | WRITES or record & FLAVOR_BITS == AGREED_VOLATILE


class ShadowRow(Struct):
    """Where one allocation's shadow memory is. A pointer is 0 if this launch does not need it."""

    # For `race`: the first plane of cells (see `histories`), the distance to the next, and the
    # base-2 logarithm of the number of bytes that one cell stands for.
    race_cells: int
    race_plane_bytes: int
    shift: int
    # For `stream`: likewise, with a cell for four bytes. The word at `contended` says whether work
    # on two streams has used the allocation with nothing to order it.
    stream_cells: int
    stream_plane_bytes: int
    contended: int
    # For `init`: a byte for each byte, which is `DEFINED` once that is written.
    written: int
    # For `race`: whether the launch is sure to read none of it.
    is_unread: int
    # If several cores run the launch: this core's `Claim` for each chunk; the last claim to each
    # by any core; and room for the chunks' old bytes and then for their old `written`, if needed.
    claims: int
    last_claims: Words
    saved: int


class DeferredRead(Struct):
    """A read that counts only if its value is used.

    If `count` is 0, the entry stands for two others, whose numbers are `target` and `conflict`.
    """

    number: int
    place: int
    count: int
    record: int
    target: int
    conflict: int


class Turn(Struct):
    """A stretch of time in which one block runs. The time of its start names it among all grids."""

    time: int
    index: int
    started: int


class Timeline(Struct):
    """What one core remembers of a launch by the host and of the kernels that descend from it."""

    # The grid that is running.
    launch: int
    turns: Turn
    turn_count: int
    turn_room: int
    # For `arena`: the list of its regions, the unused part of the last, and lists of spare pieces.
    regions: int
    unused: int
    end: int
    spare: Annotated[Words, 48]
    # Its hash table.
    buckets: Words
    bucket_count: int
    entry_count: int
    has_flags: int
    crowd_bytes: int
    # A ring of pairs: when a bulk copy was issued, and the cell of its mbarrier.
    bulk_copies: Words
    bulk_count: int


class Lineage(Struct):
    """The place of a grid among those that descend from one launch by the host.

    Grids run one at a time, each followed by its descendants, and share one logical clock.
    """

    parent: "Lineage"
    # The times at which its own threads began and ended.
    start: int
    end: int
    # The children that have begun, in that order.
    children: Words
    child_count: int

    is_tail: int
    stream: int
    # Its place among its parent's children, from 1, and the last that it awaits through an event.
    number: int
    awaited: int

    # The vector clock of the thread that launched it.
    known: int


class Checker(Struct):
    now: int
    # Records from before `start` are of related grids, for which there must be a `lineage`.
    start: int
    lineage: Lineage
    # Records before this are of earlier launches. It is a time, shifted as in a record.
    launch_floor: int
    # A row for each allocation. It is valid if `Launch.attached` has this launch's `serial` there.
    shadows: ShadowRow
    serial: int
    # A function of Python's that fills in the row of an allocation, and says whether it could.
    fill_row: int
    heap_arena: int
    shared_plane_bytes: int
    shared_mark_bytes: int
    # Whether blocks may reach each other's shared memory, which is then checked as global is.
    uses_clusters: int

    traits: int
    timeline: Timeline
    # How many blocks have been running at once, at most, and how often one has been resumed.
    resident: int
    later_turns: int
    deferred: DeferredRead
    deferred_count: int

    # If several cores run the launch: the record in a cell that this core has claimed and not
    # written, which is later than any earlier launch's, and the list of its claims. Else 0.
    blank: int
    claims: int
    fresh_claims: int

    # For each slot, the last work of that stream which is ordered before this work.
    ordered_work: Words
    work_stamp: int

    # The first finding: the records of the two accesses, and the address.
    record: int
    other: int
    other_block: int
    target: int
    # If the finding is a visit, and so has no other access: `BEFORE_START` or `AFTER_EXIT`.
    bad_visit: int
    # Whether a fence in the later thread would have ordered the two.
    lacks_acquire: int
    # Whether they are ordered, but the later is asynchronous and no proxy fence lies between them.
    lacks_proxy_fence: int

    # The first use of a value that nothing wrote. If the write merely comes later, the true fault
    # is a race, so with `finds_races` the launch goes on until a block has to wait for another.
    finds_races: int
    mark: int
    use_turn: int
    use_site: int
    use_block: int
    use_thread: int


class ThreadClocks(Struct):
    # A vector clock: when this thread last synchronized with each lane of its warp.
    lane_clock: Annotated[U32s, WARP]
    # What it knows beyond `Clocks.known`, and when it last passed its own steps on to others.
    known: Annotated[Words, KNOWN]
    exported: int
    # How many groups of `cp.async` it has committed, and a ring of the times. Then of bulk groups.
    groups: Annotated[Words, 2]
    committed: Annotated[U32s, 2 * GROUPS]
    # How many groups of `wgmma` it has committed. A warpgroup's first thread has the ring of the
    # times for them all, and the count of groups in that.
    product_groups: int
    timed_product_groups: int
    products_committed: Annotated[U32s, GROUPS]


class Clocks(Struct):
    """The checks' state for one running block.

    `stamp` and the `_floor` fields are times, shifted as in a record.
    The `ThreadClocks`, the cells of shared memory and its marks follow.
    """

    checker: Checker
    timeline: Timeline
    block: int
    index: int
    started: int
    stamp: int
    launch_floor: int
    # Records of this launch that are earlier than this are those of other blocks of its grid.
    foreign_floor: int
    start_floor: int
    turn_floor: int
    barrier_floor: int
    threads: ThreadClocks
    shared_cells: int
    shared_marks: int
    warp_times: Annotated[U32s, WARP]
    # Room for a mask of lanes for each warp, while a `Crowd` is thinned out.
    later_lanes: Annotated[U32s, WARP]

    # What all threads know; masks of the warps in which some know more, and lanes differ in that.
    known: Annotated[Words, KNOWN]
    informed_warps: int
    uneven_warps: int
    # What has been brought to each named barrier. In the first block of a cluster, the same for
    # the cluster's barrier, in its present phase and in its last.
    has_brought: int
    brought: Annotated[Words, (BARRIERS + 2) * KNOWN]
    # The time of the latest signal that any thread has received.
    heard: int
    # In the first block of a cluster: when the last phase of its barrier ended.
    cluster_synced: int
    # The record and the address of the last access by another block to this one's shared memory.
    visit: int
    visited: int
    # For `nan`: whether any `wgmma` of the block has been given a factor that is not finite.
    has_bad_factor: int
