"""Arithmetic for numba loops, in forms that LLVM vectorizes. numba's `min` and `exp` are not."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

Scalar = Callable[..., Any]

OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
"""With these nothing raises or refers to numba's runtime, so the code loads without numba."""

# ln 2 in two parts. The first is so short that its product with any exponent is exact.
_LN2_PARTS = {
    4: (0.693359375, -2.1219444005469057e-4),
    8: (0.6931471803691238, 1.9082149292705877e-10),
}
_ROOT_HALF = (0.7071067811865476, -4.833646656726457e-17)
_TAYLOR_DEGREE = {4: 7, 8: 13}


def _binary(on_floats: Scalar, on_integers: Scalar) -> Any:
    """Return an operation whose result has its first operand's type; numba would widen it."""

    def typed(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            if isinstance(a, numba.types.Float):
                return on_floats(builder, *values)
            return on_integers(builder, *values, a.signed)

        return a(a, a), generate

    return intrinsic(typed)


def _call(name: str, builder: Any, *values: Any) -> Any:
    kind = values[0].type
    signature = ir.FunctionType(kind, [kind] * len(values))
    return builder.call(builder.module.declare_intrinsic(name, [kind], signature), values)


def _extreme(name: str) -> Any:
    return _binary(
        lambda builder, a, b: _call(f"llvm.{name}imum", builder, a, b),
        lambda builder, a, b, signed: _call(f"llvm.{'s' if signed else 'u'}{name}", builder, a, b),
    )


add = _binary(
    lambda builder, a, b: builder.fadd(a, b, flags=("reassoc",)),
    lambda builder, a, b, signed: builder.add(a, b),
)
"""A sum that may be taken in any order."""

multiply = _binary(
    lambda builder, a, b: builder.fmul(a, b, flags=("reassoc",)),
    lambda builder, a, b, signed: builder.mul(a, b),
)

minimum, maximum = _extreme("min"), _extreme("max")
"""These keep a NaN."""


@intrinsic  # type: ignore[untyped-decorator]
def _multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, a, a), lambda _, builder, __, values: _call("llvm.fmuladd", builder, *values)


@intrinsic  # type: ignore[untyped-decorator]
def _fused_multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, a, a), lambda _, builder, __, values: _call("llvm.fma", builder, *values)


@intrinsic  # type: ignore[untyped-decorator]
def _to_exponent(_: Any, x: Any) -> Any:
    """Shift a float's lowest bits into the place of its exponent."""
    bits = ir.IntType(x.bitwidth)
    places = bits(np.finfo(str(x)).nmant)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shifted = builder.shl(builder.bitcast(values[0], bits), places)
        return builder.bitcast(shifted, values[0].type)

    return x(x), generate


def inlined(function: Scalar) -> Scalar:
    """Compile a function into its callers."""
    return numba.njit(forceinline=True, **OPTIONS)(function)  # type: ignore[no-any-return]


def exp(dtype: str) -> Scalar:
    """Return e to the x for float32 or float64, as 2^n times a polynomial of x - n ln 2."""
    real, info = np.dtype(dtype).type, np.finfo(dtype)
    zero, half, log2_e = real(0), real(0.5), real(1 / math.log(2))
    ln2_high, ln2_low = map(real, _LN2_PARTS[info.dtype.itemsize])
    degree = _TAYLOR_DEGREE[info.dtype.itemsize]
    highest, *coefficients = (real(1 / math.factorial(k)) for k in range(degree, -1, -1))
    rest = tuple(coefficients)
    overflows = real((info.maxexp + 1) * math.log(2))
    vanishes = real((info.minexp - info.nmant - 1) * math.log(2))
    # Adding this rounds to an integer, and leaves that integer's biased form in the lowest bits.
    rounder = real(1.5 * 2**info.nmant + info.maxexp - 1)

    def scalar(x: Any) -> Any:
        # A product that underflows is very slow, and masks fill tensors with -infinity.
        is_zero = x < vanishes
        x = zero if is_zero else x
        x = overflows if x > overflows else x
        n = _multiply_add(x, log2_e, rounder) - rounder
        r = _multiply_add(n, -ln2_low, _multiply_add(n, -ln2_high, x))
        y = highest
        for k in range(degree):
            y = _multiply_add(y, r, rest[k])
        # 2^n comes as two factors, because it may itself be out of range.
        first = _multiply_add(n, half, rounder)
        second = n - (first - rounder) + rounder
        return zero if is_zero else y * _to_exponent(first) * _to_exponent(second)

    return inlined(scalar)


def _gelu_by_erfc(x: float) -> float:
    x = maximum(x, -40.0)
    z = x * -_ROOT_HALF[0]
    # erfc magnifies the rounding error of z by 2 * z * z.
    lost = _fused_multiply_add(x, -_ROOT_HALF[0], -z) - x * _ROOT_HALF[1]
    return x / 2 * (1 - 2 * z * lost if z > 1 else 1.0) * math.erfc(z)


def gelu(dtype: str) -> Scalar:
    """Return x times the normal distribution function of x."""
    if dtype == "float64":
        return inlined(_gelu_by_erfc)
    real, power = np.float32, exp(dtype)
    one, half, scale, end = real(1), real(0.5), real(4), real(14.5)

    def scaled_tail(t: float) -> float:
        z = 4 / t - 4
        return math.erfc(z / math.sqrt(2)) / 2 * math.exp(z * z / 2) / t

    # With t = 4 / (4 + z), the tail beyond z is exp(-z * z / 2) * t * a polynomial of t - 1/2.
    span = (4 / (4 + float(end)) - 0.5, 0.5)
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(lambda u: scaled_tail(u + 0.5)), 9, span)
    highest, *coefficients = map(real, fit.convert(kind=np.polynomial.Polynomial).coef[::-1])
    rest, degree = tuple(coefficients), len(coefficients)

    def scalar(x: Any) -> Any:
        x = -end if x < -end else x
        z = end if x > end else abs(x)
        t = scale / (scale + z)
        y = highest
        for k in range(degree):
            y = _multiply_add(y, t - half, rest[k])
        # Without what rounding took from the square, the tail would be off by z * z / 2 ulps.
        square = z * z
        lost = _fused_multiply_add(z, z, -square)
        y, density = y * _multiply_add(t * -half, lost, t), power(square * -half)
        return x * y * density if x < 0 else x * (one - y * density)

    return inlined(scalar)


def gelu_tanh(dtype: str) -> Scalar:
    """Return GELU's tanh form, as x times a sigmoid."""
    real, power = np.dtype(dtype).type, exp(dtype)
    one, end, linear = real(1), real(40), real(-math.sqrt(8 / math.pi))
    cubic = real(-math.sqrt(8 / math.pi) * 0.044715)

    def scalar(x: Any) -> Any:
        x = -end if x < -end else x
        return x / (one + power(x * _multiply_add(x * x, cubic, linear)))

    return inlined(scalar)
