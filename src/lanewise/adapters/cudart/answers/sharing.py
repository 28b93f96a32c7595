"""Memory and events that processes share, and virtual memory management."""

import ctypes
from typing import Any

from lanewise.adapters.cudart.answers.memory import ordinal_of
from lanewise.adapters.cudart.table import answer, answers, array, required
from lanewise.devices.sim.driver import mapping, pools, sharing
from lanewise.plugin_api.errors import UnimplementedError

_ON_DEVICE = _FILE_DESCRIPTOR = 1


def _write(target: Any, data: bytes) -> None:
    size = ctypes.sizeof(required(target))
    ctypes.memmove(ctypes.byref(target), data.ljust(size, b"\0"), size)


def _write_file(target: int, file: int) -> None:
    array(target, 1, ctypes.c_int)[0] = file


def _require_file_descriptor(handle_type: int) -> None:
    if handle_type != _FILE_DESCRIPTOR:
        raise UnimplementedError("the simulator shares memory only by file descriptors")


answer(
    "cudaIpcGetMemHandle cuIpcGetMemHandle",
    lambda target, address: _write(target, sharing.export(address)),
)
answer("cudaIpcOpenMemHandle cuIpcOpenMemHandle", lambda x, flags: sharing.open_handle(bytes(x)))
answer("cudaIpcCloseMemHandle cuIpcCloseMemHandle", sharing.close_handle)
answer(
    "cudaIpcGetEventHandle cuIpcGetEventHandle",
    lambda target, event: _write(target, sharing.export_event(event)),
)
answer("cudaIpcOpenEventHandle cuIpcOpenEventHandle", lambda x: sharing.open_event(bytes(x)))
answer(
    "cudaMemPoolExportToShareableHandle cuMemPoolExportToShareableHandle",
    lambda target, pool, kind, flags: _write_file(target, pools.export(pool, kind)),
)
answer(
    "cudaMemPoolImportFromShareableHandle cuMemPoolImportFromShareableHandle",
    lambda file, kind, flags: pools.import_pool(file, kind),
)
answer(
    "cudaMemPoolExportPointer cuMemPoolExportPointer",
    lambda target, address: _write(target, pools.export_pointer(address)),
)
answer(
    "cudaMemPoolImportPointer cuMemPoolImportPointer",
    lambda pool, exported: pools.import_pointer(pool, bytes(required(exported))),
)


@answers("cuMemCreate")
def _create(nbytes: int, properties: Any, flags: int) -> int:
    if required(properties).location.type != _ON_DEVICE:
        raise UnimplementedError("the simulator maps only a device's own memory")
    return mapping.create(nbytes, properties.location.id, bytes(properties))


@answers("cuMemSetAccess")
def _set_access(address: int, nbytes: int, first: Any, count: int) -> None:
    for access in array(ctypes.addressof(required(first)), count, type(first)):
        mapping.set_access(address, nbytes, ordinal_of(access.location), access.flags)


@answers("cuMemExportToShareableHandle")
def _export(target: int, handle: int, handle_type: int, flags: int) -> None:
    _require_file_descriptor(handle_type)
    _write_file(target, mapping.export(handle))


@answers("cuMemImportFromShareableHandle")
def _import(file: int, handle_type: int) -> int:
    _require_file_descriptor(handle_type)
    return mapping.import_file(file)


answer("cuMemGetAllocationGranularity", lambda properties, option: mapping.GRANULARITY)
answer(
    "cuMemGetAllocationPropertiesFromHandle",
    lambda target, handle: _write(target, mapping.physicals[handle].properties),
)
answer("cuMemRelease", mapping.physicals.remove)
answer("cuMemAddressReserve", lambda nbytes, *_: mapping.reserve(nbytes))
answer("cuMemAddressFree", mapping.free_reservation)
answer("cuMemMap", lambda *given: mapping.map_physical(*given[:4]))
answer("cuMemUnmap", mapping.unmap)
