"""Native: checks an access against its cells, and records it there.

Kernels handle the usual cases inline (see `probes`), and call here for the rest. `who` is an
access's record without its time, `first` is its first cell, and `role` says how it orders others.
"""

from lanewise.devices.sim.checks.shadow import crowds, first_stores, proxies
from lanewise.devices.sim.checks.shadow import state as c
from lanewise.devices.sim.checks.shadow.claims import claim
from lanewise.devices.sim.checks.shadow.conflicts import conflicts, report
from lanewise.devices.sim.checks.shadow.crowds import is_crowd
from lanewise.devices.sim.checks.shadow.histories import (
    is_deferred,
    plane_of,
    remember,
    set_history,
)
from lanewise.devices.sim.checks.shadow.order import flags, mbarriers
from lanewise.devices.sim.checks.shadow.order.happens_before import EVERYONE, is_ordered
from lanewise.devices.sim.checks.shadow.order.pending_copies import has_landed
from lanewise.devices.sim.checks.shadow.order.turns import floor_of, is_live, is_private
from lanewise.devices.sim.checks.shadow.state import (
    Clocks,
    is_agreed,
    is_strong,
    is_volatile,
    thread_of,
)
from lanewise.devices.sim.native.structs import U8s, U32s, Words
from lanewise.devices.sim.native.translate import out_of_line

_ATOMIC = c.STRONG | c.WRITES


def racing_write(clocks: Clocks, place: int, plane: int, who: int, address: int) -> int:
    """Return a write that a read races with, or 0."""
    if Words(place)[0] < floor_of(clocks, address):
        return 0
    return find_racing_write(clocks, place, plane, who, address)


@out_of_line
def find_racing_write(clocks: Clocks, place: int, plane: int, who: int, address: int) -> int:
    write = Words(place)[0]
    # Once every thread is past a copy, an old write in its place keeps later reads from here.
    is_copy = write & c.PENDING_COPY and is_private(clocks, address)
    if is_copy and (not is_live(clocks, write, address) or has_landed(clocks, EVERYONE, write)):
        Words(place)[0] = clocks.barrier_floor - 1
        return 0
    if conflicts(clocks, write, who, place, address):
        is_safe = is_agreed(write) and follows_agreement(clocks, place, plane, who, address)
        return 0 if is_safe else write
    if is_strong(write) and not is_agreed(write):
        return racing_history(clocks, place, plane, who, address)
    return 0


def follows_agreement(clocks: Clocks, place: int, plane: int, who: int, address: int) -> bool:
    """Say whether one of the earlier stores of the cell's value happens before a read."""
    kind = Words(place)[0] & c.KIND_BITS
    if is_crowd(Words(place)[plane]) and is_live(clocks, Words(place)[plane], address):
        return crowds.follows_member(clocks, place, kind, who)
    for index in range(plane, 3 * plane, plane):
        store = Words(place)[index]
        agrees = store & c.KIND_BITS == kind and is_live(clocks, store, address)
        if agrees and not conflicts(clocks, store, who, place, address):
            return True
    return False


def racing_history(clocks: Clocks, place: int, plane: int, who: int, address: int) -> int:
    """Return a record in a cell's history that an access races with, or 0."""
    last = Words(place)[plane]
    if is_crowd(last):
        is_there = is_live(clocks, last, address)
        return crowds.racing_member(clocks, place, who, address) if is_there else 0
    for index in range(plane, 3 * plane, plane):
        earlier = Words(place)[index]
        if conflicts(clocks, earlier, who, place, address):
            if not is_deferred(earlier):
                return earlier
            entry = clocks.checker.deferred.at(earlier % c.DEFERRED_READS)
            is_same = entry.record >> c.THREAD_SHIFT == earlier >> c.THREAD_SHIFT
            if entry.number and is_same and address & -16 == entry.target & -16:
                entry.conflict = who
    return 0


def read_cells(clocks: Clocks, first: int, who: int, address: int, count: int) -> None:
    claim(clocks, first, address)
    plane = plane_of(clocks, address)
    for place in range(first, first + 8 * count, 8):
        write = racing_write(clocks, place, plane, who, address)
        if write:
            report(clocks, who, write, address)
        remember(clocks, place, plane, clocks.stamp | who, address)


def read_by_proxy(clocks: Clocks, first: int, who: int, address: int, count: int) -> None:
    """Check a read by `wgmma` or by a bulk copy."""
    read_cells(clocks, first, who, address, count)
    proxies.check_fenced(clocks, first, who, address, count)


def read_flag(clocks: Clocks, first: int, who: int, address: int, count: int, role: int) -> None:
    """Check a read that may order its thread after others."""
    if role & c.NEEDS_INITIAL_VALUE:
        first_stores.check_initialized(clocks, first, who, address)
    if role & c.ON_MBARRIER:
        mbarriers.await_phase(clocks, first, thread_of(who))
    elif not is_volatile(who):
        flags.learn(clocks, first, count, thread_of(who), address, role)
    read_cells(clocks, first, who, address, count)
    # That it has seen a store is no excuse for a volatile load of data.
    if is_volatile(who):
        flags.learn(clocks, first, count, thread_of(who), address, role)


def store_cells(
    clocks: Clocks,
    first: int,
    who: int,
    address: int,
    count: int,
    role: int,
    data: int,
    size: int,
    value: int,
) -> None:
    """Check the store of a `value` of up to 8 bytes at `data`, and make it.

    Other lanes of the same vector then find the value there, as if they ran later.
    """
    claim(clocks, first, address)
    unchanged = True
    if size == 4:
        unchanged = U32s(data)[0] == value
        U32s(data)[0] = value
    for index in range(0 if size == 4 else size):
        byte = value >> 8 * index & 255
        unchanged &= U8s(data)[index] == byte
        U8s(data)[index] = byte
    if role & c.STORES_REPLICAS:
        unchanged |= Words(first)[0] % c.SITES == who % c.SITES
    check_write(clocks, first, who, address, count, role, unchanged)


def update_cells(clocks: Clocks, first: int, who: int, address: int, count: int, role: int) -> None:
    """Check an atomic that orders nothing. Whether it is a cell's first is hard to predict."""
    if count == 1 and is_private(clocks, address):
        plane = clocks.checker.shared_plane_bytes >> 3
        write = Words(first)[0]
        is_alike = (write < clocks.barrier_floor) | ((write ^ who) & c.KIND_BITS == 0)
        if is_alike & (Words(first)[plane] < clocks.barrier_floor):
            Words(first)[plane] = write
            Words(first)[0] = clocks.stamp | who
            return
    write_cells(clocks, first, who, address, count, role)


@out_of_line
def write_cells(clocks: Clocks, first: int, who: int, address: int, count: int, role: int) -> None:
    """Check any other write. One call does both halves of an atomic, so lanes take turns."""
    claim(clocks, first, address)
    if role & c.NEEDS_INITIAL_VALUE:
        first_stores.check_initialized(clocks, first, who, address)
    if role & c.LEARNS:
        flags.learn(clocks, first, count, thread_of(who), address, role)
    check_write(clocks, first, who, address, count, role, False)
    if role & c.ON_MBARRIER:
        mbarriers.arrive(clocks, first, thread_of(who), role)


def check_write(
    clocks: Clocks, first: int, who: int, address: int, count: int, role: int, unchanged: bool
) -> None:
    last = Words(first)[0]
    plane = plane_of(clocks, address)
    floor = floor_of(clocks, address)
    for place in range(first, first + 8 * count, 8):
        record = clocks.stamp | who
        if role & c.INITIALIZES:
            first_stores.note_store(clocks, place, who, address)
        if max(Words(place)[0], Words(place)[plane]) < floor:
            Words(place)[0] = record
        elif has_only_atomics(place, plane, who, floor):
            remember(clocks, place, plane, Words(place)[0], address)
            Words(place)[0] = record
        else:
            overwrite(clocks, place, plane, record, address, unchanged)
    if role & c.ENDS_READS or (role & c.SIGNALS and clocks.checker.traits & c.ALL_SCOPES):
        flags.signal(clocks, first, last, thread_of(who), address, role)


def has_only_atomics(place: int, plane: int, who: int, floor: int) -> bool:
    """Say whether an access and all that a cell remembers are atomics of the device's scope."""
    others = who ^ _ATOMIC | Words(place)[0] ^ _ATOMIC
    for index in range(plane, 3 * plane, plane):
        others |= Words(place)[index] ^ _ATOMIC if Words(place)[index] >= floor else 0
    return Words(place)[0] >= floor and not others & c.KIND_BITS


@out_of_line
def overwrite(
    clocks: Clocks, place: int, plane: int, record: int, address: int, unchanged: bool
) -> None:
    last = Words(place)[0] if is_live(clocks, Words(place)[0], address) else 0
    clash = conflicts(clocks, last, record, place, address)
    if unchanged and last and last < c.PENDING_COPY and (clash or agree(clocks, last, record)):
        flavor = c.AGREED_VOLATILE if is_strong(last) and is_strong(record) else c.AGREED
        remember(clocks, place, plane, last & ~c.FLAVOR_BITS | flavor, address)
        Words(place)[0] = record & ~c.FLAVOR_BITS | flavor
        return
    other = last if clash else racing_history(clocks, place, plane, record, address)
    if other:
        report(clocks, record, other, address)
    if not is_strong(record):
        set_history(place, plane, 0, 0)
    elif last and last < c.PENDING_COPY:
        remember(clocks, place, plane, last, address)
    Words(place)[0] = record


def agree(clocks: Clocks, last: int, record: int) -> bool:
    """Say whether a store of the same value, which is no race, joins `last` and does not end it."""
    if is_volatile(last) and is_volatile(record):
        return is_agreed(last) or not is_ordered(clocks, thread_of(record), last)
    return last & c.FLAVOR_BITS == c.AGREED and record & c.FLAVOR_BITS == c.PLAIN
