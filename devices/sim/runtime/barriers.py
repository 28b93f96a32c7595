"""Native: lets threads go on from warp collectives, barriers and polling loops."""

from lanewise.devices.sim.native.intrinsics import (
    all_equal,
    bit_count,
    copy_lanes,
    lanes_equal,
    lowest_bit,
    set_lanes,
)
from lanewise.devices.sim.native.structs import U32s
from lanewise.devices.sim.native.translate import out_of_line
from lanewise.devices.sim.runtime import state as s
from lanewise.devices.sim.runtime.events import notify
from lanewise.devices.sim.runtime.failure import fail
from lanewise.devices.sim.runtime.state import ALL_LANES, STRIDE, WARP, Block


def lanes_with(block: Block, first: int, bits: int, value: int) -> int:
    """Return the lanes of a warp whose state, masked by `bits`, is `value`."""
    found = 0
    unseen = ALL_LANES
    while unseen:
        state = block.state[first + lowest_bit(unseen)]
        same = lanes_equal(block.state, first, state)
        if state & bits == value:
            found |= same
        unseen &= ~same
    return found


def release(block: Block, first: int, lanes: int) -> None:
    while lanes:
        state = block.state[first + lowest_bit(lanes)]
        same = lanes_equal(block.state, first, state) & lanes
        set_lanes(block.state, first, same, state & s.RESUME)
        lanes &= ~same


def release_yielded(block: Block) -> bool:
    anyone = 0
    for first in range(0, block.launch.threads, WARP):
        lanes = lanes_with(block, first, s.STATUS, s.YIELDED)
        if lanes & ~lanes_with(block, first, s.SELF_CONTAINED, s.SELF_CONTAINED):
            block.idle_rounds = 0
        release(block, first, lanes)
        anyone |= lanes
    return anyone != 0


def exchange(block: Block, first: int, lanes: int, members: int, state: int) -> None:
    """Show the lanes of a complete collective what each of them brought.

    `members` is its mask, which may also name lanes that have exited.
    """
    for word in range(state >> s.WORDS_SHIFT & s.MOST_WORDS):
        seen = U32s(block.seen.address + 4 * STRIDE * word)
        copy_lanes(seen, U32s(block.offered.address + 4 * STRIDE * word), first, lanes)
    set_lanes(block.group, first, lanes, lanes)
    if (state & ~s.STATUS) >> s.COLLECTIVE_SHIFT != s.WHOEVER:
        notify(block, s.WARP_SYNCED, first, members)


def is_converged(block: Block, state: int, operand: int) -> bool:
    """Say whether a block of whole warps waits in one place, with no thread exited."""
    threads = block.launch.threads
    if threads & WARP - 1 or block.gives_way:
        return False
    return all_equal(block.state, threads, state) and all_equal(block.operand, threads, operand)


def fill(array: U32s, threads: int, value: int) -> None:
    for first in range(0, threads, WARP):
        set_lanes(array, first, ALL_LANES, value)


def complete_converged(block: Block) -> bool:
    """Handle the usual case: all threads are at one full collective, or at one plain barrier."""
    state = block.state[0]
    if state & s.STATUS == s.AT_COLLECTIVE and is_converged(block, state, ALL_LANES):
        offered = block.offered
        block.offered = block.seen
        block.seen = offered
        fill(block.group, block.launch.threads, ALL_LANES)
        if block.launch.observer and (state & ~s.STATUS) >> s.COLLECTIVE_SHIFT != s.WHOEVER:
            for first in range(0, block.launch.threads, WARP):
                notify(block, s.WARP_SYNCED, first, ALL_LANES)
    elif state & ~(s.ALIGNED | s.RESUME) == s.AT_BARRIER and is_converged(block, state, 0):
        block.idle_rounds = 0
        notify(block, s.BLOCK_SYNCED, 0, 0)
    else:
        return False
    fill(block.state, block.launch.threads, state & s.RESUME)
    return True


def complete_collectives(block: Block, start: int, end: int) -> bool:
    """Complete the collectives that all their members have reached, in the warps of a range."""
    progressed = False
    for first in range(start & -WARP, end, WARP):
        state = block.state[first]
        together = lanes_equal(block.state, first, state)
        if together == ALL_LANES and state & s.STATUS != s.AT_COLLECTIVE:
            continue
        if together & lanes_equal(block.operand, first, ALL_LANES) == ALL_LANES:
            exchange(block, first, ALL_LANES, ALL_LANES, state)
            set_lanes(block.state, first, ALL_LANES, state & s.RESUME)
            progressed = True
        elif complete_divergent(block, first):
            progressed = True
    return progressed


@out_of_line
def complete_divergent(block: Block, first: int) -> bool:
    waiting = lanes_with(block, first, s.STATUS, s.AT_COLLECTIVE)
    # Lanes that have yet to read the last exchange must not have it overwritten.
    if not waiting or lanes_with(block, first, s.STATUS | s.RELEASED, s.RELEASED):
        return False
    live = ~lanes_equal(block.state, first, s.EXITED)
    progressed = False
    while waiting:
        thread = first + lowest_bit(waiting)
        state = block.state[thread]
        members = block.operand[thread]
        if (state & ~s.STATUS) >> s.COLLECTIVE_SHIFT == s.WHOEVER:
            present = lanes_equal(block.state, first, state)
            members = present
        else:
            present = lanes_with(block, first, ~s.RESUME, state & ~s.RESUME)
            present &= lanes_equal(block.operand, first, members)
        if present == members & live:
            exchange(block, first, present, members, state)
            release(block, first, present)
            progressed = True
        waiting &= ~present
    return progressed


def complete_plain_barrier(block: Block, state: int) -> bool:
    """Handle the usual case: every live thread is at one barrier that reduces nothing."""
    if state & (s.ARRIVE_ONLY | s.MOST_WORDS << s.WORDS_SHIFT):
        return False
    threads = block.launch.threads
    barrier = -1
    for first in range(0, threads, WARP):
        here = lanes_equal(block.state, first, state)
        if here and barrier < 0:
            barrier = block.operand[first + lowest_bit(here)]
        here &= lanes_equal(block.operand, first, barrier)
        if here | lanes_equal(block.state, first, s.EXITED) != ALL_LANES:
            return False
    if barrier >> s.COUNT_SHIFT or block.arrived[barrier & s.BARRIERS - 1]:
        return False
    notify(block, s.BLOCK_SYNCED, 0, 0)
    for first in range(0, threads, WARP):
        set_lanes(block.state, first, lanes_equal(block.state, first, state), state & s.RESUME)
    return True


@out_of_line
def complete_barriers(block: Block) -> bool:
    """Complete any barrier that enough warps have reached."""
    progressed = False
    for first in range(0, block.launch.threads, WARP):
        waiting = lanes_with(block, first, s.STATUS, s.AT_BARRIER)
        if waiting and complete_barrier(block, first + lowest_bit(waiting)):
            progressed = True
    return progressed


def complete_barrier(block: Block, thread: int) -> bool:
    """Count the warps at the barrier of `thread`. A warp is there when all its live lanes are."""
    barrier = block.operand[thread]
    if barrier == s.CLUSTER_BARRIER:
        return False
    number = barrier & s.BARRIERS - 1
    needed = (barrier >> s.COUNT_SHIFT) + WARP - 1 >> 5
    warps = block.launch.threads + WARP - 1 >> 5
    # To give no count is to give that of the whole block, and warps may do either.
    alias = barrier
    if needed == warps:
        alias = number
    elif not needed:
        alias = number | warps * WARP << s.COUNT_SHIFT
    progressed = False
    live_warps = 0
    waiting_warps = 0
    for first in range(0, block.launch.threads, WARP):
        live = ALL_LANES & ~lanes_equal(block.state, first, s.EXITED)
        here = lanes_with(block, first, s.STATUS, s.AT_BARRIER)
        operands = block.operand
        here &= lanes_equal(operands, first, barrier) | lanes_equal(operands, first, alias)
        warp = 1 << (first >> 5)
        if not live:
            continue
        live_warps |= warp
        counted = waiting_warps | block.arrived[number]
        if here != live or counted & warp or (needed and bit_count(counted) >= needed):
            continue
        if report_split_warp(block, first, here):
            return True
        if block.state[first + lowest_bit(here)] & s.ARRIVE_ONLY:
            block.arrived[number] |= warp
            notify(block, s.WARPS_ARRIVED, number, warp)
            release(block, first, here)
            progressed = True
        else:
            waiting_warps |= warp
    counted = waiting_warps | block.arrived[number]
    if live_warps & ~counted and not (needed and bit_count(counted) >= needed):
        return progressed
    # Exited warps make up a count only if it is that of the whole block.
    if bit_count(counted) < needed and needed != warps:
        return progressed
    block.arrived[number] = 0
    # A warp that has exited comes before the others only if the barrier had to wait for that.
    if counted == waiting_warps and waiting_warps == live_warps and (not needed or needed == warps):
        notify(block, s.BLOCK_SYNCED, 0, 0)
    else:
        notify(block, s.WARPS_SYNCED, number, waiting_warps)
    open_barrier(block, waiting_warps)
    return True


def report_split_warp(block: Block, first: int, lanes: int) -> bool:
    """Fail if the lanes of a warp wait at different instructions, and one of those is `.aligned`.

    Whole warps may differ: a card counts the warps that arrive, wherever they come from.
    """
    thread = first + lowest_bit(lanes)
    others = lanes & ~lanes_equal(block.state, first, block.state[thread])
    if not others or not lanes & lanes_with(block, first, s.ALIGNED, s.ALIGNED):
        return False
    fail(block, s.SPLIT_BARRIER, thread, first + lowest_bit(others))
    return True


def open_barrier(block: Block, warps: int) -> None:
    """Release `warps`. PTX leaves it unpredictable what happens if only some of them reduce."""
    count = 0
    votes = 0
    leader = 0
    for thread in range(block.launch.threads):
        state = block.state[thread]
        if not warps >> (thread >> 5) & 1 or state == s.EXITED:
            continue
        if not count:
            leader = thread
        if (state ^ block.state[leader]) >> s.WORDS_SHIFT & s.MOST_WORDS:
            fail(block, s.MIXED_BARRIER, leader, thread)
            return
        count += 1
        votes += block.offered[thread] != 0
    for first in range(0, block.launch.threads, WARP):
        if warps >> (first >> 5) & 1:
            lanes = lanes_with(block, first, s.STATUS, s.AT_BARRIER)
            set_lanes(block.group, first, lanes, count)
            set_lanes(block.votes, first, lanes, votes)
            release(block, first, lanes)
