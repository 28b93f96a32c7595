"""Python's numbers for unwritten elements, as a loop or `tolist` hands them out.

Either may fetch an element that is never used, so only computing with one is a fault.
"""

import functools
from typing import Any, NoReturn

import numpy as np

from lanewise.devices.sim.checks.host.origins import Origin

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow")
_BINARY = (*_ARITHMETIC, "lshift", "rshift", "and", "or", "xor")
_USES = (
    *_BINARY,
    *(f"r{name}" for name in _BINARY),
    *("eq", "ne", "lt", "le", "gt", "ge", "hash", "bool", "int", "index", "float", "complex"),
    *("neg", "pos", "abs", "invert", "round", "array_ufunc"),
)


def _use(self: Any, *arguments: Any, **options: Any) -> NoReturn:
    raise self.origin.fault()


@functools.cache
def _unusable(kind: type) -> type:
    methods: dict[str, Any] = {
        f"__{name}__": _use for name in _USES if name != "index" or kind is int
    }
    methods["__reduce__"] = lambda self: (kind, self.__getnewargs__())
    return type(f"Unwritten{kind.__name__.title()}", (kind,), methods)


def unwritten_number(value: Any, origin: Origin) -> Any:
    """Return a number that can be shown and saved, but not used. Any other value stays as it is."""
    plain = value.item() if isinstance(value, np.generic) else value
    if type(plain) not in (bool, int, float, complex):
        return value
    kind: Any = int if isinstance(plain, bool) else type(plain)
    number = _unusable(kind)(plain)
    number.origin = origin
    return number
