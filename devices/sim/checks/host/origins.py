"""Where the host's unwritten values have come from."""

from typing import Any, NamedTuple

from lanewise.devices.sim.machine.callers import Line, resolved, users_line
from lanewise.devices.sim.machine.findings import Finding
from lanewise.devices.sim.runtime.artifacts import Site
from lanewise.plugin_api.errors import KernelFault


class Origin(NamedTuple):
    """With no download, the values lie in pinned or managed memory."""

    downloaded_at: Line | None
    allocated_at: Line | None

    def fault(self) -> KernelFault:
        """Return the fault of using such a value at the user's present line."""
        details: dict[str, Any] = {"array": None}
        if self.allocated_at is not None:
            details["allocated_at"] = self.allocated_at
        source = "from pinned or managed memory; write it first"
        if self.downloaded_at is not None:
            file, line = details["other_file"], details["other_line"] = resolved(self.downloaded_at)
            source = (
                f"from the array downloaded at {file}:{line}; "
                "write that element on the device first, or leave it out"
            )
        problem = f"uses a value that nothing wrote, {source}"
        return Finding(Site("init", "read", *users_line()), problem, details).fault("the host")
