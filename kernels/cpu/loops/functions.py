"""Functions of vectors of float32 or float64. Each factory takes the dtype's name."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lanewise.kernels.cpu.loops.signature import Function, inlined
from lanewise.kernels.cpu.loops.simd import (
    copysign,
    fused_multiply_add,
    multiply_add,
    repeat,
    to_exponent,
    where,
)

# ln 2 in two parts. The first is so short that its product with any exponent is exact.
_LN2_PARTS = {
    "float32": (0.693359375, -2.1219444005469057e-4),
    "float64": (0.6931471803691238, 1.9082149292705877e-10),
}
_ROOT_HALF = (0.7071067811865476, -4.833646656726457e-17)


def _polynomial(coefficients: Any, dtype: str) -> Function:
    highest, *rest = map(np.dtype(dtype).type, coefficients)
    lower, degree = tuple(rest), len(rest)

    def evaluate(x: Any) -> Any:
        y = repeat(highest)
        for k in range(degree):
            y = multiply_add(y, x, lower[k])
        return y

    return inlined(evaluate)


def _fit(function: Callable[[float], float], degree: int, low: float, high: float) -> Any:
    """Return the coefficients, from the highest, of a nearly best polynomial."""
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return fit.convert(kind=np.polynomial.Polynomial).coef[::-1]


def _exp_near_zero(dtype: str) -> Function:
    """Return e to the x for |x| <= ln 2 / 2. It is exactly 1 at 0."""
    if dtype == "float64":
        return _polynomial([1 / math.factorial(k) for k in range(13, -1, -1)], dtype)
    return _polynomial([*_fit(lambda x: math.expm1(x) / x, 5, -0.35, 0.35), 1], dtype)


def _rounder(dtype: str, extra_bias: int = 0) -> Any:
    """Adding this rounds to an integer, and leaves that as an exponent in the lowest bits."""
    info = np.finfo(dtype)
    return np.dtype(dtype).type(1.5 * 2**info.nmant + info.maxexp - 1 + extra_bias)


def exp(dtype: str) -> Function:
    """Return e to the x, as 2^n times a polynomial of x - n ln 2."""
    real, info = np.dtype(dtype).type, np.finfo(dtype)
    zero, half, log2_e = real(0), real(0.5), real(1 / math.log(2))
    ln2_high, ln2_low = map(real, _LN2_PARTS[dtype])
    near_zero, rounder = _exp_near_zero(dtype), _rounder(dtype)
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

    return inlined(vector)


def gelu(dtype: str) -> Function:
    """Return x times the normal distribution function of x. The dtype must be float32."""
    real, headroom, end = np.float32, 40, np.float32(14.5)
    zero, one, half, four, log2_e = map(real, (0, 1, 0.5, 4, 1 / math.log(2)))
    ln2_high, ln2_low = map(real, _LN2_PARTS[dtype])
    near_zero, rounder = _exp_near_zero(dtype), _rounder(dtype, headroom)

    def scaled_tail(u: float) -> float:
        z = 4 / (u + 0.5) - 4
        return math.erfc(z / math.sqrt(2)) / 2 * math.exp(z * z / 2) / (u + 0.5)

    # With t = 4 / (4 + z), the tail beyond z is exp(-z * z / 2) * t * a polynomial of t - 1/2.
    fit = _fit(scaled_tail, 9, 4 / (4 + float(end)) - 0.5, 0.5)
    tail = _polynomial(fit * -(2.0**-headroom), dtype)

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

    return inlined(vector)


@inlined
def gelu_of_one_float64(x: float) -> float:
    x = -40.0 if x < -40 else x
    z = x * -_ROOT_HALF[0]
    # erfc magnifies the rounding error of z by 2 * z * z.
    lost = fused_multiply_add(x, -_ROOT_HALF[0], -z) - x * _ROOT_HALF[1]
    return x / 2 * (1 - 2 * z * lost if z > 1 else 1.0) * math.erfc(z)


def gelu_tanh(dtype: str) -> Function:
    """Return GELU's tanh form, as x times a sigmoid."""
    real, power = np.dtype(dtype).type, exp(dtype)
    one, end, linear = real(1), real(-40), real(-math.sqrt(8 / math.pi))
    cubic = real(-math.sqrt(8 / math.pi) * 0.044715)

    def vector(x: Any) -> Any:
        x = where(x < end, end, x)
        return x / (one + power(x * multiply_add(x * x, cubic, linear)))

    return inlined(vector)
