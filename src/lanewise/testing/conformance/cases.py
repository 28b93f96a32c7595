"""A seeded call of each function of the library, for any namespace `xp` and a `Draw` `d`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lanewise.testing.conformance.draws import Draw

Call = Callable[[Any, Draw], Any]

# By NumPy's letters for the kinds of dtype.
ALL, NUMBERS, ORDERED, REAL, INEXACT, FLOATS = "biufc", "iufc", "biuf", "iuf", "fc", "f"


class Case(NamedTuple):
    kinds: str
    call: Call


CASES: dict[str, Case] = {}


def _each(kinds: str, names: str, call: Callable[[Any, Draw], Any]) -> None:
    """Add a case for each name. `call` gets the function of that name."""
    for name in names.split():
        *path, last = name.split(".")

        def run(xp: Any, d: Draw, path: list[str] = path, last: str = last) -> Any:
            return call(getattr(getattr(xp, path[0]) if path else xp, last), d)

        CASES[last] = Case(kinds, run)


def _case(kinds: str) -> Callable[[Call], None]:
    return lambda call: CASES.update({call.__name__.lstrip("_"): Case(kinds, call)})


UNARY = {
    ALL: "abs isfinite isinf isnan logical_not real imag",
    NUMBERS: "conj negative positive round sign square",
    REAL: "ceil floor trunc",
    "biu": "bitwise_invert",
    FLOATS: "signbit",
    INEXACT: "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10 reciprocal "
    "sin sinh sqrt tan tanh",
}
BINARY = {
    ALL: "add equal logical_and logical_or logical_xor multiply not_equal",
    NUMBERS: "divide subtract",
    ORDERED: "greater greater_equal less less_equal maximum minimum",
    REAL: "floor_divide remainder",
    "biu": "bitwise_and bitwise_or bitwise_xor",
    "iu": "bitwise_left_shift bitwise_right_shift",
    FLOATS: "atan2 copysign hypot logaddexp nextafter",
}
for _kinds, _names in UNARY.items():
    _each(_kinds, _names, lambda f, d: f(d.array()))
for _kinds, _names in BINARY.items():
    _each(_kinds, _names, lambda f, d: f(*d.broadcastable(2)))
_each(NUMBERS, "pow", lambda f, d: f((x := d.array()), d.array(x.shape) ** 2))
_each(REAL, "clip", lambda f, d: f(*d.broadcastable(3)))
_each(ALL, "where", lambda f, d: f(d.mask((xs := d.broadcastable(2))[0].shape), *xs))

_each(ALL, "sum prod all any count_nonzero", lambda f, d: _reduce(f, d, d.array()))
_each(ORDERED, "min max", lambda f, d: _reduce(f, d, d.array(full=True)))
_each(INEXACT, "mean var std", lambda f, d: _reduce(f, d, d.array()))
_each(ORDERED, "argmin argmax", lambda f, d: _along(f, d, full=True, keepdims=d.flag()))
_each(ALL, "cumulative_sum cumulative_prod", lambda f, d: _along(f, d, include_initial=d.flag()))
_each(ALL, "diff", lambda f, d: _along(f, d, n=d.integer(0, 2)))
_each(ALL, "sort argsort", lambda f, d: _along(f, d, descending=d.flag()))
_each(ALL, "unique_all unique_counts unique_inverse unique_values", lambda f, d: f(d.array()))
_each(ALL, "nonzero", lambda f, d: f(d.array(lowest_rank=1)))
_each(ALL, "isin", lambda f, d: f((x := d.array()), x[d.mask(x.shape)], invert=d.flag()))
_each(ALL, "flip", lambda f, d: f((x := d.array()), axis=d.axes(x)))
_each(ALL, "roll", lambda f, d: f((x := d.array(lowest_rank=1)), d.integer(-9, 9), axis=d.axis(x)))
_each(ALL, "tile", lambda f, d: f(d.array(d.shape(0, 2)), d.shape(0, 2)))
_each(ALL, "tril triu", lambda f, d: f(d.array(lowest_rank=2), k=d.integer(-7, 7)))
_each(ALL, "unstack", lambda f, d: _along(f, d))
_each(ALL, "meshgrid", lambda f, d: f(*(d.array(d.shape(1, 1)) for _ in range(d.integer(1, 3)))))
_each(ALL, "eye", lambda f, d: f(*d.shape(1, 2), k=d.integer(-7, 7), dtype=d.dtype))
_each(NUMBERS, "arange", lambda f, d: f(*d.shape(1, 3, full=True), dtype=d.dtype))
_each(
    INEXACT, "linspace", lambda f, d: f(-1, 2.5, d.integer(0, 9), dtype=d.dtype, endpoint=d.flag())
)
_each(NUMBERS, "vecdot", lambda f, d: f((x := d.array(lowest_rank=1)), d.array(x.shape[-1:])))
_each(FLOATS, "nn.softmax nn.log_softmax", lambda f, d: _along(f, d))
_each(FLOATS, "nn.gelu", lambda f, d: f(d.array(), approximate="tanh" if d.flag() else "none"))
_each(FLOATS, "nn.layer_norm", lambda f, d: _norm(f, d, d.integer(0, 2)))
_each(FLOATS, "nn.rms_norm", lambda f, d: _norm(f, d, d.integer(0, 1)))
_each(ALL, "nn.embedding", lambda f, d: f(d.indices(d.shape(), 0, 5), d.array((5, 3))))


def _reduce(function: Any, d: Draw, x: Any) -> Any:
    return function(x, axis=d.axes(x), keepdims=d.flag())


def _along(function: Any, d: Draw, full: bool = False, **keywords: Any) -> Any:
    x = d.array(lowest_rank=1, full=full)
    return function(x, axis=d.axis(x), **keywords)


def _norm(function: Any, d: Draw, parameters: int) -> Any:
    x = d.array(lowest_rank=1)
    return function(x, *(d.array(x.shape[-1:]) for _ in range(parameters)), eps=0.01)


@_case(ALL)
def _astype(xp: Any, d: Draw) -> Any:
    return xp.astype(d.array(), xp.bool), xp.astype(d.mask(d.shape()), d.dtype)


@_case(ALL)
def _concat(xp: Any, d: Draw) -> Any:
    x = d.array(lowest_rank=1)
    return xp.concat([x, x[:2], d.array(x.shape)]), xp.stack([x, x], axis=d.axis(x))


@_case(ALL)
def _repeat(xp: Any, d: Draw) -> Any:
    x = d.array(lowest_rank=1)
    axis = d.axis(x)
    return xp.repeat(x, d.indices((x.shape[axis],), 0, 4), axis=axis), xp.repeat(x, 2)


@_case(ORDERED)
def _searchsorted(xp: Any, d: Draw) -> Any:
    table = xp.sort(d.array(d.shape(1, 1)))
    return [
        xp.searchsorted(table, x, side=s) for s in ("left", "right") for x in (table, d.array())
    ]


@_case(ALL)
def _take(xp: Any, d: Draw) -> Any:
    x = d.array(lowest_rank=1, full=True)
    axis, order = d.axis(x), d.indices(x.shape, -x.shape[0], x.shape[0])
    indices = d.indices(d.shape(0, 2), -x.shape[axis], x.shape[axis])
    return xp.take(x, indices, axis=axis), xp.take_along_axis(x, order, axis=0)


def _key(d: Draw, x: Any) -> tuple[Any, ...]:
    """Return an index with every kind of part."""
    if d.integer(0, 3) == 0:
        skipped = d.integer(0, x.ndim)
        return (*[slice(None)] * skipped, d.mask(x.shape[skipped : d.integer(skipped, x.ndim)]))
    shape, key = d.shape(0, 2), []
    for size in x.shape[: d.integer(1, x.ndim)]:
        parts = [
            d.indices(shape[d.integer(0, len(shape)) :], -size, size),
            d.indices(shape, -size, size),
            d.integer(-size, size - 1),
            slice(d.integer(-3, 3), None, d.integer(1, 2) * (-1) ** d.flag()),
        ]
        key += [None] * (d.integer(0, 5) == 0) + [parts[d.integer(0, 3)]]
    return tuple(key)


@_case(ALL)
def _getitem(xp: Any, d: Draw) -> Any:
    x = d.array(lowest_rank=1, full=True)
    return [x[_key(d, x)] for _ in range(4)]


@_case(ALL)
def _setitem(xp: Any, d: Draw) -> Any:
    x = d.array(lowest_rank=1, full=True)
    for _ in range(4):
        shape = x[key := _key(d, x)].shape
        x[key] = d.array(shape[d.integer(0, len(shape)) :])
    return x


@_case(NUMBERS)
def _matmul(xp: Any, d: Draw) -> Any:
    a = d.array(lowest_rank=1)
    return a @ d.array((*a.shape[:-2], a.shape[-1], 3)), a @ d.array(a.shape[-1:])


@_case(NUMBERS)
def _tensordot(xp: Any, d: Draw) -> Any:
    a = d.array()
    axes = d.axes(a) or ()
    b = d.array((2, *(a.shape[axis] for axis in axes)))
    return xp.tensordot(a, b, axes=(axes, tuple(range(1, b.ndim))))


@_case(NUMBERS)
def _scatter_add(xp: Any, d: Draw) -> Any:
    target, shape = d.array(lowest_rank=1, full=True), d.shape(0, 2)
    indices = d.indices(shape, 0, target.shape[0])
    return xp.nn.scatter_add(target, indices, d.array(shape + target.shape[1:]))


@_case(FLOATS)
def _cross_entropy(xp: Any, d: Draw) -> Any:
    logits = d.array((*d.shape(0, 2), 5))
    labels, reduction = d.indices(logits.shape[:-1], 0, 5), ("mean", "sum", "none")[d.integer(0, 2)]
    return xp.nn.cross_entropy(logits, labels, reduction=reduction, ignore_index=1)


@_case(FLOATS)
def _attention(xp: Any, d: Draw) -> Any:
    q = d.array((*d.shape(1, 3), 5))
    keys = q.shape[-2] + d.integer(1, 40)
    k, v = d.array((*q.shape[:-2], keys, 5)), d.array((keys, 3))
    return xp.nn.attention(q, k, v, causal=d.flag())
