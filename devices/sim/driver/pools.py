"""The pools of stream-ordered allocation, and the hints about managed memory.

Neither changes where bytes are. A pool only keeps count, and a hint is only checked.
"""

import enum
import os

from lanewise.devices.sim.driver import devices, memory, sharing, streams
from lanewise.devices.sim.driver.calls import Handles, call
from lanewise.devices.sim.driver.errors import DriverError, Status
from lanewise.devices.sim.machine.memory import SimMemory

_PINNED = _ON_DEVICE = 1
_HOST = -1
_FILE_DESCRIPTOR = 1
_READ_WRITE = 3
# The identity of a pool takes the spare end of an IPC handle.
_IDENTITY_BYTES = 16
# Pools grow in steps of this many bytes, as CuPy has seen those of a card do.
_GROWTH = 32 << 20
_ADVICE = range(1, 7)
# Setting and unsetting "read mostly", and unsetting the preferred location, ignore the device.
_ADVICE_FOR_NO_DEVICE = (1, 2, 4)


class Attribute(enum.IntEnum):
    """CUmemPool_attribute."""

    REUSE_FOLLOW_EVENT_DEPENDENCIES = 1
    REUSE_ALLOW_OPPORTUNISTIC = 2
    REUSE_ALLOW_INTERNAL_DEPENDENCIES = 3
    RELEASE_THRESHOLD = 4
    RESERVED_MEM_CURRENT = 5
    RESERVED_MEM_HIGH = 6
    USED_MEM_CURRENT = 7
    USED_MEM_HIGH = 8


class Pool:
    def __init__(self, ordinal: int, handle_types: int = 0) -> None:
        self.ordinal, self.handle_types = ordinal, handle_types
        self.access = {ordinal: _READ_WRITE}
        self.blocks: list[SimMemory] = []
        self.values = {each: int(each < Attribute.RELEASE_THRESHOLD) for each in Attribute}
        self.identity = os.urandom(_IDENTITY_BYTES)
        """The same in each process that has imported the pool."""
        self.handle = pools.add(self)

    def count(self, kept: int | None = None) -> None:
        """Bring the figures up to date. With `kept`, give up the unused bytes beyond that many."""
        self.blocks = [block for block in self.blocks if not block.is_closed]
        values, used = self.values, sum(block.nbytes for block in self.blocks)
        reserved = values[Attribute.RESERVED_MEM_CURRENT]
        reserved = max(used + -used % _GROWTH, reserved if kept is None else min(reserved, kept))
        values[Attribute.USED_MEM_CURRENT], values[Attribute.RESERVED_MEM_CURRENT] = used, reserved
        values[Attribute.USED_MEM_HIGH] = max(values[Attribute.USED_MEM_HIGH], used)
        values[Attribute.RESERVED_MEM_HIGH] = max(values[Attribute.RESERVED_MEM_HIGH], reserved)


pools: Handles[Pool] = Handles("a memory pool")
_default: dict[int, int] = {}
_current: dict[int, int] = {}


@call
def default_pool(ordinal: int) -> int:
    if ordinal not in _default:
        _default.setdefault(ordinal, Pool(devices.device_at(ordinal).ordinal).handle)
    return _default[ordinal]


@call
def current_pool(ordinal: int) -> int:
    return _current.get(ordinal) or default_pool(ordinal)


@call
def set_current_pool(ordinal: int, handle: int) -> None:
    if pools[handle].ordinal != devices.device_at(ordinal).ordinal:
        raise DriverError(Status.INVALID_VALUE, f"the pool is not of device {ordinal}")
    _current[ordinal] = handle


@call
def create(allocation_type: int, handle_types: int, location_type: int, ordinal: int) -> int:
    """Make a pool from the first fields of CUmemPoolProps."""
    if (allocation_type, location_type) != (_PINNED, _ON_DEVICE) or handle_types > _FILE_DESCRIPTOR:
        cause = "the simulator has only pools of a device's own memory, exported by file descriptor"
        raise DriverError(Status.NOT_SUPPORTED, cause)
    return Pool(devices.device_at(ordinal).ordinal, handle_types).handle


@call
def export(handle: int, handle_type: int) -> int:
    """Return a file that only identifies a pool, since its blocks are exported one by one."""
    if not handle_type or handle_type != pools[handle].handle_types:
        raise DriverError(Status.INVALID_VALUE, "the pool was not made for this type of handle")
    os.write(file := os.memfd_create("lanewise-pool"), pools[handle].identity)
    return file


@call
def import_pool(file: int, handle_type: int) -> int:
    try:
        identity = os.pread(file, _IDENTITY_BYTES, 0)
    except OSError:
        raise DriverError(Status.INVALID_VALUE, f"{file} is not a pool's file descriptor") from None
    handle = create(_PINNED, handle_type, _ON_DEVICE, devices.get_device())
    pools[handle].identity = identity
    return handle


@call
def export_pointer(address: int) -> bytes:
    allocation = memory.allocation_at(address)
    if allocation is None or not (handle := pool_of(allocation.block)):
        raise DriverError(Status.INVALID_VALUE, f"no pool has allocated {address:#x}")
    return sharing.export(address)[:-_IDENTITY_BYTES] + pools[handle].identity


@call
def import_pointer(handle: int, exported: bytes) -> int:
    if not exported.endswith(pools[handle].identity):
        raise DriverError(Status.INVALID_VALUE, "the pointer was exported from another pool")
    return sharing.open_handle(exported)


@call
def set_access(handle: int, ordinal: int, flags: int) -> None:
    """Let another device's kernels reach a pool's blocks, present and future."""
    pool, space = pools[handle], devices.device_at(ordinal).space
    if flags != _READ_WRITE and flags != pool.access.get(ordinal, 0):
        cause = "the simulator can only give a device both read and write access to a pool"
        raise DriverError(Status.NOT_SUPPORTED, cause)
    pool.access[ordinal] = flags
    for block in pool.blocks if flags else ():
        if not block.is_closed:
            space.mirror(block)


@call
def get_access(handle: int, ordinal: int) -> int:
    return pools[handle].access.get(ordinal, 0)


def pool_of(block: SimMemory) -> int:
    """Return the pool that has allocated a block, or 0."""
    return next((x for x, pool in list(pools.live.items()) if block in pool.blocks), 0)


@call
def free(address: int, stream: int) -> None:
    """Free in a stream's order what a pool has allocated, or another process's pool has."""
    if sharing.is_opened(address):
        sharing.close_handle(address)
    else:
        memory.free_async(address, stream)


@call
def destroy(handle: int) -> None:
    ordinal = pools[handle].ordinal
    if handle == _default.get(ordinal):
        raise DriverError(Status.INVALID_VALUE, "a device's default pool cannot be destroyed")
    if handle == _current.get(ordinal):
        del _current[ordinal]
    pools.remove(handle)


@call
def allocate(nbytes: int, stream: int, handle: int | None = None) -> int:
    """Allocate in a stream's order, from a given pool or from its device's current one."""
    ordinal = streams.stream_at(stream).ordinal
    pool = pools[current_pool(ordinal) if handle is None else handle]
    if pool.ordinal != ordinal:
        cause = "the simulator cannot allocate from one device's pool on another's stream"
        raise DriverError(Status.NOT_SUPPORTED, cause)
    if address := memory.allocate_async(nbytes, stream):
        pool.blocks.append(block := memory.allocations[address].block)
        for other in (other for other, flags in pool.access.items() if flags and other != ordinal):
            devices.device_at(other).space.mirror(block)
        pool.count()
    return address


@call
def trim(handle: int, kept: int) -> None:
    pools[handle].count(kept)


def _known(attribute: int) -> Attribute:
    if attribute not in list(Attribute):
        raise DriverError(Status.INVALID_VALUE, f"pools have no attribute {attribute}")
    return Attribute(attribute)


@call
def get_attribute(handle: int, attribute: int) -> int:
    (pool := pools[handle]).count()
    return pool.values[_known(attribute)]


@call
def set_attribute(handle: int, attribute: int, value: int) -> None:
    known = _known(attribute)
    can_be_reset = known in (Attribute.RESERVED_MEM_HIGH, Attribute.USED_MEM_HIGH)
    if known > Attribute.RELEASE_THRESHOLD and (value or not can_be_reset):
        raise DriverError(Status.INVALID_VALUE, f"{known.name} cannot be set to {value}")
    pools[handle].values[known] = value


def _check_hint(address: int, nbytes: int, ordinal: int) -> None:
    allocation = memory.allocation_at(address)
    if allocation is None or allocation.kind != memory.Kind.MANAGED:
        raise DriverError(Status.INVALID_VALUE, f"{address:#x} is not in managed memory")
    if address + nbytes > allocation.address + allocation.nbytes:
        cause = f"{nbytes} bytes at {address:#x} overrun their allocation"
        raise DriverError(Status.INVALID_VALUE, cause)
    if ordinal != _HOST:
        devices.device_at(ordinal)


@call
def prefetch(address: int, nbytes: int, ordinal: int, stream: int) -> None:
    streams.stream_at(stream)
    _check_hint(address, nbytes, ordinal)


@call
def advise(address: int, nbytes: int, advice: int, ordinal: int) -> None:
    if advice not in _ADVICE:
        raise DriverError(Status.INVALID_VALUE, f"there is no advice {advice}")
    _check_hint(address, nbytes, _HOST if advice in _ADVICE_FOR_NO_DEVICE else ordinal)
