"""The `init` check of a compiled host, which tells us when it loads `FILLER`."""

from collections import deque

import numpy as np

from lanewise.devices.sim.checks import written
from lanewise.devices.sim.checks.host.origins import Origin
from lanewise.devices.sim.machine.memory import SimMemory
from lanewise.devices.sim.runtime.state import FILLER, UNWRITTEN
from lanewise.plugin_api import HostBytes
from lanewise.plugin_api.errors import KernelFault

# Only downloads with unwritten bytes count, and each row of a pitched copy is one.
_REMEMBERED_DOWNLOADS = 1 << 16


class CompiledHost:
    def __init__(self) -> None:
        self.tells_of_loads = False
        self._downloads: deque[tuple[range, Origin]] = deque(maxlen=_REMEMBERED_DOWNLOADS)

    def mark(self, target: HostBytes, bits: HostBytes, origin: Origin) -> None:
        """Fill the bytes of a download that are wholly unwritten."""
        start = target.ctypes.data
        pattern = np.roll(np.array([FILLER], np.uint32).view(np.uint8), -start)
        np.copyto(target, np.resize(pattern, target.size), where=bits == UNWRITTEN)
        self._downloads.appendleft((range(start, start + target.size), origin))

    def fault_at(self, address: int, block: SimMemory | None) -> KernelFault | None:
        """`block` is the pinned or managed memory there. Other data can be `FILLER` by chance."""
        for span, origin in list(self._downloads):
            if address in span:
                return origin.fault()
        if block is None or written.unwritten_bits(block, address - block.address, 1) is None:
            return None
        return Origin(None, block.origin).fault()


host = CompiledHost()
