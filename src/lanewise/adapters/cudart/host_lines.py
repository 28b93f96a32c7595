"""Finds the line of a compiled program that has called CUDA.

A call only records its return addresses. They are looked up, with binutils' addr2line, if a report
needs the line.
"""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

from lanewise.devices.sim.machine.callers import UNKNOWN, Line

_UNRESOLVED = "<return addresses>"
_DEEPEST = 64
_ENTRY_POINT = 9  # AT_ENTRY
_FIXED_EXECUTABLE = b"\2"  # ET_EXEC, at byte 16 of an ELF header
_NOT_THE_PROGRAM = re.compile(r"libpython|_ctypes|libffi|libc\.so")
_NOT_THE_USERS = re.compile(r"^/usr/include/|/include/c\+\+/|/toolkits/sm_[^/]*/|/nvidia/cu\d+/")

_libc = ctypes.CDLL(None)
_numbers: dict[bytes, int] = {}
_traces: list[bytes] = []
# A finalizer may free a block, and ask for its line, while this is held.
_numbering = threading.RLock()


class _Object(ctypes.Structure):
    _fields_ = (("path", ctypes.c_char_p), ("base", ctypes.c_size_t), ("rest", ctypes.c_size_t * 2))


class _Thread(threading.local):
    launch: Line | None = None
    """The line of the `<<<>>>` that is being launched, which the later calls cannot see."""


thread = _Thread()


def current() -> Line:
    """Return a token for the program's line, which `resolve` understands."""
    if thread.launch is not None:
        return thread.launch
    addresses = (ctypes.c_uint64 * _DEEPEST)()
    _libc.backtrace(addresses, _DEEPEST)
    with _numbering:
        if (trace := bytes(addresses)) not in _numbers:
            _numbers[trace] = len(_traces)
            _traces.append(trace)
        return _UNRESOLVED, _numbers[trace]


def resolve(line: Line) -> Line:
    """Return the innermost line that is not in CUDA's or the system's headers."""
    if line[0] != _UNRESOLVED:
        return line
    addresses = filter(None, memoryview(_traces[line[1]]).cast("Q"))
    return next((found for address in addresses for found in _lines_at(address)), UNKNOWN)


@functools.cache
def _lines_at(address: int) -> list[Line]:
    found, addr2line = _object_at(address), shutil.which("addr2line")
    if not (addr2line and found.base) or _NOT_THE_PROGRAM.search(path := os.fsdecode(found.path)):
        return []
    _libc.getauxval.restype = ctypes.c_size_t
    if found.base == _object_at(_libc.getauxval(ctypes.c_ulong(_ENTRY_POINT))).base:
        path = f"/proc/{os.getpid()}/exe"
    is_fixed = ctypes.string_at(found.base + 16, 1) == _FIXED_EXECUTABLE
    # A return address is that of the instruction after the call.
    offset = address - 1 - (0 if is_fixed else found.base)
    done = subprocess.run([addr2line, "-i", "-e", path, hex(offset)], capture_output=True)
    lines = re.findall(r"^(.*):([1-9]\d*)(?: \(.*\))?$", os.fsdecode(done.stdout), re.MULTILINE)
    return [
        (os.path.normpath(file), int(number))
        for file, number in lines
        if not _NOT_THE_USERS.search(file) and Path(file).is_file()
    ]


def _object_at(address: int) -> _Object:
    _libc.dladdr(ctypes.c_size_t(address), ctypes.byref(found := _Object()))
    return found
