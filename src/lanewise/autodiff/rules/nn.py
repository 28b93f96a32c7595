"""The ops of `lw.nn`. Gradients of 16-bit floats are computed in float32."""

import functools
import math
from collections.abc import Sequence

import lanewise as lw
from lanewise.autodiff.derivative import Derivative
from lanewise.autodiff.rules.kinds import Formulas, Joint
from lanewise.core.tensor import Tensor
from lanewise.ops.elementwise import in_float32
from lanewise.ops.ranges import positions


def _wide(x: Tensor) -> Tensor:
    return x.astype(lw.result_type(x, lw.float32), copy=False)


@in_float32
def _through_softmax(g: Tensor, out: Tensor, *, axis: int) -> Tensor:
    return out * (g - lw.sum(g * out, axis=axis, keepdims=True))


@in_float32
def _before_log_softmax(g: Tensor, out: Tensor, *, axis: int) -> Tensor:
    return g - lw.exp(out) * lw.sum(g, axis=axis, keepdims=True)


@in_float32
def _after_log_softmax(t: Tensor, out: Tensor, *, axis: int) -> Tensor:
    return t - lw.sum(t * lw.exp(out), axis=axis, keepdims=True)


def _loss_slopes(x: Tensor, labels: Tensor) -> Tensor:
    chances = lw.nn.softmax(_wide(x))
    return lw.where(positions(x, -1) == labels[..., None], chances - 1, chances)


def _of_norm(
    g: Tensor,
    x: Tensor,
    rest: Sequence[Tensor],
    eps: float,
    needed: Sequence[bool],
    *,
    centers: bool,
) -> list[Tensor | None]:
    mean = functools.partial(lw.mean, axis=-1, keepdims=True)
    g, x = _wide(g), _wide(x)
    x = x - mean(x) if centers else x
    scale = 1 / lw.sqrt(mean(x * x) + eps)
    normalized, by_x = x * scale, None
    if needed[0]:
        inner = g * rest[0] if rest else g
        by_x = inner - normalized * mean(inner * normalized)
        by_x = (by_x - mean(inner) if centers else by_x) * scale
    return [by_x, g * normalized if rest and needed[1] else None, g if needed[-1] else None]


def _of_attention(
    g: Tensor, x: Tensor, y: Tensor, z: Tensor, scale: float, causal: bool, needed: Sequence[bool]
) -> list[Tensor | None]:
    g, q, k, v = map(_wide, (g, x, y, z))
    scores = (q * scale) @ k.mT
    if causal:
        is_seen = positions(scores, -1) <= positions(scores, -2) + (k.shape[-2] - q.shape[-2])
        scores = lw.where(is_seen, scores, -math.inf)
    weights = lw.nn.softmax(scores)
    by_scores = _through_softmax(g @ v.mT, weights, axis=-1) * scale
    return [
        by_scores @ k if needed[0] else None,
        by_scores.mT @ q if needed[1] else None,
        weights.mT @ g if needed[2] else None,
    ]


def _softmax(g: Tensor, out: Tensor, axis: int) -> Tensor:
    return _through_softmax(g, out, axis=axis)


RULES: dict[str, Derivative | None] = {
    "Softmax": Formulas(_softmax, forward=[_softmax]),
    "LogSoftmax": Formulas(
        lambda g, out, axis: _before_log_softmax(g, out, axis=axis),
        forward=[lambda t, out, axis: _after_log_softmax(t, out, axis=axis)],
    ),
    "CrossEntropy": Formulas(
        lambda g, x, y: (g[..., None] * _loss_slopes(x, y)).astype(x.dtype, copy=False),
        None,
        forward=[
            lambda t, x, y: lw.sum(t * _loss_slopes(x, y), axis=-1).astype(x.dtype, copy=False)
        ],
    ),
    "LayerNorm": Joint(
        lambda g, x, rest, eps, needed: _of_norm(g, x, rest, eps, needed, centers=True)
    ),
    "RmsNorm": Joint(
        lambda g, x, rest, eps, needed: _of_norm(g, x, rest, eps, needed, centers=False)
    ),
    "Attention": Joint(_of_attention),
}
