"""Functions of vectors of float32 or float64, for numba's loops and for fused kernels alike.

Each factory takes the operations to build on, and the dtype's name.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Function = Callable[..., Any]


class Kit(NamedTuple):
    """Operations on vectors, besides the operators. `loops.simd` documents them."""

    inlined: Callable[[Function], Function]
    repeat: Function
    where: Function
    multiply_add: Function
    fused_multiply_add: Function
    copysign: Function
    to_exponent: Function


# ln 2 in two parts. The first is so short that its product with any exponent is exact.
_LN2_PARTS = {
    "float32": (0.693359375, -2.1219444005469057e-4),
    "float64": (0.6931471803691238, 1.9082149292705877e-10),
}


def _polynomial(kit: Kit, coefficients: Any, dtype: str) -> Function:
    repeat, multiply_add = kit.repeat, kit.multiply_add
    highest, *rest = map(np.dtype(dtype).type, coefficients)
    lower, degree = tuple(rest), len(rest)

    def evaluate(x: Any) -> Any:
        y = repeat(highest)
        for k in range(degree):
            y = multiply_add(y, x, lower[k])
        return y

    return kit.inlined(evaluate)


def _fit(function: Callable[[float], float], degree: int, low: float, high: float) -> Any:
    """Return the coefficients, from the highest, of a nearly best polynomial."""
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return fit.convert(kind=np.polynomial.Polynomial).coef[::-1]


def _expm1_over_x(dtype: str) -> list[float]:
    """Return the coefficients of (e to the x - 1) / x, for |x| <= ln 2 / 2."""
    if dtype == "float64":
        return [1 / math.factorial(k) for k in range(13, 0, -1)]
    return list(_fit(lambda x: math.expm1(x) / x, 5, -0.35, 0.35))


def _exp_near_zero(kit: Kit, dtype: str) -> Function:
    """Return e to the x for |x| <= ln 2 / 2. It is exactly 1 at 0."""
    return _polynomial(kit, [*_expm1_over_x(dtype), 1], dtype)


def _rounder(dtype: str, extra_bias: int = 0) -> Any:
    """Adding this rounds to an integer, and leaves that as an exponent in the lowest bits."""
    info = np.finfo(dtype)
    return np.dtype(dtype).type(1.5 * 2**info.nmant + info.maxexp - 1 + extra_bias)


def exp(kit: Kit, dtype: str) -> Function:
    """Return e to the x, as 2^n times a polynomial of x - n ln 2."""
    where, multiply_add, to_exponent = kit.where, kit.multiply_add, kit.to_exponent
    real, info = np.dtype(dtype).type, np.finfo(dtype)
    zero, half, log2_e = real(0), real(0.5), real(1 / math.log(2))
    ln2_high, ln2_low = map(real, _LN2_PARTS[dtype])
    near_zero, rounder = _exp_near_zero(kit, dtype), _rounder(dtype)
    overflows = real((info.maxexp + 1) * math.log(2))
    vanishes = real((info.minexp - info.nmant - 1) * math.log(2))

    def vector(x: Any) -> Any:
        # A product that underflows is very slow, and masks fill tensors with -infinity.
        is_zero = x < vanishes
        x = where(is_zero, zero, where(x > overflows, overflows, x))
        n = multiply_add(x, log2_e, rounder) - rounder
        y = near_zero(multiply_add(n, -ln2_low, multiply_add(n, -ln2_high, x)))
        # 2^n comes as two factors, because it may itself be out of range.
        first = multiply_add(n, half, rounder)
        second = n - (first - rounder) + rounder
        return where(is_zero, zero, y * to_exponent(first) * to_exponent(second))

    return kit.inlined(vector)


def tanh(kit: Kit, dtype: str) -> Function:
    """Return the hyperbolic tangent, as t / (t + 2) for t = expm1(2 * |x|)."""
    _, _, where, multiply_add, _, copysign, to_exponent = kit
    real, rounder = np.dtype(dtype).type, _rounder(dtype)
    one, two, end, log2_e = map(real, (1, 2, 40, 1 / math.log(2)))
    ln2_high, ln2_low = map(real, _LN2_PARTS[dtype])
    slope = _polynomial(kit, _expm1_over_x(dtype), dtype)

    def vector(x: Any) -> Any:
        z = copysign(x + x, one)
        z = where(z > end, end, z)
        biased = multiply_add(z, log2_e, rounder)
        n, power = biased - rounder, to_exponent(biased)
        rest = multiply_add(n, -ln2_low, multiply_add(n, -ln2_high, z))
        t = multiply_add(slope(rest) * rest, power, power - one)
        return copysign(t / (t + two), x)

    return kit.inlined(vector)


def gelu(kit: Kit, dtype: str) -> Function:
    """Return x times the normal distribution function of x. The dtype must be float32."""
    _, _, where, multiply_add, fused_multiply_add, copysign, to_exponent = kit
    real, headroom, end = np.float32, 40, np.float32(14.5)
    zero, one, half, four, log2_e = map(real, (0, 1, 0.5, 4, 1 / math.log(2)))
    ln2_high, ln2_low = map(real, _LN2_PARTS[dtype])
    near_zero, rounder = _exp_near_zero(kit, dtype), _rounder(dtype, headroom)

    def scaled_tail(u: float) -> float:
        z = 4 / (u + 0.5) - 4
        return math.erfc(z / math.sqrt(2)) / 2 * math.exp(z * z / 2) / (u + 0.5)

    # With t = 4 / (4 + z), the tail beyond z is exp(-z * z / 2) * t * a polynomial of t - 1/2.
    fit = _fit(scaled_tail, 9, 4 / (4 + float(end)) - 0.5, 0.5)
    tail = _polynomial(kit, fit * -(2.0**-headroom), dtype)

    def vector(x: Any) -> Any:
        z = copysign(x, one)
        z = where(z < end, z, end)
        t, slope = four / (four + z), z * -half
        biased = multiply_add(slope * z, log2_e, rounder)
        n = biased - rounder
        # Rounding the square first would cost z * z / 2 ulps.
        rest = multiply_add(n, -ln2_low, fused_multiply_add(slope, z, n * -ln2_high))
        power = near_zero(rest) * to_exponent(biased)
        return multiply_add(tail(t - half) * t, power * z, where(x < zero, zero, x))

    return kit.inlined(vector)


def gelu_tanh(kit: Kit, dtype: str) -> Function:
    """Return GELU's tanh form, as x times a sigmoid."""
    where, multiply_add = kit.where, kit.multiply_add
    real, power = np.dtype(dtype).type, exp(kit, dtype)
    one, end, linear = real(1), real(-40), real(-math.sqrt(8 / math.pi))
    cubic = real(-math.sqrt(8 / math.pi) * 0.044715)

    def vector(x: Any) -> Any:
        x = where(x < end, end, x)
        return x / (one + power(x * multiply_add(x * x, cubic, linear)))

    return kit.inlined(vector)
