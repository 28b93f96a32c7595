"""Native: whether two accesses to one cell are a race.

Throughout, `who` is the record of the access that is being made, and `place` is its cell.
"""

from lanewise.devices.sim.checks.shadow import state as c
from lanewise.devices.sim.checks.shadow.order.happens_before import (
    has_ended,
    is_observed,
    is_ordered,
    seen_time,
)
from lanewise.devices.sim.checks.shadow.order.pending_copies import has_landed
from lanewise.devices.sim.checks.shadow.order.relatives import follows_grid
from lanewise.devices.sim.checks.shadow.order.turns import blame, block_of, is_live, scope_to
from lanewise.devices.sim.checks.shadow.state import (
    Clocks,
    is_strong,
    is_volatile,
    thread_of,
    time_of,
)
from lanewise.devices.sim.native.translate import out_of_line


def scope_of(record: int) -> int:
    if record & c.FLAVOR_BITS == c.STRONG_IN_BLOCK:
        return c.BLOCK
    return c.CLUSTER if record & c.FLAVOR_BITS == c.STRONG_IN_CLUSTER else c.DEVICE


def need_order(earlier: int, who: int) -> bool:
    """Say whether accesses of two kinds can be a race."""
    if not is_strong(earlier) or not is_strong(who):
        return (earlier | who) & c.WRITES != 0
    if is_volatile(earlier) and is_volatile(who):
        return (earlier ^ who) & c.WRITES != 0
    return (earlier | who) & c.WRITES != 0 and min(scope_of(earlier), scope_of(who)) != c.DEVICE


def conflicts(clocks: Clocks, earlier: int, who: int, place: int, address: int) -> bool:
    if not is_live(clocks, earlier, address) or not need_order(earlier, who):
        return False
    return is_race(clocks, thread_of(who), earlier, who, place)


@out_of_line
def is_race(clocks: Clocks, thread: int, earlier: int, who: int, place: int) -> bool:
    """Say whether two accesses that `need_order` lack it."""
    time = time_of(earlier)
    if time < clocks.checker.start and follows_grid(clocks.checker.lineage, time):
        return False
    if earlier & c.PENDING_COPY:
        # At the edge of a tensor, one TMA store writes a cell's bytes one by one.
        if earlier == who and who & c.FLAVOR_BITS == c.BULK_IN_GROUP:
            return False
        return not has_landed(clocks, thread, earlier)
    if is_ordered(clocks, thread, earlier):
        return False
    if is_strong(earlier):
        narrowest = min(scope_of(earlier), scope_of(who))
        if is_strong(who) and narrowest != c.DEVICE and scope_to(clocks, earlier) <= narrowest:
            return False
        is_apart = is_strong(who) and narrowest != c.DEVICE
        if earlier & c.WRITES and not is_apart and time <= seen_time(clocks, thread, place):
            return False
    if not earlier & c.WRITES and has_ended(clocks, thread, earlier):
        return False
    # A volatile access is neither cached nor moved, so CUDA's guide puts no fence before it.
    return not (is_volatile(who) and is_observed(clocks, thread, earlier))


@out_of_line
def report(clocks: Clocks, record: int, other: int, address: int) -> bool:
    """Say whether this is the launch's first failure."""
    if not blame(clocks, c.RACE, thread_of(record)):
        return False
    checker = clocks.checker
    checker.record = record
    checker.other = other
    checker.other_block = block_of(clocks, other)
    checker.target = address
    checker.lacks_acquire = is_observed(clocks, thread_of(record), other)
    checker.lacks_proxy_fence = False
    return True
