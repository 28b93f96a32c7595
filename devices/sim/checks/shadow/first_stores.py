"""Native: whether a flag in shared memory has surely been given a value before it is read.

The load of a flag, like an atomic, needs no order with a strong store. But shared memory starts as
garbage, so it must come after the block's first store to that word.
"""

from lanewise.devices.sim.checks.shadow.conflicts import report
from lanewise.devices.sim.checks.shadow.order import arena
from lanewise.devices.sim.checks.shadow.order.happens_before import is_observed, is_ordered
from lanewise.devices.sim.checks.shadow.order.turns import is_private
from lanewise.devices.sim.checks.shadow.state import Clocks, thread_of
from lanewise.devices.sim.native.structs import Words
from lanewise.devices.sim.native.translate import out_of_line


class FirstStore(arena.Entry):
    """`record` is 0 once a second thread has stored too, since coming after either would do."""

    record: int


@out_of_line
def note_store(clocks: Clocks, place: int, who: int, address: int) -> None:
    """Follow a strong store that is about to replace the cell's last write."""
    if not is_private(clocks, address):
        return
    last = Words(place)[0]
    if last < clocks.start_floor:
        first = FirstStore(arena.find_or_add(clocks.timeline, place, arena.FIRST_STORE).address)
        if first:
            first.record = clocks.stamp | who
    elif last >= clocks.barrier_floor:
        first = FirstStore(arena.find(clocks.timeline, place, arena.FIRST_STORE).address)
        if first and thread_of(first.record) != thread_of(who):
            first.record = 0


def check_initialized(clocks: Clocks, place: int, who: int, address: int) -> None:
    if Words(place)[0] >= clocks.barrier_floor and is_private(clocks, address):
        first = FirstStore(arena.find(clocks.timeline, place, arena.FIRST_STORE).address)
        is_recent = first and first.record >= clocks.barrier_floor
        if is_recent and not follows(clocks, thread_of(who), first.record):
            report(clocks, who, first.record, address)


def follows(clocks: Clocks, thread: int, store: int) -> bool:
    """A strong access is not moved ahead of a flag that told of the store, and needs no fence."""
    return is_ordered(clocks, thread, store) or is_observed(clocks, thread, store)
