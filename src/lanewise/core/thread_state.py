"""What `with` blocks have set for the running thread."""

import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lanewise.core.device import Device
    from lanewise.core.dispatch import Interceptor
    from lanewise.core.stream import Stream


class ThreadState(threading.local):
    """A new thread starts from the defaults, whatever its parent had set."""

    def __init__(self) -> None:
        self.device: Device | None = None
        self.streams: dict[Device, Stream] = {}
        self.interceptors: tuple[Interceptor, ...] = ()
        self.trace: Any = None
        self.placement = "warn"
        self.host_fallback = False
        self._outer: list[tuple[str, Any]] = []

    def push(self, setting: str, value: Any) -> None:
        """Change a setting until the matching `pop`."""
        self._outer.append((setting, getattr(self, setting)))
        setattr(self, setting, value)

    def pop(self) -> None:
        """Undo the latest `push`."""
        setattr(self, *self._outer.pop())


state = ThreadState()
