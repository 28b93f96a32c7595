"""Vectors for numba loops. LLVM's own vectorizer takes no prefetch, and avoids AVX-512.

A vector has the same number of lanes on every CPU, and LLVM splits it into the registers there
are. Its operands must be of its dtype; a scalar among them is repeated.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 32
"""Two to four registers of floats, whose work hides each other's latency."""

_CACHE_LINE = 64
_PREFETCH_BYTES = 2048
_I32 = ir.IntType(32)

Generate = Callable[..., Any]


class Vector(numba.types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, LANES))


def _element(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, Vector) else kind


def _repeated(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _I32(0))
    return _shuffle(builder, first, [0] * LANES)


def _shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(lanes))(list(lanes)))


def call(builder: Any, name: str, *values: Any, result: Any = None) -> Any:
    """Call an LLVM intrinsic that is named for its first operand's type."""
    kind = values[0].type
    is_vector = isinstance(kind, ir.VectorType)
    suffix = f"v{kind.count}{kind.element.intrinsic_name}" if is_vector else kind.intrinsic_name
    return _call(builder, f"{name}.{suffix}", result or kind, values)


def _call(builder: Any, name: str, result: Any, values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def lanewise(generate: Generate, result: Any = None) -> Any:
    """Return a function of 2 or 3 vectors or scalars, from `generate(builder, dtype, *values)`.

    The result has the last operand's dtype, unless `result` is given; numba would widen it.
    """

    def typed(*kinds: Any) -> Any:
        dtype, is_vector = _element(kinds[-1]), any(isinstance(kind, Vector) for kind in kinds)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = [_repeated(builder, value) for value in values] if is_vector else values
            return generate(builder, dtype, *operands)

        return (Vector(result or dtype) if is_vector else result or dtype)(*kinds), lower

    if generate.__code__.co_argcount == 4:
        return intrinsic(lambda _, a, b: typed(a, b))
    return intrinsic(lambda _, a, b, c: typed(a, b, c))


def _is_float(dtype: Any) -> bool:
    return isinstance(dtype, numba.types.Float)


def _arithmetic(name: str) -> Any:
    return lanewise(lambda builder, t, a, b: getattr(builder, "f" * _is_float(t) + name)(a, b))


def _extreme(name: str) -> Any:
    def generate(builder: Any, dtype: Any, a: Any, b: Any) -> Any:
        if _is_float(dtype):
            return call(builder, f"llvm.{name}imum", a, b)
        return call(builder, f"llvm.{'s' if dtype.signed else 'u'}{name}", a, b)

    return lanewise(generate)


def _comparison(symbol: str) -> Any:
    return lanewise(lambda builder, _, a, b: builder.fcmp_ordered(symbol, a, b), numba.boolean)


add, subtract, multiply = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")
minimum, maximum = _extreme("min"), _extreme("max")
"""These keep a NaN, at the cost of several instructions."""

where = lanewise(lambda builder, _, mask, a, b: builder.select(mask, a, b))
multiply_add = lanewise(lambda builder, _, a, b, c: call(builder, "llvm.fmuladd", a, b, c))
fused_multiply_add = lanewise(lambda builder, _, a, b, c: call(builder, "llvm.fma", a, b, c))
copysign = lanewise(lambda builder, _, a, b: call(builder, "llvm.copysign", a, b))


def _overload(symbol: Callable[..., Any], function: Any) -> None:
    @overload(symbol, jit_options={"forceinline": True, "error_model": "numpy"})
    def on_vectors(a, b):  # type: ignore[no-untyped-def]
        if isinstance(a, Vector) or isinstance(b, Vector):
            return lambda a, b: function(a, b)
        return None


_overload(operator.add, add)
_overload(operator.mul, multiply)
_overload(operator.sub, subtract)
_overload(operator.truediv, _arithmetic("div"))
_overload(operator.lt, _comparison("<"))
_overload(operator.gt, _comparison(">"))


@intrinsic  # type: ignore[untyped-decorator]
def repeat(_: Any, value: Any) -> Any:
    """Return a vector of one number."""
    return Vector(value)(value), lambda _, builder, __, values: _repeated(builder, *values)


@intrinsic  # type: ignore[untyped-decorator]
def convert(_: Any, vector: Any, to: Any) -> Any:
    """Return a vector in another dtype, such as `np.float64`."""
    source, target = vector.dtype, to.instance_type

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if source == target:
            return values[0]
        if _is_float(source):
            cast = builder.fpext if target.bitwidth > source.bitwidth else builder.fptrunc
        elif _is_float(target):
            cast = builder.sitofp if source.signed else builder.uitofp
        else:
            cast = builder.sext if source.signed else builder.zext
        return cast(values[0], context.get_value_type(signature.return_type))

    return Vector(target)(vector, to), lower


@intrinsic  # type: ignore[untyped-decorator]
def to_exponent(_: Any, vector: Any) -> Any:
    """Shift each float's lowest bits into the place of its exponent."""
    bits = ir.VectorType(ir.IntType(vector.dtype.bitwidth), LANES)
    places = bits([np.finfo(str(vector.dtype)).nmant] * LANES)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(
            builder.shl(builder.bitcast(values[0], bits), places), values[0].type
        )

    return vector(vector), lower


@intrinsic  # type: ignore[untyped-decorator]
def fold(typing: Any, combine: Any, vector: Any) -> Any:
    """Combine a vector's lanes pairwise, in a fixed order."""
    step = combine.get_call_type(typing, (vector, vector), {})

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total, function = values[1], context.get_function(combine, step)
        for shift in range(1, LANES.bit_length()):
            partners = [lane ^ LANES >> shift for lane in range(LANES)]
            total = function(builder, (total, _shuffle(builder, total, partners)))
        return builder.extract_element(total, _I32(0))

    return vector.dtype(combine, vector), lower


def _first_lanes(builder: Any, count: Any) -> Any:
    numbers = ir.VectorType(_I32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", numbers, _repeated(builder, builder.trunc(count, _I32)))


def _access(builder: Any, count: Any, whole: Callable[[], Any], some: Generate) -> None:
    """Masks are slow on some CPUs, so only the end of a run uses them."""
    is_whole = builder.icmp_signed(">=", count, count.type(LANES))
    with builder.if_else(is_whole, likely=True) as (then, otherwise):
        with then:
            whole()
        with otherwise:
            some(_first_lanes(builder, count))


def _masked(verb: str, vector: Any) -> str:
    return f"llvm.masked.{verb}.v{LANES}{vector.element.intrinsic_name}.p0"


@intrinsic  # type: ignore[untyped-decorator]
def load(_: Any, x: Any, at: Any, count: Any, fill: Any) -> Any:
    """Read up to `count` elements from x[at] on. The other lanes get `fill`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        others = _repeated(builder, values[3])
        place = builder.bitcast(builder.gep(values[0], [values[1]]), others.type.as_pointer())
        result = cgutils.alloca_once(builder, others.type)

        def some(mask: Any) -> None:
            name = _masked("load", others.type)
            builder.store(_call(builder, name, others.type, (place, _I32(1), mask, others)), result)

        _access(
            builder, values[2], lambda: builder.store(builder.load(place, align=1), result), some
        )
        return builder.load(result)

    return Vector(x.dtype)(x, numba.intp, numba.intp, x.dtype), lower


@intrinsic  # type: ignore[untyped-decorator]
def store(_: Any, out: Any, at: Any, count: Any, vector: Any) -> Any:
    """Write up to `count` lanes from out[at] on."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        value = values[3]
        place = builder.bitcast(builder.gep(values[0], [values[1]]), value.type.as_pointer())

        def some(mask: Any) -> None:
            _call(
                builder, _masked("store", value.type), ir.VoidType(), (value, place, _I32(1), mask)
            )

        _access(builder, values[2], lambda: builder.store(value, place, align=1), some)

    return numba.void(out, numba.intp, numba.intp, Vector(out.dtype)), lower


@intrinsic  # type: ignore[untyped-decorator]
def keep(_: Any, count: Any, vector: Any, fill: Any) -> Any:
    """Return a vector's first `count` lanes, and `fill` in the others."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = cgutils.alloca_once_value(builder, values[1])

        def some(mask: Any) -> None:
            builder.store(builder.select(mask, values[1], _repeated(builder, values[2])), result)

        _access(builder, values[0], lambda: None, some)
        return builder.load(result)

    return vector(numba.intp, vector, vector.dtype), lower


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, x: Any, at: Any) -> Any:
    """Start to fetch the vector that lies a little past x[at]. It need not exist."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = builder.bitcast(builder.gep(values[0], [values[1]]), cgutils.voidptr_t)
        for offset in range(0, LANES * x.dtype.bitwidth // 8, _CACHE_LINE):
            line = builder.gep(start, [cgutils.intp_t(_PREFETCH_BYTES + offset)])
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), (line, _I32(0), _I32(3), _I32(1)))

    return numba.void(x, numba.intp), lower
