"""Native: what each thread knows of the steps of others, and how barriers spread that.

Barriers of a whole block and collectives of a warp need only a few times, which are in `Clocks`.
All other synchronization passes vector clocks from thread to thread. Their keys name a block by
the time of its start, so they hold across the grids of a family.
"""

from lanewise.devices.sim.checks.shadow import state as c
from lanewise.devices.sim.checks.shadow.order import vector_clocks as v
from lanewise.devices.sim.checks.shadow.order.turns import begin_turn, maker_of, tick
from lanewise.devices.sim.checks.shadow.order.vector_clocks import Clock
from lanewise.devices.sim.checks.shadow.state import (
    Checker,
    Clocks,
    ThreadClocks,
    Timeline,
    thread_of,
    time_of,
)
from lanewise.devices.sim.native.intrinsics import lowest_bit, memmove, memset, set_lanes
from lanewise.devices.sim.native.structs import Words, size_of
from lanewise.devices.sim.native.translate import out_of_line
from lanewise.devices.sim.runtime import state as s
from lanewise.devices.sim.runtime.state import ALL_LANES, WARP, Block

# A thread has a time for its own steps, and for each of these kinds of copy. Those that it issued
# before that time are complete. A warpgroup's first thread has one for the `wgmma` of them all.
# `proxies` explains the last two.
STEPS, COPIES, BULK_READS, BULK_WRITES, PRODUCTS, FENCED, FENCED_FOR_OTHERS = range(7)
# In place of a thread, this stands for what all threads of the block know.
EVERYONE = -1


def block_key(started: int) -> int:
    """Return the key of a time before which all steps of a block are known."""
    return started << 9


def warp_key(started: int, what: int, thread: int) -> int:
    return started << 9 | what << 6 | thread >> 5 << 1 | 1


def cell_key(place: int) -> int:
    """Return the key of a time up to which the strong writes to a cell have been seen."""
    return 1 << 60 | place


# What a thread knows


def add(timeline: Timeline, known: Words, slot: int, clock: Clock) -> None:
    known[slot] = v.join(timeline, Clock(known[slot]), clock).address


def add_time(timeline: Timeline, known: Words, key: int, lane: int, time: int) -> None:
    known[c.ACQUIRED] = v.with_time(timeline, Clock(known[c.ACQUIRED]), key, lane, time).address


@out_of_line
def add_all(timeline: Timeline, known: Words, others: Words) -> None:
    for slot in range(c.KNOWN):
        add(timeline, known, slot, Clock(others[slot]))


@out_of_line
def forget(timeline: Timeline, known: Words, count: int) -> None:
    for slot in range(count):
        v.drop(timeline, Clock(known[slot]))
        known[slot] = 0


def to_inform(clocks: Clocks, thread: int) -> Words:
    """Return a thread's own vector clocks, which are about to change."""
    clocks.informed_warps |= 1 << (thread >> 5)
    clocks.uneven_warps |= 1 << (thread >> 5)
    return clocks.threads.at(thread).known


def with_slot(clocks: Clocks, clock: Clock, thread: int, slot: int) -> Clock:
    """Join a clock with one of a thread's, and with its block's."""
    clock = v.join(clocks.timeline, clock, Clock(clocks.threads.at(thread).known[slot]))
    return v.join(clocks.timeline, clock, Clock(clocks.known[slot]))


@out_of_line
def known_time(clocks: Clocks, thread: int, slot: int, key: int, lane: int) -> int:
    time = v.time_in(Clock(clocks.known[slot]), key, lane)
    if thread == EVERYONE:
        return time
    return max(time, v.time_in(Clock(clocks.threads.at(thread).known[slot]), key, lane))


def seen_time(clocks: Clocks, thread: int, place: int) -> int:
    return known_time(clocks, thread, c.ACQUIRED, cell_key(place), 0)


@out_of_line
def export(clocks: Clocks, clock: Clock, thread: int) -> Clock:
    """Join a clock with all that happens before a thread's next step."""
    timeline = clocks.timeline
    own = clocks.threads.at(thread)
    own.exported = tick(clocks)
    barrier = clocks.barrier_floor >> c.TIME_SHIFT
    if v.time_in(Clock(clocks.known[c.ACQUIRED]), block_key(clocks.started), 0) < barrier:
        add_time(timeline, clocks.known, block_key(clocks.started), 0, barrier)
    leaf = v.new_node(timeline, warp_key(clocks.started, STEPS, thread), 0)
    if leaf:
        whole_warp = clocks.warp_times[thread >> 5]
        for lane in range(WARP):
            v.lanes_of(leaf)[lane] = max(whole_warp, own.lane_clock[lane])
        v.lanes_of(leaf)[thread & 31] = own.exported
    return v.with_leaf(timeline, with_slot(clocks, clock, thread, c.ACQUIRED), leaf)


def is_ordered(clocks: Clocks, thread: int, record: int) -> bool:
    """Say whether the step in a record happens before a thread's next."""
    started = maker_of(clocks, record)
    if started == clocks.started:
        other = thread_of(record)
        time = time_of(record)
        if other == thread or time < clocks.barrier_floor >> c.TIME_SHIFT:
            return True
        if other >> 5 == thread >> 5 and time < lane_time(clocks, thread, other):
            return True
    return is_in_slot(clocks, thread, c.ACQUIRED, started, record)


def lane_time(clocks: Clocks, thread: int, other: int) -> int:
    """Return when a thread last synchronized with a lane of its warp."""
    return max(clocks.warp_times[thread >> 5], clocks.threads.at(thread).lane_clock[other & 31])


def is_in_slot(clocks: Clocks, thread: int, slot: int, started: int, record: int) -> bool:
    if not clocks.informed_warps and not clocks.known[slot]:
        return False
    other = thread_of(record)
    if time_of(record) < known_time(clocks, thread, slot, block_key(started), 0):
        return True
    key = warp_key(started, STEPS, other)
    return time_of(record) < known_time(clocks, thread, slot, key, other & 31)


@out_of_line
def is_observed(clocks: Clocks, thread: int, record: int) -> bool:
    """Say whether a fence would order a thread after the step in a record."""
    started = maker_of(clocks, record)
    found = False
    for scope in range(c.SCOPES):
        found |= is_in_slot(clocks, thread, c.OBSERVED + scope, started, record)
    return found


def has_ended(clocks: Clocks, thread: int, read: int) -> bool:
    """Say whether flags have told a thread that a read is over."""
    return is_in_slot(clocks, thread, c.ENDED_READS, maker_of(clocks, read), read)


def has_synchronized(clocks: Clocks, thread: int, time: int) -> bool:
    """Say whether any other thread could be ordered after a thread's step at `time`."""
    latest = max(lane_time(clocks, thread, thread), clocks.threads.at(thread).exported)
    return time < max(latest, clocks.barrier_floor >> c.TIME_SHIFT)


# Barriers


def observe(block: Block, event: int, first: int, members: int) -> None:
    """Follow what the scheduler does."""
    clocks = Clocks(block.observed)
    if event == s.WARP_SYNCED:
        sync_warp(clocks, first, members)
    elif event == s.BLOCK_SYNCED:
        clocks.barrier_floor = tick(clocks) << c.TIME_SHIFT
        if clocks.informed_warps:
            pool_threads(clocks)
    elif event == s.BLOCK_STARTED:
        start_block(block, clocks)
    elif event == s.TURN_BEGAN:
        begin_turn(clocks)
    else:
        sync_some_warps(clocks, brought_to(clocks, first), members, event == s.WARPS_SYNCED)


def start_block(block: Block, clocks: Clocks) -> None:
    launch = block.launch
    checker = Checker(launch.checker)
    checker.resident += not clocks.started
    clocks.checker = checker
    clocks.timeline = checker.timeline
    clocks.block = block.address
    clocks.index = block.index
    clocks.threads = ThreadClocks(clocks.address + size_of(Clocks))
    clocks.shared_cells = clocks.threads.at(launch.threads + WARP).address
    clocks.shared_marks = clocks.shared_cells + c.PLANES * checker.shared_plane_bytes
    memset(clocks.shared_marks, c.NEVER_WRITTEN, checker.shared_mark_bytes)
    if clocks.informed_warps or clocks.has_brought or knows_anything(clocks.known):
        forget_last_block(clocks)
    # Whatever an earlier block left here is older than this, and so counts for nothing.
    clocks.started = tick(clocks)
    clocks.launch_floor = checker.launch_floor
    clocks.start_floor = clocks.stamp
    clocks.barrier_floor = clocks.stamp
    clocks.foreign_floor = clocks.stamp
    clocks.turn_floor = 0
    clocks.visit = 0
    clocks.has_bad_factor = False
    if checker.lineage:
        clocks.foreign_floor = clocks.launch_floor
        add(clocks.timeline, clocks.known, c.ACQUIRED, Clock(checker.lineage.known))


@out_of_line
def forget_last_block(clocks: Clocks) -> None:
    while clocks.informed_warps:
        first = WARP * lowest_bit(clocks.informed_warps)
        clocks.informed_warps &= clocks.informed_warps - 1
        for thread in range(first, first + WARP):
            forget(clocks.timeline, clocks.threads.at(thread).known, c.KNOWN)
    forget(clocks.timeline, clocks.known, c.KNOWN)
    forget(clocks.timeline, clocks.brought, (s.BARRIERS + 2) * c.KNOWN * clocks.has_brought)
    clocks.uneven_warps = 0
    clocks.has_brought = False


@out_of_line
def pool_threads(clocks: Clocks) -> None:
    """Let the whole block know what any of its threads does."""
    timeline = clocks.timeline
    while clocks.informed_warps:
        first = WARP * lowest_bit(clocks.informed_warps)
        clocks.informed_warps &= clocks.informed_warps - 1
        for thread in range(first, first + WARP):
            known = clocks.threads.at(thread).known
            if knows_anything(known):
                add_all(timeline, clocks.known, known)
                forget(timeline, known, c.KNOWN)
    clocks.uneven_warps = 0
    acquire_ticket(timeline, clocks.known)


def knows_anything(known: Words) -> bool:
    clocks = 0
    for slot in range(c.KNOWN):
        clocks |= known[slot]
    return clocks != 0


def acquire_ticket(timeline: Timeline, known: Words) -> None:
    """CUDA's guide and samples let the last block read the others' results with no fence."""
    add(timeline, known, c.ACQUIRED, Clock(known[c.TICKET]))
    v.drop(timeline, Clock(known[c.TICKET]))
    known[c.TICKET] = 0


def sync_warp(clocks: Clocks, first: int, lanes: int) -> None:
    now = tick(clocks)
    count = min(Block(clocks.block).launch.threads - first, WARP)
    is_whole = not ~lanes & (1 << count) - 1
    if is_whole:
        clocks.warp_times[first >> 5] = now
    else:
        sync_lanes(clocks, first, lanes, now)
    if clocks.uneven_warps >> (first >> 5) & 1:
        pool_lanes(clocks, first, lanes)
        clocks.uneven_warps &= ~(int(is_whole) << (first >> 5))


@out_of_line
def sync_lanes(clocks: Clocks, first: int, lanes: int, now: int) -> None:
    """Merge the lane clocks of some lanes of a warp."""
    leader = first + lowest_bit(lanes)
    merged = clocks.threads.at(leader).lane_clock
    for thread in range(leader + 1, first + WARP):
        if lanes >> thread - first & 1:
            lane_clock = clocks.threads.at(thread).lane_clock
            for lane in range(WARP):
                merged[lane] = max(merged[lane], lane_clock[lane])
    set_lanes(merged, 0, lanes, now)
    for thread in range(leader + 1, first + WARP):
        if lanes >> thread - first & 1:
            memmove(clocks.threads.at(thread).lane_clock.address, merged.address, 4 * WARP)


@out_of_line
def pool_lanes(clocks: Clocks, first: int, lanes: int) -> None:
    leader = first + lowest_bit(lanes)
    pooled = clocks.threads.at(leader).known
    for thread in range(leader + 1, first + WARP):
        if lanes >> thread - first & 1:
            add_all(clocks.timeline, pooled, clocks.threads.at(thread).known)
    for thread in range(leader + 1, first + WARP):
        if lanes >> thread - first & 1:
            replace(clocks.timeline, clocks.threads.at(thread).known, pooled)


def replace(timeline: Timeline, known: Words, others: Words) -> None:
    for slot in range(c.KNOWN):
        if known[slot] != others[slot]:
            v.drop(timeline, Clock(known[slot]))
            known[slot] = v.hold(Clock(others[slot])).address


def brought_to(clocks: Clocks, barrier: int) -> Words:
    clocks.has_brought = True
    return Words(clocks.brought.address + 8 * c.KNOWN * barrier)


@out_of_line
def sync_some_warps(clocks: Clocks, brought: Words, warps: int, waited: bool) -> None:
    """Follow a barrier that only part of the block takes, or an arrival at one."""
    timeline = clocks.timeline
    threads = Block(clocks.block).launch.threads
    for first in range(0, threads, WARP):
        if warps >> (first >> 5) & 1:
            sync_warp(clocks, first, ALL_LANES)
            add_all(timeline, brought, clocks.threads.at(first).known)
            brought[c.ACQUIRED] = export(clocks, Clock(brought[c.ACQUIRED]), first).address
    if waited:
        acquire_ticket(timeline, brought)
        for thread in range(threads + WARP - 1 & -WARP):
            if warps >> (thread >> 5) & 1:
                replace(timeline, clocks.threads.at(thread).known, brought)
        clocks.informed_warps |= warps
        forget(timeline, brought, c.KNOWN)
