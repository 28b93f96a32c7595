"""A device that takes whole operations, and usually passes them on to other devices."""

from collections.abc import Mapping, Sequence
from typing import Any

from lanewise.plugin_api.errors import UnimplementedError
from lanewise.plugin_api.version import API_VERSION


class CustomDevice:
    """Callbacks for `lw.register_custom_device`. Core calls them from any thread.

    A payload is the device's own form of one contiguous tensor: any object with `dtype` and
    `shape`. Tensors and devices here are core's objects.
    """

    api_version: tuple[int, int] = API_VERSION

    devices: Sequence[Any] = ()
    """Those that do its work, if any. They decide its dtypes, and `synchronize` waits for them."""

    takes_graphs = False
    """Whether `execute` gets each stretch of a traced function as one operation, which fuses."""

    def copy_on(self, tensor: Any) -> Any:
        """Return the payload of a copy of a tensor on another device."""
        raise NotImplementedError

    def copy_off(self, payload: Any, device: Any) -> Any:
        """Return a new tensor on another device, or raise to refuse."""
        raise NotImplementedError

    def execute(self, op: Any, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Sequence[Any]:
        """Return the outputs' payloads. `lw.apply(op, tensors, attrs)` runs `op` elsewhere.

        Besides ops, these come here: "Create", which makes a tensor on the default device;
        "Launch"; and "Strided", the one view, whose payload must share its input's memory.
        """
        raise NotImplementedError

    def pack(self, tensors: Sequence[Any]) -> Any:
        """Return one payload that is made of several tensors."""
        raise UnimplementedError(f"{type(self).__name__} cannot pack tensors")

    def gradient_off(self, payload: Any, device: Any) -> Any:
        """Return the gradient by a tensor on `device` that was copied on, from the copy's."""
        return self.copy_off(payload, device)

    def is_true(self, payload: Any, host: Any) -> bool:
        """Read a condition of `lw.cond` or `lw.while_loop`. `host` is the device `cpu`."""
        return bool(self.copy_off(payload, host))

    def pins(self, op: Any) -> bool:
        """Say whether, as the default device, it also takes an op whose inputs are elsewhere."""
        return False

    def close(self) -> None:
        """Release what it holds. Core calls this once, at the device's `close` or at exit."""
