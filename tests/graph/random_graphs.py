"""Seeded programs of elementwise ops, views, reductions and writes.

All their ops are continuous, so that a difference in rounding stays a small one.
"""

import math
import random

import numpy as np

import lanewise as lw

SHAPES = [(), (6,), (4, 6), (4, 1), (6, 4), (2, 4, 6), (3, 1, 6), (40,), (3, 40)]
UNARY = [
    lw.tanh,
    lw.sin,
    lw.abs,
    lw.negative,
    lambda x: x * 1 + 0,
    lambda x: x / 4,
    lambda x: lw.exp(-x * x),
    lambda x: lw.sqrt(x**2 + 1),
    lambda x: lw.where(x > 0, x, x * 0.1),
    lambda x: x.astype(lw.complex128).real.astype(x.dtype),
    lambda x: x + lw.ones(x.shape, dtype=x.dtype) * 2,
    lambda x: x.copy(),
]
BINARY = [
    lw.add,
    lw.subtract,
    lw.maximum,
    lambda x, y: lw.tanh(x) * y,
    lambda x, y: x / (2 + y * y),
]
REDUCTIONS = [lw.sum, lw.mean, lw.max, lw.min, lw.var]


def view(rng, x):
    kind = rng.randrange(5) if x.ndim else 4
    if kind == 0:
        return lw.permute_dims(x, rng.sample(range(x.ndim), x.ndim))
    if kind == 1:
        length = rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
        return x.reshape(rng.choice([(-1,), (length, -1)]))
    if kind == 2:
        parts = [slice(None), slice(None, None, -1), slice(None, None, 2), slice(-3, None), -1]
        return x[tuple(rng.choice(parts) for _ in x.shape)]
    return x[..., None] if kind == 3 else lw.broadcast_to(x, (2, *x.shape))


def fits(x, y):
    try:
        return math.prod(lw.broadcast_shapes(x.shape, y.shape)) <= 5000
    except ValueError:
        return False


def step(rng, values, writes):
    x, kind = values[-rng.randint(1, min(len(values), 4))], rng.random()
    y = rng.choice([other for other in values if fits(x, other)] or [lw.sum(x)])
    if kind < 0.25:
        return rng.choice(UNARY)(x)
    if kind < 0.55:
        return rng.choice(BINARY)(x, y)
    if kind < 0.72:
        return view(rng, x)
    if kind < 0.92 or not x.ndim:
        axes = tuple(rng.sample(range(x.ndim), rng.randint(min(x.ndim, 1), x.ndim)))
        reduced = rng.choice(REDUCTIONS)(x, axis=axes, keepdims=True)
        return rng.choice([reduced, x - reduced, lw.squeeze(reduced, axes)])
    if kind < 0.94:
        return lw.tanh(x[..., None, :] @ lw.sin(x)[..., None])
    target = x if writes and all(x.strides) else x.copy()
    target[rng.choice([..., 0, slice(None, None, -2)])] += lw.mean(y)
    return target


def random_graph(seed, steps=14, writes=True, dtype=np.float64):
    """Return a function and its inputs. Without `writes`, it writes to its own copies only."""
    shapes = random.Random(seed).choices(SHAPES, k=3)
    numbers = np.random.default_rng(seed)

    def fn(*inputs):
        rng, values = random.Random(seed), list(inputs)
        for _ in range(steps):
            values.append(step(rng, values, writes))
        return [values[-1], *rng.sample(values, 3)]

    return fn, [lw.asarray(np.asarray(numbers.standard_normal(shape), dtype)) for shape in shapes]
