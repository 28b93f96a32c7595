"""Ops of neural networks."""

from lanewise.ops.nn.activations import gelu
from lanewise.ops.nn.attention import attention, causal_attention
from lanewise.ops.nn.embedding import embedding, scatter_add
from lanewise.ops.nn.norms import layer_norm, rms_norm
from lanewise.ops.nn.softmax import cross_entropy, log_softmax, softmax

__all__ = [
    "attention",
    "causal_attention",
    "cross_entropy",
    "embedding",
    "gelu",
    "layer_norm",
    "log_softmax",
    "rms_norm",
    "scatter_add",
    "softmax",
]
