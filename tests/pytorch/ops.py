"""Ops of each kind that PyTorch is given."""

from typing import Literal

import numpy as np

import lanewise as lw

SOURCE = """
template <class T> __global__ void cube(T* y, T* square, const T* x, double gain, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) square[i] = T(double(x[i]) * double(x[i]));
    if (i < n) y[i] = T(gain * double(x[i]) * double(x[i]) * double(x[i]));
}
"""
kernel = lw.RawTemplate(SOURCE, "cube")


@lw.custom_op(saved=["square"])
def cube(x, gain: float = 2.0):
    y, square = lw.empty_like(x), lw.empty_like(x)
    kernel(x.dtype)[(x.size + 63) // 64, 64](y, square, x, gain, x.size)
    return y, square


@cube.gradient
def _(grad, _, x, *, gain, square):
    return grad * square * (3 * gain)


@lw.custom_op(target="DEFAULT")
def affine(x, weight, bias=None):
    """Its gradient reads its output, and is made of ops."""
    return lw.exp(x * weight if bias is None else x * weight + bias)


@affine.gradient
def _(grad, out, x, weight, bias):
    inner = grad * out
    return inner * weight, lw.sum(inner * x, axis=0), lw.sum(inner, axis=0)


@lw.custom_op(target="DEFAULT", outputs=3)
def halves(x):
    half = x.shape[0] // 2
    return x[:half] * 2, x[half:] * 3, lw.argmax(x, axis=0)


@halves.gradient
def _(grads, _, x):
    return lw.concat([grads[0] * 2, grads[1] * 3])


@lw.custom_op(target="DEFAULT")
def mix(xs: list[lw.Tensor], *, gains: list[float]):
    return sum(x * gain for x, gain in zip(xs, gains, strict=True))


@mix.gradient
def _(grad, _, xs, *, gains):
    return ([grad * gain for gain in gains],)


@lw.custom_op(target="DEFAULT", writes=["total"], contiguous=False)
def accumulate(total, x):
    total += x


@lw.custom_op(target="DEFAULT")
def options(
    x,
    flag: bool = False,
    count: int = 1,
    word: Literal["a", "b')\n"] = "a",
    *,
    dtype: np.dtype,
    sizes: tuple[int, ...] = (),
):
    return lw.astype(x + flag + count + len(word) + sum(sizes), dtype)


@lw.elementwise
def leaky(x, y, slope=0.25):
    return x * y if x > 0 else slope * x
