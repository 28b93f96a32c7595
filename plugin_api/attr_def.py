"""Typed attributes, declared as in "factor: float = 1.0" or "T: {float32, float64}"."""

import ast
import functools
import numbers
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lanewise.plugin_api import dtypes
from lanewise.plugin_api.errors import ArgumentTypeError, Error, InvalidArgumentError

_SPEC = re.compile(
    r"""\s*(?P<name>[a-zA-Z][a-zA-Z0-9_]*)\s*:\s*
    (?P<list>list\s*\(\s*)? (?P<kind>\w+|\{[^}]*\}) (?(list)\s*\))
    (?:\s*>=\s*(?P<minimum>-?\d+))? (?:\s*=\s*(?P<default>.+?))?\s*""",
    re.VERBOSE,
)
_TYPE_CLASSES = {
    "integer": dtypes.INTEGER,
    "floating": dtypes.FLOATING,
    "inexact": dtypes.FLOATING + dtypes.COMPLEX,
    "realnumbertype": dtypes.INTEGER + dtypes.FLOATING,
    "numbertype": dtypes.INTEGER + dtypes.FLOATING + dtypes.COMPLEX,
}


def _converter(accepted: Any, convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def checked(value: Any) -> Any:
        if not isinstance(value, accepted) or (isinstance(value, bool) and convert is not bool):
            raise TypeError
        return convert(value)

    return checked


def _as_shape(value: Any) -> tuple[int | None, ...] | None:
    if value is None:
        return None
    shape = tuple(None if size is None else operator.index(size) for size in value)
    if any(size is not None and size < 0 for size in shape):
        raise ValueError
    return shape


def _as_constant(value: Any) -> Any:
    array = np.array(value)
    dtypes.as_dtype(array.dtype)
    array.flags.writeable = False
    return array


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "bool": _converter((bool, np.bool_), bool),
    "float": _converter(numbers.Real, float),
    "int": _converter(numbers.Integral, int),
    "shape": _as_shape,
    "string": _converter(str, str),
    "tensor": _as_constant,
    "type": dtypes.as_dtype,
}


@dataclass(frozen=True)
class AttrDef:
    """One attribute of an op. `minimum` bounds an int's value or a list's length."""

    name: str
    kind: str
    is_list: bool = False
    allowed: tuple[Any, ...] | None = None
    minimum: int | None = None
    has_default: bool = False
    default: Any = None

    @classmethod
    @functools.lru_cache(maxsize=256)
    def parse(cls, spec: str) -> "AttrDef":
        """Read "name: kind [>= minimum] [= default]"."""
        match = _SPEC.fullmatch(spec)
        if match is None:
            raise InvalidArgumentError(
                f"cannot read the attribute {spec!r}; write 'name: kind [>= minimum] [= default]'"
            )
        try:
            kind, allowed = _parse_kind(match["kind"])
            minimum = None if match["minimum"] is None else int(match["minimum"])
            attr = cls(match["name"], kind, bool(match["list"]), allowed, minimum)
            if minimum is not None and not (attr.is_list or kind == "int"):
                raise InvalidArgumentError("only an int or a list has a minimum")
            if match["default"] is None:
                return attr
            default = attr.check(_literal(ast.parse(match["default"], mode="eval").body))
        except (Error, SyntaxError, ValueError) as error:
            raise InvalidArgumentError(f"cannot read the attribute {spec!r}: {error}") from None
        return replace(attr, has_default=True, default=default)

    @property
    def type_name(self) -> str:
        """The kind as it is written, such as "list(int)"."""
        return f"list({self.kind})" if self.is_list else self.kind

    def check(self, value: Any) -> Any:
        """Return `value` in its immutable standard form, or say what is wrong with it."""
        try:
            if self.is_list and isinstance(value, str):
                raise TypeError
            items = tuple(map(_CONVERTERS[self.kind], value if self.is_list else [value]))
        except (TypeError, ValueError, OverflowError):
            raise ArgumentTypeError(
                f"attribute {self.name!r} must be of kind {self.type_name}; got {value!r}"
            ) from None
        for item in items:
            if self.allowed is not None and item not in self.allowed:
                error = ArgumentTypeError if self.kind == "type" else InvalidArgumentError
                choices = ", ".join(map(str, self.allowed))
                raise error(f"attribute {self.name!r} must be one of {choices}; got {item}")
        if self.minimum is not None and (len(items) if self.is_list else items[0]) < self.minimum:
            bound = "have a length of" if self.is_list else "be"
            raise InvalidArgumentError(
                f"attribute {self.name!r} must {bound} at least {self.minimum}; got {value!r}"
            )
        return items if self.is_list else items[0]

    def to_dict(self) -> dict[str, Any]:
        """Describe the attribute in JSON's types."""
        described: dict[str, Any] = {"name": self.name, "type": self.type_name}
        if self.allowed is not None:
            described["allowed"] = _plain(self.allowed)
        if self.minimum is not None:
            described["minimum"] = self.minimum
        if self.has_default:
            described["default"] = _plain(self.default)
        return described


def _parse_kind(text: str) -> tuple[str, tuple[Any, ...] | None]:
    if text in _CONVERTERS:
        return text, None
    if text in _TYPE_CLASSES:
        return "type", _TYPE_CLASSES[text]
    if not text.startswith("{"):
        kinds = ", ".join([*_CONVERTERS, *_TYPE_CLASSES])
        raise InvalidArgumentError(f"{text!r} is not one of {kinds}")
    if "'" in text or '"' in text:
        return "string", tuple(map(str, ast.literal_eval(f"[{text[1:-1]}]")))
    members = [member.strip() for member in text[1:-1].split(",")]
    groups = [_TYPE_CLASSES.get(member) or (dtypes.as_dtype(member),) for member in members]
    return "type", tuple(dtype for group in groups for dtype in group)


def _literal(node: ast.expr) -> Any:
    """Evaluate a Python literal in which bare words, such as dtype names, stand for text."""
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    text = ast.unparse(node)
    if text in ("inf", "-inf", "nan"):
        return float(text)
    if isinstance(node, ast.Name):
        return {"true": True, "false": False}.get(text, text)
    return ast.literal_eval(node)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, np.dtype | complex) or (
        isinstance(value, float) and not np.isfinite(value)
    ):
        return str(value)
    return value
