"""What `lanewise bench` and the repository's bench/ time."""

from collections.abc import Callable
from typing import Any, NamedTuple

Shape = tuple[int, ...]

_EXACT = 0.5


class Case(NamedTuple):
    """`run(xp, *inputs)` on float32 inputs, where `xp` is an Array API namespace with `nn`.

    `shapes` gives the inputs' shapes for a side. A result is checked at some positions of one
    axis; `lines` has that axis of the result and then of each input, or None for "all of it".
    Errors count in ulps of each element or, if terms cancel in it, of a typical one. A case that
    `is_fused` goes through each library's compiler.
    """

    name: str
    run: Callable[..., Any]
    shapes: Callable[[int], list[Shape]]
    lines: tuple[int | None, ...] = (0, 0)
    ulps: float = _EXACT
    cancels: bool = False
    is_compute_bound: bool = False
    is_fused: bool = False


def _squares(count: int = 1) -> Callable[[int], list[Shape]]:
    return lambda side: [(side, side)] * count


def _rows_of(length: int) -> Callable[[int], list[Shape]]:
    return lambda side: [(max(side * side // length // 4, 1) * 4, length)]


def _with_parameters(count: int) -> Callable[[int], list[Shape]]:
    return lambda side: [(side, side), *[(side,)] * count]


def _reduction(
    name: str, function: str, axis: int, shapes: Callable[[int], list[Shape]] | None = None
) -> Case:
    is_exact = function in ("min", "argmax")
    return Case(
        name,
        lambda xp, x: getattr(xp, function)(x, axis=axis),
        shapes or _squares(),
        lines=(0, 1 - axis),
        ulps=_EXACT if is_exact else 64,
        cancels=function == "sum",
    )


def _softmax(name: str, shapes: Callable[[int], list[Shape]], axis: int = 1) -> Case:
    return Case(name, lambda xp, x: xp.nn.softmax(x, axis), shapes, (1 - axis,) * 2, ulps=16)


def _gelu_of_primitives(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
    y = x * weight + bias
    return 0.5 * y * (1 + xp.tanh(0.7978845608028654 * (y + 0.044715 * y * y * y)))


def _softmax_of_primitives(xp: Any, x: Any) -> Any:
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1, keepdims=True)


def _layer_norm_of_primitives(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
    centered = x - xp.mean(x, axis=-1, keepdims=True)
    variance = xp.mean(centered * centered, axis=-1, keepdims=True)
    return centered / xp.sqrt(variance + 1e-5) * weight + bias


_NORM: dict[str, Any] = {"ulps": 16, "cancels": True}
_AFFINE: dict[str, Any] = {"shapes": _with_parameters(2), "lines": (0, 0, None, None), **_NORM}

HEADLINE = [
    _softmax("softmax", _squares()),
    Case("layer_norm", lambda xp, *inputs: xp.nn.layer_norm(*inputs), **_AFFINE),
    Case("gelu", lambda xp, x: xp.nn.gelu(x), _squares(), ulps=8),
    _reduction("sum of rows", "sum", 1),
    _reduction("sum of columns", "sum", 0),
    _reduction("min of rows", "min", 1),
    _reduction("min of columns", "min", 0),
]
"""The cases that the CPU's speed target is stated for."""

FUSED = [
    Case("fused gelu", _gelu_of_primitives, **_AFFINE, is_fused=True),
    Case("fused softmax", _softmax_of_primitives, _squares(), ulps=16, is_fused=True),
    Case("fused layer_norm", _layer_norm_of_primitives, **_AFFINE, is_fused=True),
]

CASES = [
    *HEADLINE,
    *FUSED,
    Case("add", lambda xp, x, y: x + y, _squares(2), (0, 0, 0)),
    Case("add a row", lambda xp, x, y: x + y, _with_parameters(1), (0, 0, None)),
    Case("add a transpose", lambda xp, x, y: x + y.T, _squares(2), (0, 0, 1)),
    Case("transpose", lambda xp, x: xp.contiguous(x.T), _squares(), (0, 1)),
    Case("exp", lambda xp, x: xp.exp(x), _squares(), ulps=4),
    Case("tanh", lambda xp, x: xp.tanh(x), _squares(), ulps=4),
    Case("gelu by tanh", lambda xp, x: xp.nn.gelu(x, approximate="tanh"), _squares(), ulps=128),
    Case("sum", lambda xp, x: xp.sum(x), _squares(), (None, None), ulps=1024),
    _reduction("sum of rows of 3", "sum", 1, _rows_of(3)),
    _reduction("sum of 2 columns", "sum", 0, _rows_of(2))._replace(ulps=1024),
    _reduction("var of rows", "var", 1),
    _reduction("argmax of rows", "argmax", 1),
    _softmax("softmax of rows of 128", _rows_of(128)),
    _softmax("softmax of columns", _squares(), axis=0),
    Case("log_softmax", lambda xp, x: xp.nn.log_softmax(x, 1), _squares(), ulps=4),
    Case(
        "rms_norm",
        lambda xp, *inputs: xp.nn.rms_norm(*inputs),
        _with_parameters(1),
        (0, 0, None),
        **_NORM,
    ),
    Case(
        "matmul",
        lambda xp, a, b: a @ b,
        lambda side: [(max(side // 4, 1),) * 2] * 2,
        (0, 0, None),
        ulps=1024,
        cancels=True,
        is_compute_bound=True,
    ),
]
