"""What a plugin's `register(registry)` function may do."""

from collections.abc import Sequence
from typing import Any, Protocol

from lanewise.plugin_api.client import Client, TracingEngine
from lanewise.plugin_api.custom_device import CustomDevice
from lanewise.plugin_api.file_system import FileSystem
from lanewise.plugin_api.optimizer import GraphOptimizer
from lanewise.plugin_api.platform import Platform


class Registry(Protocol):
    """If `register` raises, all that the plugin added is rolled back, `lw.define_op` included."""

    def require_api(self, version: tuple[int, int]) -> None:
        """Declare the API version that the plugin was written for. A platform declares its own."""

    def add_platform(self, platform: Platform) -> None:
        """Add a family of devices."""

    def add_custom_device(self, name: str, callbacks: CustomDevice) -> None:
        """Add a device that takes whole operations, by its full name."""

    def add_kernel(
        self,
        op: str,
        target: str,
        kernel: Any,
        /,
        *,
        priority: int = 0,
        label: str = "",
        host_memory: Sequence[str] = (),
        contiguous: bool = False,
        replayable: bool = False,
        **constraints: Any,
    ) -> None:
        """Add a kernel to the op of that name. The other arguments are `Op.kernel`'s."""

    def add_formula_kernel(
        self, target: str, kernel: Any, /, *, contiguous: bool = False, replayable: bool = False
    ) -> None:
        """Add one kernel class for every op that has a formula, those defined later included.

        It reads `construction.formula`. A kernel that was added to an op itself comes first.
        """

    def add_optimizer(self, optimizer: GraphOptimizer) -> None:
        """Add a graph optimizer. Its name must be new for its device type."""

    def add_client(self, device_type: str, client_class: type[Client]) -> None:
        """Say which class `lw.create_client` makes for a device type, in place of the built-in."""

    def add_tracing_engine(self, engine: TracingEngine) -> None:
        """Add a choice for `lw.set_tracing_implementation`."""

    def add_file_system(self, scheme: str, system_class: type[FileSystem]) -> None:
        """Have a class serve the URIs that begin with `scheme://`."""
