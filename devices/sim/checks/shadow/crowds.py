"""Native: the earlier accesses to a cell, where two records are too few.

An item has a record and a mask of the lanes that made the same access at the same time.
"""

from lanewise.devices.sim.checks.shadow import state as c
from lanewise.devices.sim.checks.shadow.conflicts import is_race, need_order
from lanewise.devices.sim.checks.shadow.order import arena
from lanewise.devices.sim.checks.shadow.order.happens_before import EVERYONE, is_ordered
from lanewise.devices.sim.checks.shadow.order.turns import blocks_overlap, is_foreign, is_live
from lanewise.devices.sim.checks.shadow.state import Clocks, is_agreed, thread_of
from lanewise.devices.sim.native.intrinsics import lowest_bit, memmove, memset
from lanewise.devices.sim.native.structs import Struct, size_of
from lanewise.devices.sim.native.translate import out_of_line
from lanewise.devices.sim.runtime.state import WARP

# With these limits, memory does not grow with the number of threads. Past them, records are lost.
MOST_ITEMS = 1 << 12
MOST_BYTES = 1 << 27
_FIRST_ITEMS = 4


class Item(Struct):
    record: int
    lanes: int


class Crowd(arena.Entry):
    """`kinds` has a bit for each kind in it. All its writes precede the block `cleared`."""

    items: Item
    count: int
    room: int
    kinds: int
    cleared: int


def is_crowd(record: int) -> bool:
    return record & c.FLAVOR_BITS & ~c.PENDING_COPY == c.CROWD


def crowd_at(clocks: Clocks, place: int) -> Crowd:
    return Crowd(arena.find(clocks.timeline, place, arena.CROWD).address)


def begin_crowd(clocks: Clocks, place: int, is_needed: bool) -> Crowd:
    """Return an empty crowd for a cell, or null if the memory for crowds is used up."""
    timeline = clocks.timeline
    crowd = crowd_at(clocks, place)
    if not crowd and (is_needed or timeline.crowd_bytes < MOST_BYTES):
        crowd = Crowd(arena.find_or_add(timeline, place, arena.CROWD).address)
        timeline.crowd_bytes += arena.LINE
    if not crowd or not (crowd.room or resize(clocks, crowd, _FIRST_ITEMS)):
        return Crowd(0)
    crowd.count = 0
    crowd.kinds = 0
    crowd.cleared = 0
    return crowd


def resize(clocks: Clocks, crowd: Crowd, room: int) -> bool:
    timeline = clocks.timeline
    items = arena.take(timeline, room * size_of(Item))
    if items:
        memmove(items, crowd.items.address, crowd.count * size_of(Item))
        arena.give_back(timeline, crowd.items.address, crowd.room * size_of(Item))
        timeline.crowd_bytes += (room - crowd.room) * size_of(Item)
        crowd.items = Item(items)
        crowd.room = room
    return items != 0


def kind_number(record: int) -> int:
    return record // c.WRITES & 15 | record // c.PENDING_COPY << 4


@out_of_line
def admit(clocks: Clocks, crowd: Crowd, record: int, address: int) -> None:
    lane = 1 << (thread_of(record) & 31)
    crowd.kinds |= 1 << kind_number(record)
    if record & c.WRITES:
        crowd.cleared = 0
    if crowd.count and crowd.items.at(crowd.count - 1).record == record & ~c.LANE_BITS:
        crowd.items.at(crowd.count - 1).lanes |= lane
        return
    if crowd.count == crowd.room:
        make_room(clocks, crowd, record, address)
    crowd.items.at(crowd.count).record = record & ~c.LANE_BITS
    crowd.items.at(crowd.count).lanes = lane
    crowd.count += 1


def make_room(clocks: Clocks, crowd: Crowd, record: int, address: int) -> None:
    thin_out(clocks, crowd, record, address)
    if 2 * crowd.count <= crowd.room:
        return
    may_grow = crowd.room < MOST_ITEMS and (
        clocks.timeline.crowd_bytes < MOST_BYTES or is_agreed(record)
    )
    if not (may_grow and resize(clocks, crowd, 2 * crowd.room)):
        # The oldest and the newest stay.
        kept = crowd.room // 4
        newest = crowd.items.at(crowd.count - kept)
        memmove(crowd.items.at(kept).address, newest.address, kept * size_of(Item))
        crowd.count = 2 * kept


def thin_out(clocks: Clocks, crowd: Crowd, record: int, address: int) -> None:
    """Drop the items that cannot race with anything unless `record` or a later item does too."""
    later = clocks.later_lanes
    memset(later.address, 0, 4 * WARP)
    # A read is safe after any one of the stores that agree, so a later one stands for none.
    agrees = is_agreed(record)
    is_fresh = record >= clocks.barrier_floor and not is_foreign(clocks, record)
    are_alike = not clocks.checker.traits & c.ORDERS_BLOCKS
    are_alike = are_alike and not (agrees and blocks_overlap(clocks))
    has_foreign = False
    has_old = is_fresh and not agrees
    first = crowd.count
    for step in range(crowd.count):
        item = crowd.items.at(crowd.count - 1 - step)
        lanes = item.lanes if is_live(clocks, item.record, address) else 0
        if lanes and not (item.record ^ record) & c.KIND_BITS:
            if not is_foreign(clocks, item.record):
                if item.record < clocks.barrier_floor:
                    lanes = 0 if has_old else lanes
                    has_old = True
                elif not agrees:
                    lanes &= ~later[thread_of(item.record) >> 5]
                    later[thread_of(item.record) >> 5] |= lanes
            elif are_alike:
                lanes = 0 if has_foreign else lanes
                has_foreign = True
            elif is_fresh and not agrees and record < c.PENDING_COPY:
                lanes = 0 if precedes_all(clocks, item) else lanes
        if lanes:
            first -= 1
            crowd.items.at(first).record = item.record
            crowd.items.at(first).lanes = lanes
    crowd.count -= first
    memmove(crowd.items.address, crowd.items.at(first).address, crowd.count * size_of(Item))


def record_in(item: Item, lanes: int) -> int:
    return item.record | lowest_bit(lanes) << c.THREAD_SHIFT


def precedes_all(clocks: Clocks, item: Item) -> bool:
    lanes = item.lanes
    while lanes and is_ordered(clocks, EVERYONE, record_in(item, lanes)):
        lanes &= lanes - 1
    return not lanes


def may_race(crowd: Crowd, who: int) -> bool:
    kinds = crowd.kinds
    while kinds:
        number = lowest_bit(kinds)
        if need_order((number & 15) * c.WRITES | (number >> 4) * c.PENDING_COPY, who):
            return True
        kinds &= kinds - 1
    return False


@out_of_line
def racing_member(clocks: Clocks, place: int, who: int, address: int) -> int:
    """Return a record in a cell's crowd that races with an access, or 0."""
    crowd = crowd_at(clocks, place)
    if not may_race(crowd, who):
        return 0
    # Many threads may read what many have added up, and then one search serves their block.
    if who & c.KIND_BITS == c.PLAIN and (
        crowd.cleared == clocks.started or not search(clocks, crowd, EVERYONE, who, address)
    ):
        crowd.cleared = clocks.started
        return 0
    return search(clocks, crowd, thread_of(who), who, address)


@out_of_line
def search(clocks: Clocks, crowd: Crowd, thread: int, who: int, address: int) -> int:
    for step in range(crowd.count):
        item = crowd.items.at(crowd.count - 1 - step)
        matters = need_order(item.record, who) and is_live(clocks, item.record, address)
        lanes = item.lanes if matters else 0
        while lanes:
            if is_race(clocks, thread, record_in(item, lanes), who, crowd.place):
                return record_in(item, lanes)
            lanes &= lanes - 1
    return 0


@out_of_line
def follows_member(clocks: Clocks, place: int, kind: int, who: int) -> bool:
    """Say whether an access is ordered after some record of a kind in a cell's crowd."""
    crowd = crowd_at(clocks, place)
    thread = thread_of(who)
    own = 1 << (thread & 31)
    # The thread's own store is the usual one, and is quick to find.
    for step in range(crowd.count):
        item = crowd.items.at(crowd.count - 1 - step)
        if (
            item.lanes & own
            and item.record & (c.KIND_BITS | c.WARP_BITS) == kind | who & c.WARP_BITS
        ):
            if not is_foreign(clocks, item.record):
                return True
            break
    for index in range(crowd.count):
        item = crowd.items.at(index)
        lanes = item.lanes if item.record & c.KIND_BITS == kind else 0
        while lanes:
            if not is_race(clocks, thread, record_in(item, lanes), who, place):
                return True
            lanes &= lanes - 1
    return False
