"""A layer norm written from primitives, which `lw.function` makes one launch.

lanewise explain examples/layer_norm.py
lanewise compare examples/layer_norm.py --check all
"""

import numpy as np

import lanewise as lw


@lw.function
def main(x, weight, bias):
    centered = x - lw.mean(x, axis=-1, keepdims=True)
    variance = lw.mean(centered * centered, axis=-1, keepdims=True)
    return centered / lw.sqrt(variance + 1e-5) * weight + bias


def reference(x, weight, bias):
    x = x.astype(np.float64)
    centered = x - x.mean(-1, keepdims=True)
    return centered / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


def inputs():
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in ((1024, 1024), 1024, 1024)]
