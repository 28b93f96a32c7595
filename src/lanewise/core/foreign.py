"""Other libraries' arrays on a card."""

from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from lanewise.core.device import Device
from lanewise.core.device_names import device as named_device
from lanewise.core.layout import Layout, contiguous_strides
from lanewise.plugin_api import dtypes
from lanewise.plugin_api.errors import ArgumentTypeError, InvalidArgumentError, UnavailableError

LEGACY_DEFAULT_STREAM = 1


def make_layout(
    device: Device, dtype: dtypes.DType, shape: tuple[int, ...], strides: Any = None
) -> Layout:
    """Return a layout of any dtype, structured ones too, which no tensor may have."""
    dense = contiguous_strides(shape, dtype.itemsize)
    steps = zip(shape, strides or dense, dense, strict=True)
    is_contiguous = 0 in shape or all(n == 1 or given == usual for n, given, usual in steps)
    return Layout(device, dtype, shape, dense if is_contiguous else tuple(strides), is_contiguous)


class ForeignArray:
    """Another library's array on a card, as its `__cuda_array_interface__` describes it."""

    def __init__(self, owner: Any, interface: dict[str, Any], what: str) -> None:
        if interface.get("mask") is not None:
            raise ArgumentTypeError(f"{what} is a masked array; pass its data and mask separately")
        self._owner = owner
        self._interface = interface
        self._what = what
        self.address, self.readonly = interface["data"]
        # PyTorch names no stream, and works on the legacy default one unless told otherwise.
        self.stream: int = interface.get("stream") or LEGACY_DEFAULT_STREAM

    @property
    def device(self) -> Device:
        """The card that holds the memory."""
        has_ordinal = hasattr(self._owner, "__dlpack_device__")
        try:
            return named_device(f"cuda:{self._owner.__dlpack_device__()[1] if has_ordinal else 0}")
        except UnavailableError as error:
            raise self.misplaced(str(error)) from None

    def misplaced(self, reason: str) -> InvalidArgumentError:
        """Return the error for a launch that is not on this array's card."""
        return InvalidArgumentError(
            f"{self._what} is a {type(self._owner).__name__} in a card's memory, but {reason}. "
            "Copy it to a NumPy array and pass that, or launch on its card"
        )

    def layout(self, device: Device) -> Layout:
        """Return the array's layout."""
        interface = self._interface
        dtype = np.dtype(interface["typestr"])
        if dtype.kind == "V":
            # The interface has no spelling for bfloat16.
            is_bfloat16 = str(getattr(self._owner, "dtype", "")).endswith("bfloat16")
            described = interface.get("descr") or interface["typestr"]
            dtype = dtypes.as_dtype("bfloat16") if is_bfloat16 else descr_to_dtype(described)
        return make_layout(device, dtype, tuple(interface["shape"]), interface.get("strides"))
