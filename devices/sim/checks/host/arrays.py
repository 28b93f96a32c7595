"""A NumPy array that knows which of its elements nothing wrote.

Views, copies and arithmetic carry that along. It is a fault to take such an element out as a
number, or to reduce it to one. All else that NumPy does with the array just sees its bytes.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from lanewise.devices.sim.checks.host.numbers import unwritten_number
from lanewise.devices.sim.checks.host.origins import Origin
from lanewise.plugin_api import HostBytes

Mask = NDArray[np.bool_]
# These make one number of all elements, and do not go through a ufunc.
_CONSUMERS = (np.array_equal, np.array_equiv, np.count_nonzero, np.dot, np.vdot, np.linalg.norm)
_SETTLED_BY_ZERO = (np.multiply, np.bitwise_and, np.logical_and)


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

    def watch(self, array: NDArray[Any]) -> NDArray[Any]:
        if not self.mask(array).any():
            return array
        watched = array.view(PartlyWritten)
        watched.unwritten = self
        return watched


def _with_mask(result: Any, mask: Mask, origin: Origin) -> Any:
    """Return a new array that is unwritten where `mask` says, or raise if it is one number."""
    if not mask.any():
        return result
    if not isinstance(result, np.ndarray | np.void):
        raise origin.fault()
    is_dense = result.flags.c_contiguous or result.flags.f_contiguous
    if type(result) is not np.ndarray or result.dtype.hasobject or not is_dense:
        return result
    order: Any = "C" if result.flags.c_contiguous else "F"
    flags = np.broadcast_to(mask, result.shape).ravel(order).astype(np.uint8)
    memory = result.ravel(order).view(np.uint8)
    return Unwritten(memory, flags.repeat(result.itemsize), origin).watch(result)


def _plain(item: Any) -> Any:
    return item.view(np.ndarray) if isinstance(item, PartlyWritten) else item


def _mask_of(item: Any) -> Mask:
    if isinstance(item, PartlyWritten) and item.unwritten is not None:
        return item.unwritten.mask(_plain(item))
    return np.zeros(np.shape(item), bool)


def _result_mask(ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Mask:
    masks = [_mask_of(item) for item in inputs]
    if method in ("reduce", "accumulate"):
        along = {name: options[name] for name in ("axis", "keepdims", "where") if name in options}
        return np.asarray(getattr(np.logical_or, method)(masks[0], **along))
    if method != "__call__" or ufunc.signature or "where" in options:
        return np.zeros((), bool)
    mask = np.logical_or.reduce(np.broadcast_arrays(*masks))
    for item, own in zip(inputs, masks, strict=True):
        value = np.asarray(_plain(item))
        if ufunc in _SETTLED_BY_ZERO and value.dtype.kind in "biu":
            mask = mask & (own | (value != 0))
        elif ufunc is np.logical_or or (ufunc is np.bitwise_or and value.dtype == bool):
            mask = mask & (own | (value == 0))
    return np.asarray(mask)


def _reading(name: str) -> Callable[..., Any]:
    def read(self: "PartlyWritten", *arguments: Any, **options: Any) -> Any:
        result = getattr(_plain(self), name)(*arguments, **options)
        if self.unwritten is not None and _mask_of(self).item(*arguments):
            raise self.unwritten.origin.fault()
        return result

    return read


def _copying(name: str) -> Callable[..., Any]:
    def copy(self: "PartlyWritten", *arguments: Any, **options: Any) -> Any:
        result = getattr(plain := _plain(self), name)(*arguments, **options)
        if result is plain:
            return self
        if self.unwritten is None or result.shape != self.shape or self.dtype.names:
            return result
        return _with_mask(result, _mask_of(self), self.unwritten.origin)

    return copy


class PartlyWritten(np.ndarray[Any, Any]):
    unwritten: Unwritten | None = None

    def __array_finalize__(self, source: Any) -> None:
        unwritten = (
            getattr(source, "unwritten", None) if isinstance(source, PartlyWritten) else None
        )
        self.unwritten = unwritten if unwritten and unwritten.covers(self) else None

    def __getitem__(self, key: Any) -> Any:
        result, unwritten = _plain(self)[key], self.unwritten
        if unwritten is None:
            return result
        if isinstance(result, np.ndarray) and unwritten.covers(result):
            return unwritten.watch(result)
        if self.dtype.names:
            return result
        return _with_mask(result, unwritten.mask(_plain(self), key), unwritten.origin)

    def __setitem__(self, key: Any, value: Any) -> None:
        _plain(self)[key] = value
        if self.unwritten is not None:
            self.unwritten.define(_plain(self), key)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        known = [x.unwritten for x in inputs if isinstance(x, PartlyWritten) and x.unwritten]
        options = {name: _plain(value) for name, value in options.items()}
        mask = _result_mask(ufunc, method, inputs, options) if known else np.zeros((), bool)
        if outputs:
            options["out"] = tuple(map(_plain, outputs))
        # The unwritten elements are NaNs, which are no cause for a warning.
        with np.errstate(invalid="ignore" if mask.any() else None):
            result = getattr(ufunc, method)(*map(_plain, inputs), **options)
        for output in outputs:
            if isinstance(output, PartlyWritten) and output.unwritten is not None:
                output.unwritten.define(_plain(output), ~np.broadcast_to(mask, output.shape))
        if outputs:
            return outputs[0] if len(outputs) == 1 else result
        return _with_mask(result, mask, known[0].origin) if known and ufunc.nout == 1 else result

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        result = super().__array_function__(function, types, arguments, options)
        for item in arguments if function in _CONSUMERS and np.isscalar(result) else ():
            if isinstance(item, PartlyWritten) and item.unwritten and _mask_of(item).any():
                raise item.unwritten.origin.fault()
        return result

    item = _reading("item")
    __bool__ = _reading("__bool__")
    __int__ = _reading("__int__")
    __index__ = _reading("__index__")
    __float__ = _reading("__float__")
    __complex__ = _reading("__complex__")
    copy = _copying("copy")
    astype = _copying("astype")

    def __iter__(self) -> Iterator[Any]:
        if self.ndim > 1:
            return (self[row] for row in range(len(self)))
        if self.unwritten is None or not self.ndim:
            return iter(_plain(self))
        return self._elements(self.unwritten)

    def _elements(self, unwritten: Unwritten) -> Iterator[Any]:
        plain = _plain(self)
        for index, was_unwritten in enumerate(unwritten.mask(plain)):
            # The loop may have written it meanwhile.
            is_unwritten = was_unwritten and unwritten.mask(plain, index)
            yield unwritten_number(plain[index], unwritten.origin) if is_unwritten else plain[index]

    def tolist(self) -> Any:
        if self.unwritten is None or self.dtype.names:
            return _plain(self).tolist()
        items, mask = _plain(self).astype(object), _mask_of(self)
        numbers = (unwritten_number(item, self.unwritten.origin) for item in items[mask])
        items[mask] = np.fromiter(numbers, object)
        return items.tolist()

    def __repr__(self) -> str:
        return repr(_plain(self))

    def __str__(self) -> str:
        return str(_plain(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)
