"""The `cpu` platform: host memory, and work that has ended when its call returns."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from lanewise.plugin_api import (
    DeviceDescription,
    DeviceMemory,
    HostBytes,
    Platform,
    Registry,
    Stream,
    StreamExecutor,
)

_ALIGNMENT = 256


def _span(memory: DeviceMemory, offset: int, nbytes: int) -> HostBytes:
    start = memory.offset + offset
    span: HostBytes = memory.buffer[start : start + nbytes]
    return span


def _system_fact(file: str, name: str) -> str:
    lines = (line.partition(":") for line in Path("/proc", file).read_text().splitlines())
    return next((value.strip() for key, _, value in lines if key.strip() == name), "")


class CpuExecutor(StreamExecutor):
    def describe(self) -> DeviceDescription:
        return DeviceDescription(_system_fact("cpuinfo", "model name") or os.uname().machine)

    def memory_usage(self) -> tuple[int, int]:
        free, total = (_system_fact("meminfo", name) for name in ("MemAvailable", "MemTotal"))
        return int(free.split()[0]) * 1024, int(total.split()[0]) * 1024

    def allocate(self, nbytes: int) -> HostBytes | None:
        try:
            padded = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except MemoryError:
            return None
        return padded[-padded.ctypes.data % _ALIGNMENT :][:nbytes]

    def deallocate(self, buffer: Any) -> None:
        """NumPy frees the buffer with its last reference."""

    def open_block(self, buffer: Any, offset: int, nbytes: int) -> DeviceMemory:
        return DeviceMemory(buffer, offset, nbytes, buffer.ctypes.data + offset)

    def copy_to_device(
        self, target: DeviceMemory, offset: int, source: HostBytes, stream: Stream
    ) -> None:
        _span(target, offset, source.size)[:] = source

    def copy_to_host(
        self, target: HostBytes, source: DeviceMemory, offset: int, stream: Stream
    ) -> None:
        target[:] = _span(source, offset, target.size)

    def copy_on_device(
        self,
        target: DeviceMemory,
        target_offset: int,
        source: DeviceMemory,
        source_offset: int,
        nbytes: int,
        stream: Stream,
    ) -> None:
        _span(target, target_offset, nbytes)[:] = _span(source, source_offset, nbytes)


class CpuPlatform(Platform):
    name = "cpu"
    device_type = "CPU"
    api_version = (1, 0)
    executor_class = CpuExecutor
    host_memory = True
    dlpack_device_type = 1
    force_memory_growth = True

    def device_count(self) -> int:
        return 1

    def create_executor(self, ordinal: int) -> StreamExecutor:
        return CpuExecutor()


def register(registry: Registry) -> None:
    """Add the platform."""
    registry.add_platform(CpuPlatform())
