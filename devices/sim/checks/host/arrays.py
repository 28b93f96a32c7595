"""A NumPy array that knows which of its elements nothing wrote.

Views, copies and arithmetic carry that along. It is a fault to take such an element out as a
number, to reduce it to one, or to select by it. All else that NumPy does just sees the bytes.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.devices.sim.checks.host.numbers import unwritten_number
from lanewise.devices.sim.checks.host.origins import Origin
from lanewise.devices.sim.checks.host.unwritten import Mask, Unwritten

# These make one number of all elements, and do not go through a ufunc.
_CONSUMERS = (np.array_equal, np.array_equiv, np.count_nonzero, np.dot, np.vdot, np.linalg.norm)
# These decide something by each element.
_COUNTERS = (np.bincount, np.histogram, np.unique)
_SETTLED_BY_ZERO = (np.multiply, np.bitwise_and, np.logical_and)


def watch(array: NDArray[Any], unwritten: Unwritten) -> NDArray[Any]:
    if not unwritten.mask(array).any():
        return array
    watched = array.view(PartlyWritten)
    watched.unwritten = unwritten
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
    return watch(result, Unwritten(memory, flags.repeat(result.itemsize), origin))


def _plain(item: Any) -> Any:
    return item.view(np.ndarray) if isinstance(item, PartlyWritten) else item


def _mask_of(item: Any) -> Mask:
    if isinstance(item, PartlyWritten) and item.unwritten is not None:
        return item.unwritten.mask(_plain(item))
    return np.zeros(np.shape(item), bool)


def _use(*items: Any) -> None:
    for item in items:
        if isinstance(item, PartlyWritten) and item.unwritten and _mask_of(item).any():
            raise item.unwritten.origin.fault()


def _moved_mask(function: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """Return the mask of a function's result, if the function only picks or moves elements."""
    if not arguments or options.get("out") is not None:
        return None
    first, *rest = arguments
    along = {name: options[name] for name in ("axis", "shift") if name in options}
    if function is np.where:
        return _mask_of(first) | np.where(_plain(first), *map(_mask_of, rest))
    if function is np.concatenate:
        return np.concatenate([_mask_of(item) for item in first], *rest[:1], **along)
    if function is np.roll:
        return np.roll(_mask_of(first), *rest, **along)
    return _mask_of(first) if function is np.copy else None


def _result_mask(ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Mask:
    masks = [_mask_of(item) for item in inputs]
    if method in ("reduce", "accumulate"):
        along = {name: options[name] for name in ("axis", "keepdims", "where") if name in options}
        return np.asarray(getattr(np.logical_or, method)(masks[0], **along))
    if ufunc is np.matmul and not {"axes", "axis"} & options.keys():
        return np.asarray(masks[0] @ np.ones_like(masks[1]) | np.ones_like(masks[0]) @ masks[1])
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


def _moving(name: str) -> Callable[..., Any]:
    def move(self: "PartlyWritten", *arguments: Any, **options: Any) -> Any:
        _use(*arguments)
        plain, unwritten = _plain(self), self.unwritten
        result = getattr(plain, name)(*arguments, **options)
        if unwritten is None or options.get("out") is not None:
            return result
        if isinstance(result, np.ndarray) and unwritten.covers(result):
            return watch(result, unwritten)
        # The order of the result may follow the layout.
        (mask := np.empty_like(plain, bool))[...] = _mask_of(self)
        options.pop("copy", None)
        moved = np.asarray(getattr(mask, name)(*arguments, **options))
        return _with_mask(result, moved, unwritten.origin)

    return move


def _searching(name: str) -> Callable[..., Any]:
    def search(self: "PartlyWritten", axis: Any = None, out: Any = None, **options: Any) -> Any:
        result = getattr(_plain(self), name)(axis, out, **options)
        if self.unwritten is None or out is not None:
            return result
        return _with_mask(result, _mask_of(self).any(axis, **options), self.unwritten.origin)

    return search


def _ordering(name: str, axis_place: int) -> Callable[..., Any]:
    """One unwritten element may move any other of its line."""

    def order(self: "PartlyWritten", *arguments: Any, **options: Any) -> Any:
        mask = _mask_of(self)
        result = getattr(_plain(self), name)(*arguments, **options)
        if self.unwritten is None or not self.ndim:
            return result
        axis = (*arguments[axis_place:], options.get("axis", -1))[0]
        lines = mask.any() if axis is None else mask.any(axis, keepdims=True)
        if result is None:
            return self.unwritten.spoil(_plain(self), np.broadcast_to(lines, self.shape))
        return _with_mask(result, np.asarray(lines), self.unwritten.origin)

    return order


class PartlyWritten(np.ndarray[Any, Any]):
    unwritten: Unwritten | None = None

    def __array_finalize__(self, source: Any) -> None:
        unwritten = (
            getattr(source, "unwritten", None) if isinstance(source, PartlyWritten) else None
        )
        self.unwritten = unwritten if unwritten and unwritten.covers(self) else None

    def __getitem__(self, key: Any) -> Any:
        _use(*key if isinstance(key, tuple) else [key])
        result, unwritten = _plain(self)[key], self.unwritten
        if unwritten is None:
            return result
        if isinstance(result, np.ndarray) and unwritten.covers(result):
            return watch(result, unwritten)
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
        is_positions = function is np.where and len(arguments) == 1
        if (
            function in _COUNTERS
            or is_positions
            or (function in _CONSUMERS and np.isscalar(result))
        ):
            _use(*arguments)
        elif self.unwritten and (mask := _moved_mask(function, arguments, options)) is not None:
            return _with_mask(_plain(result), mask, self.unwritten.origin)
        return result

    def nonzero(self) -> Any:
        _use(self)
        return _plain(self).nonzero()

    flatten = _moving("flatten")
    ravel = _moving("ravel")
    reshape = _moving("reshape")
    repeat = _moving("repeat")
    take = _moving("take")
    argmax = _searching("argmax")
    argmin = _searching("argmin")
    argsort = _ordering("argsort", axis_place=0)
    sort = _ordering("sort", axis_place=0)
    partition = _ordering("partition", axis_place=1)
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
            return iter(self.view(np.ndarray))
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
