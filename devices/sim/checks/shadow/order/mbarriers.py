"""Native: what the phases of an mbarrier order."""

from lanewise.devices.sim.checks.shadow import state as c
from lanewise.devices.sim.checks.shadow.order import arena, pending_copies
from lanewise.devices.sim.checks.shadow.order import vector_clocks as v
from lanewise.devices.sim.checks.shadow.order.happens_before import (
    COPIES,
    add,
    cell_key,
    export,
    to_inform,
    warp_key,
    with_slot,
)
from lanewise.devices.sim.checks.shadow.order.turns import tick
from lanewise.devices.sim.checks.shadow.order.vector_clocks import Clock
from lanewise.devices.sim.checks.shadow.state import Clocks
from lanewise.devices.sim.native.translate import out_of_line


class Phases(arena.Entry):
    """What all arrivals have released; and the same when the last phase ended, at `end`."""

    arrived: Clock
    ended: Clock
    end: int
    last_use: int


def phases_of(clocks: Clocks, place: int) -> Phases:
    phases = Phases(arena.find_or_add(clocks.timeline, place, arena.MBARRIER).address)
    if phases:
        if phases.last_use < clocks.started:
            v.drop(clocks.timeline, phases.arrived)
            v.drop(clocks.timeline, phases.ended)
            phases.arrived = Clock(0)
            phases.ended = Clock(0)
        phases.last_use = clocks.checker.now
    return phases


@out_of_line
def arrive(clocks: Clocks, place: int, thread: int, role: int) -> None:
    """Follow a change of the counts. Scopes are ignored: remote arrivals commonly name none."""
    phases = phases_of(clocks, place)
    if not phases:
        return
    if role & c.AWAITS_BULK:
        pending_copies.record_bulk_copy(clocks, place)
    if role & c.AWAITS_COPIES:
        key = warp_key(clocks.started, COPIES, thread)
        phases.arrived = v.with_time(
            clocks.timeline, phases.arrived, key, thread & 31, tick(clocks)
        )
    if role & c.RELEASES:
        phases.arrived = export(clocks, phases.arrived, thread)
    else:
        for scope in range(c.SCOPES):
            phases.arrived = with_slot(clocks, phases.arrived, thread, c.RELEASED + scope)


def end_phase(clocks: Clocks, place: int, count: int) -> None:
    timeline = clocks.timeline
    phases = phases_of(clocks, place)
    if phases:
        phases.end = clocks.checker.now
        for cell in range(place, place + 8 * count, 8):
            phases.arrived = v.with_time(timeline, phases.arrived, cell_key(cell), 0, phases.end)
        v.drop(timeline, phases.ended)
        phases.ended = v.hold(phases.arrived)
        tick(clocks)


@out_of_line
def await_phase(clocks: Clocks, place: int, thread: int) -> None:
    """Order a thread after the last phase, but not after arrivals for the next."""
    phases = phases_of(clocks, place)
    if phases and phases.ended:
        clocks.heard = max(clocks.heard, phases.end)
        add(clocks.timeline, to_inform(clocks, thread), c.ACQUIRED, phases.ended)
