"""Hears from `programs/host_reads.c` that host code has loaded what looks unwritten."""

import ctypes

from lanewise.adapters.cudart import outcomes
from lanewise.devices.sim.driver import memory
from lanewise.devices.sim.machine import options


def watch(_: int) -> int:
    from lanewise.devices.sim.checks.host import compiled

    compiled.host.tells_of_loads = True
    return 0


def check(arguments: int) -> int:
    from lanewise.devices.sim.checks.host import compiled

    address = ctypes.c_size_t.from_address(arguments).value
    if "init" in options.current.options.checks:
        allocation = memory.allocation_at(address)
        if fault := compiled.host.fault_at(address, allocation.block if allocation else None):
            outcomes.fail(str(fault))
    return 0
