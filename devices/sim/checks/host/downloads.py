"""The `init` check of what the host reads.

Downloading padding, or a buffer that is only partly filled, is no fault. So the host's copy only
gets `UNWRITTEN` in those bytes. Python also gets it as an array that knows which they are.
"""

import threading
from typing import Any

import numpy as np

from lanewise.devices.sim.checks import written
from lanewise.devices.sim.checks.host import compiled
from lanewise.devices.sim.checks.host.arrays import watch
from lanewise.devices.sim.checks.host.origins import Origin
from lanewise.devices.sim.checks.host.unwritten import Unwritten
from lanewise.devices.sim.machine.callers import users_line
from lanewise.devices.sim.machine.memory import SimMemory
from lanewise.plugin_api import HostBytes

_thread = threading.local()


class Download:
    """A checked copy to the host. It is made on the caller's thread."""

    def __init__(self) -> None:
        self._line = users_line()
        self.unwritten: Unwritten | None = None
        _thread.last = self

    def landed(self, target: HostBytes, source: SimMemory, offset: int) -> None:
        if (bits := written.unwritten_bits(source, offset, target.size)) is not None:
            target |= bits
            origin = Origin(self._line, source.origin)
            if compiled.host.tells_of_loads:
                compiled.host.mark(target, bits, origin)
            else:
                self.unwritten = Unwritten(target, bits, origin)


def watched(result: Any) -> Any:
    """Return a view of the last download that knows its unwritten elements, if there are any."""
    last: Download | None = vars(_thread).pop("last", None)
    if last is None or (unwritten := last.unwritten) is None:
        return result
    if isinstance(result, np.number | np.bool_):
        raise unwritten.origin.fault()
    is_plain = type(result) is np.ndarray and unwritten.covers(result)
    return watch(result, unwritten) if is_plain else result
