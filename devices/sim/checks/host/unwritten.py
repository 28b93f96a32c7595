"""Which bits of an array in the host's memory nothing wrote."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from lanewise.devices.sim.checks.host.origins import Origin
from lanewise.plugin_api import HostBytes

Mask = NDArray[np.bool_]


def _any_byte(flags: NDArray[Any]) -> Mask:
    """Say which elements have a byte that is not zero. Padding does not count."""
    if flags.dtype.names is None:
        size = flags.itemsize
        return np.asarray(flags[..., None].view(np.uint8).reshape(*flags.shape, size).any(axis=-1))
    mask = np.zeros(flags.shape, bool)
    for name in flags.dtype.names:
        field = _any_byte(flags[name])
        mask |= field.any(axis=tuple(range(flags.ndim, field.ndim)))
    return mask


def _whole(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"V{array.itemsize}")


class Unwritten:
    """The unwritten bits of some of the host's memory, and what that memory held."""

    def __init__(self, memory: HostBytes, bits: HostBytes, origin: Origin) -> None:
        self._start = memory.ctypes.data
        self._bits = bits
        self._held = memory.copy()
        self.origin = origin

    def covers(self, array: NDArray[Any]) -> bool:
        low, high = byte_bounds(array)
        return self._start <= low < high <= self._start + self._bits.size and bool(array.size)

    def _like(self, array: NDArray[Any], memory: HostBytes) -> NDArray[Any]:
        offset = array.__array_interface__["data"][0] - self._start
        return np.ndarray(array.shape, array.dtype, memory, offset, array.strides)

    def mask(self, array: NDArray[Any], key: Any = ...) -> Mask:
        """Say which elements of `array[key]` are unwritten. One that has changed is not."""
        key = key if isinstance(key, tuple) else (key,)
        key = key if any(item is ... for item in key) else (*key, ...)
        unchanged = _whole(array[key]) == _whole(self._like(array, self._held)[key])
        return np.asarray(_any_byte(self._like(array, self._bits)[key]) & unchanged)

    def define(self, array: NDArray[Any], key: Any = ...) -> None:
        bits = self._like(array, self._bits)
        bits[key] = np.zeros((), bits[key].dtype)

    def spoil(self, array: NDArray[Any], mask: Mask) -> None:
        """Make just these elements unwritten, with the values that they have now."""
        _whole(self._like(array, self._held))[...] = _whole(array)
        self.define(array)
        _whole(self._like(array, self._bits))[mask] = np.void(b"\xff" * array.itemsize)
