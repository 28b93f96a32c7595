"""Inputs for the built-in ops, and their results in float64."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise.testing.references import reference

# Replaces the fixture of conftest.py, for work that is too large to check.
unchecked = pytest.mark.parametrize("all_checks", [None], ids=["unchecked"])


def random(shape, dtype="float32", seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    real, imaginary = rng.standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def wide(array):
    kind = array.dtype.kind
    return array if kind in "biu" else array.astype(np.complex128 if kind == "c" else np.float64)


def softmax(x, axis):
    # In extended precision, so that it can judge float64 too.
    x = x.astype(np.longdouble)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return (powers / powers.sum(axis, keepdims=True)).astype(np.float64)


def assert_within(actual, expected, ulps=1, scale=None):
    """Allow `ulps` roundings of the actual dtype, relative to `scale` or to the expected value."""
    actual = actual.numpy() if isinstance(actual, lw.Tensor) else actual
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, strict=True)
        return
    info = ml_dtypes.finfo(actual.dtype)
    # 16-bit floats are computed in float32, and rounded once.
    step = float(info.eps) * (min(ulps, 1) if actual.itemsize == 2 else ulps)
    with np.errstate(all="ignore"):
        allowed = step * np.abs(expected if scale is None else scale)
        error = np.abs(wide(actual) - expected)
        is_close = np.isfinite(expected) & (error <= allowed + float(info.smallest_subnormal))
        rounded = expected.astype(actual.dtype)
        is_right = is_close | (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    wrong = [tuple(index) for index in np.argwhere(~is_right)[:3].tolist()]
    assert not wrong, [(index, actual[index], expected[index]) for index in wrong]


class Op(NamedTuple):
    """An op on tensors and its reference. Errors of one that `sums` scale with the terms."""

    run: Callable
    reference: Callable
    ulps: float = 1
    sums: bool = False
    floor: float = 0

    def check(self, result, *arrays):
        arrays = [wide(array) for array in arrays]
        with np.errstate(all="ignore"):
            scale = self.reference(*map(np.abs, arrays)) if self.sums else None
            expected = self.reference(*map(np.copy, arrays))
            if self.floor:
                scale = np.maximum(np.abs(expected), self.floor)
            assert_within(result, expected, self.ulps, scale)


def reduction(name, axis=None, **more):
    sums, options = name in ("sum", "mean"), {"keepdims": more.get("keepdims", False)}
    return Op(
        lambda x: getattr(lw, name)(x, axis=axis, **more),
        lambda x: getattr(np, name)(x, axis=axis, **options),
        ulps={"sum": 4, "mean": 4, "var": 8, "std": 8, "prod": 64}.get(name, 0),
        sums=sums,
    )


def call(function, ulps=0, **options):
    """Return the op that is `function(xp, *inputs)` in both namespaces."""
    return Op(partial(function, lw), partial(function, reference), ulps, **options)


def nn(name, *arguments, ulps=8, **keywords):
    """Return an op whose results are near 1, or whose errors are not smaller for smaller ones."""
    return call(lambda xp, *xs: getattr(xp.nn, name)(*xs, *arguments, **keywords), ulps, floor=1)


def softmax_along(axis):
    # Rounding x - max(x) alone costs an ulp for each unit of that difference.
    return Op(lambda x: lw.nn.softmax(x, axis), lambda x: softmax(x, axis), ulps=12)


def cast(dtype):
    return Op(lambda x: x.astype(dtype), lambda x: wide(x.astype(dtype)), ulps=0)


ADD = Op(lw.add, np.add)
MULTIPLY = Op(lw.multiply, np.multiply, ulps=2)
EXP = Op(lw.exp, np.exp, ulps=4)
COPY = Op(lambda x: x.copy(), lambda x: x, ulps=0)
MATMUL = Op(lw.matmul, np.matmul, ulps=8, sums=True)


class Input:
    """Random elements of a shape, seen through a view: `Input(4, 6).T[1:]`."""

    def __init__(self, *shape, views=(), below=None):
        """With `below`, the elements are indices."""
        self.shape, self.views, self.below = shape, views, below

    def _then(self, view):
        return Input(*self.shape, views=(*self.views, view), below=self.below)

    def __getitem__(self, index):
        return self._then(lambda xp, x: x[index])

    @property
    def T(self):
        return self._then(lambda xp, x: x.mT)

    def permute(self, *axes):
        return self._then(lambda xp, x: xp.permute_dims(x, axes))

    def broadcast(self, *shape):
        return self._then(lambda xp, x: xp.broadcast_to(x, shape))

    def make(self, dtype, device, seed=0):
        """Return the same view of a NumPy array and of a tensor."""
        array = random(self.shape, dtype if self.below is None else "int64", seed)
        array = array if self.below is None else array % self.below
        tensor = lw.asarray(array.copy(), device=device)
        for view in self.views:
            array, tensor = view(np, array), view(lw, tensor)
        return array, tensor


class Case(NamedTuple):
    op: Op
    inputs: list[Input]
    dtype: str = "float32"

    def make(self, device):
        made = [each.make(self.dtype, device, seed) for seed, each in enumerate(self.inputs)]
        return zip(*made, strict=True)

    def check(self, device):
        arrays, tensors = self.make(device)
        result = self.op.run(*tensors)
        assert result.device is device
        assert result.is_contiguous
        self.op.check(result, *arrays)
        return result
