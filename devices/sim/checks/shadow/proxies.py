"""Native: whether `wgmma` or a bulk copy can see what a thread has stored.

They reach memory through the async proxy. So the store must be followed by a `fence.proxy.async`,
and the fence by their read. The fence may be the writer's, or that of any thread in between.
"""

from lanewise.devices.sim.checks.shadow import state as c
from lanewise.devices.sim.checks.shadow.conflicts import report
from lanewise.devices.sim.checks.shadow.order.happens_before import (
    FENCED,
    FENCED_FOR_OTHERS,
    add_time,
    known_time,
    to_inform,
    warp_key,
)
from lanewise.devices.sim.checks.shadow.order.turns import is_shared, maker_of, tick
from lanewise.devices.sim.checks.shadow.state import Clocks, is_strong, thread_of, time_of
from lanewise.devices.sim.native.structs import Words
from lanewise.devices.sim.runtime.state import WARP


def fence_proxy(clocks: Clocks, thread: int) -> None:
    """Cover the thread's own stores, and all from before it may last have heard from another."""
    own = clocks.threads.at(thread)
    known = to_inform(clocks, thread)
    add_time(
        clocks.timeline, known, warp_key(clocks.started, FENCED, thread), thread & 31, tick(clocks)
    )
    met = max(clocks.barrier_floor >> c.TIME_SHIFT, clocks.warp_times[thread >> 5])
    met = max(met, clocks.heard + 1)
    for lane in range(WARP):
        met = max(met, own.lane_clock[lane])
    add_time(clocks.timeline, known, warp_key(0, FENCED_FOR_OTHERS, 0), 0, met)


def check_fenced(clocks: Clocks, first: int, who: int, address: int, count: int) -> None:
    """Check an asynchronous read, whose races have been looked for."""
    start = clocks.checker.start << c.TIME_SHIFT
    oldest = clocks.start_floor if is_shared(address) else start
    last = 0
    for index in range(count):
        write = Words(first)[index]
        # A strong write may be a bulk reduction, which is itself in the async proxy.
        if write != last and write >= oldest and write < c.PENDING_COPY and not is_strong(write):
            last = write
            if not is_fenced(clocks, thread_of(who), write) and report(clocks, who, write, address):
                clocks.checker.lacks_proxy_fence = True


def is_fenced(clocks: Clocks, thread: int, write: int) -> bool:
    time = time_of(write)
    if time < known_time(clocks, thread, c.ACQUIRED, warp_key(0, FENCED_FOR_OTHERS, 0), 0):
        return True
    key = warp_key(maker_of(clocks, write), FENCED, thread_of(write))
    return time < known_time(clocks, thread, c.ACQUIRED, key, thread_of(write) & 31)
