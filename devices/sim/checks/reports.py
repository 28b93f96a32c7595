"""Writes the messages for what the optional checks find."""

from typing import TYPE_CHECKING, Any

from lanewise.devices.sim.checks import stream_overlap
from lanewise.devices.sim.checks.shadow import state as c
from lanewise.devices.sim.checks.shadow.order.turns import is_shared
from lanewise.devices.sim.checks.shadow.state import Checker
from lanewise.devices.sim.machine.findings import (
    VERBS,
    Finding,
    ProgramEntry,
    coordinates,
    other_place,
    thread_name,
)
from lanewise.devices.sim.machine.places import Place, locate
from lanewise.devices.sim.runtime import addresses
from lanewise.devices.sim.runtime.artifacts import Site
from lanewise.devices.sim.runtime.state import Launch

if TYPE_CHECKING:
    from lanewise.devices.sim.launch import KernelLaunch

_BAD_VISITS = {
    c.BEFORE_START: "that block may not have started yet; call cluster.sync() before this access",
    c.AFTER_EXIT: "that block may have exited by then; call cluster.sync() before any block exits",
}
# By whether both threads are of one block.
_REMEDIES_IN_TRITON = {
    True: "put tl.debug_barrier() between them",
    False: "give each program a place of its own, or use atomics or two launches",
}
_ACQUIRE_IN_TRITON = 'the atomic that it waited on orders them only with sem="acquire" or "acq_rel"'


def _place(launch: "KernelLaunch", site: Site, address: int) -> Place:
    space = "shared" if is_shared(address) else "global"
    place = locate(launch, site._replace(space=space, root=None), address)
    assert place is not None
    return place


def race(launch: "KernelLaunch", native: Launch, checker: Checker) -> Finding:
    sites, config = launch.loaded.kernel.sites, launch.config
    site = sites[checker.record % c.SITES]
    place = _place(launch, site, checker.target)
    if checker.bad_visit:
        access = f"{VERBS[site.action]} offset {place.offset} of {place.what}"
        problem = f"{access}, but {_BAD_VISITS[checker.bad_visit]}"
        return Finding(site._replace(kind="race"), problem, place.details())
    if checker.other_block < 0:
        return _race_with_relative(launch, checker, site, place)
    other = sites[checker.other % c.SITES]
    thread = coordinates(c.thread_of(checker.other), config.block)
    block = coordinates(checker.other_block, config.grid)
    same_block = checker.other_block == native.failed_block
    who = thread_name(entry := launch.function.entry, thread, None if same_block else block)
    remedy = _race_remedy(native, checker, site, other)
    if checker.lacks_proxy_fence:
        remedy = (
            "a bulk copy or a wgmma sees a thread's store only after a proxy fence, so put "
            "fence.proxy.async after the store and before the barrier"
        )
    elif isinstance(entry, ProgramEntry) and not is_shared(checker.target):
        remedy = _ACQUIRE_IN_TRITON if checker.lacks_acquire else _REMEDIES_IN_TRITON[same_block]
    problem = (
        f"{VERBS[site.action]} offset {place.offset} of {place.what}, which {who} "
        f"{VERBS[other.action]} at {other.file}:{other.line}, and nothing orders the two; {remedy}"
    )
    details = {
        **place.details(),
        **other_place(other),
        "other_thread": thread,
        "other_block": block,
    }
    return Finding(site._replace(kind="race"), problem, details)


def _race_with_relative(
    launch: "KernelLaunch", checker: Checker, site: Site, place: Place
) -> Finding:
    assert launch.grid is not None
    assert launch.grid.family.shadows is not None
    time = c.time_of(checker.other)
    ran = next(ran for ran in launch.grid.family.shadows.grids if time <= ran.lineage.end)
    other = ran.sites[checker.other % c.SITES]
    thread = coordinates(c.thread_of(checker.other), ran.block)
    ancestor = checker.lineage.parent
    while ancestor.address not in (0, ran.lineage.address):
        ancestor = ancestor.parent
    remedy = "launch the two kernels into one stream, or order their streams with an event"
    if ancestor.address:
        remedy = (
            "a child may run at any time after its launch, so prepare its data before the launch "
            "and a barrier, and use its results in a kernel launched into cudaStreamTailLaunch"
        )
    problem = (
        f"{VERBS[site.action]} offset {place.offset} of {place.what}, which thread {thread} of "
        f"{'its ancestor' if ancestor.address else 'the earlier child'} {ran.name} "
        f"{VERBS[other.action]} at {other.file}:{other.line}, and nothing orders the two; {remedy}"
    )
    details = {"other_thread": thread, "other_kernel": ran.name}
    return Finding(
        site._replace(kind="race"), problem, place.details() | other_place(other) | details
    )


def _race_remedy(native: Launch, checker: Checker, site: Site, other: Site) -> str:
    flavors = {record & c.FLAVOR_BITS for record in (checker.record, checker.other)}
    same_block = checker.other_block == native.failed_block
    records = checker.record, checker.other
    if checker.other & c.FLAVOR_BITS == c.PRODUCT:
        return "run wgmma.wait_group first, and then tell the writer by a barrier or an mbarrier"
    if checker.other & c.PENDING_COPY:
        return "wait for the asynchronous copy, and meet at a barrier if another thread made it"
    if checker.lacks_acquire:
        fence = "__threadfence_block()" if same_block else "__threadfence()"
        return f"the flag that it read orders them only with an acquire, so put {fence} after that"
    if not same_block and c.STRONG_IN_BLOCK in flavors:
        return "an atomic of block scope is not atomic between blocks, so use device scope"
    if not same_block and is_shared(checker.target):
        return "put cluster.sync() between them, or use atomics"
    if c.STRONG_IN_CLUSTER in flavors and all(map(c.is_strong, records)):
        return "an atomic of cluster scope is not atomic between clusters, so use device scope"
    if same_block and all(map(c.is_volatile, records)):
        if (checker.record ^ checker.other) & c.WARP_BITS:
            return "volatile orders nothing, so put a barrier between them"
        return "a warp does not run in lock step, so put __syncwarp() between them, or shuffle"
    if site.action == other.action == "write" and site.line == other.line:
        return "give each thread a place of its own, or use an atomic"
    if same_block:
        return "put a barrier between them, or use atomics"
    return "use atomics, a fence before the flag that the other block awaits, or two launches"


def marked_address(mark: int) -> int:
    place = mark % c.MARK_GLOBAL >> c.MARK_PLACE_SHIFT
    number, offset = divmod(place, 1 << c.MARK_OFFSET_BITS)
    return addresses.global_address(number) + offset if mark & c.MARK_GLOBAL else place


def _unwritten_source(launch: "KernelLaunch", read: Site, mark: int) -> tuple[str, dict[str, Any]]:
    """Return where a marked value comes from, in words and as a fault's details."""
    address = marked_address(mark)
    if mark & (c.MARK_GLOBAL | c.MARK_LOCAL) != c.MARK_LOCAL:
        place = _place(launch, read, address)
        if place.offset + 1 < 1 << c.MARK_OFFSET_BITS:
            return f"offset {place.offset} of {place.what}", place.details()
        unknown = {"offset": None, "element": None}
        return f"beyond offset {place.offset} of {place.what}", place.details() | unknown
    address -= c.MARK_LOCAL >> c.MARK_PLACE_SHIFT
    if read.action == c.UNSET:
        return "an unset variable", {"array": None}
    if read.action == c.SHUFFLE:
        absent = f"lane {address}, which has exited or is not in the shuffle's mask"
        return absent, {"array": None, "lane": address}
    local = locate(launch, read._replace(space="local"), address | 1 << addresses.LOCAL_TAG_SHIFT)
    if local is None:
        return "a function's parameter or result", {"array": None}
    return f"offset {local.offset} of {local.what}", local.details()


def unwritten_value(launch: "KernelLaunch", checker: Checker) -> Finding:
    sites = launch.loaded.kernel.sites
    read, use = sites[(checker.mark >> c.MARK_SITE_SHIFT) % c.SITES], sites[checker.use_site]
    source, details = _unwritten_source(launch, read, checker.mark)
    problem = f"gets a value that nothing wrote from {source}, and {use.action}"
    if (use.file, use.line) != (read.file, read.line):
        problem += f" at {use.file}:{use.line}"
    remedy = "use it only if that lane takes part" if "lane" in details else "write it first"
    return Finding(read._replace(kind="init"), f"{problem}; {remedy}", details | other_place(use))


def stream_conflict(checker: Checker, site: Site, place: Place) -> Finding:
    name, other = stream_overlap.author_of(checker.other)
    did = f"{VERBS[other.action]} at {other.file}:{other.line}" if other else "touches"
    problem = (
        f"{VERBS[site.action]} offset {place.offset} of {place.what}, which {name} {did} on "
        "another stream; order them with later_stream.wait(earlier_stream.record())"
    )
    details = {**place.details(), **(other_place(other) if other else {}), "other_kernel": name}
    return Finding(site._replace(kind="stream"), problem, details)


def kernel_stream_conflict(launch: "KernelLaunch", checker: Checker) -> Finding:
    assert launch.stream_work is not None
    site = launch.stream_work.described.sites[(checker.record >> c.STREAM_SITE_SHIFT) % c.SITES]
    return stream_conflict(checker, site, _place(launch, site, checker.target))
