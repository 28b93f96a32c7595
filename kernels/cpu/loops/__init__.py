"""The numba loops. Each factory takes names, which key the disk cache, and returns a loop.

Loops take pointers, strides in elements, and the ranges of the part that they are to do.
"""

from lanewise.kernels.cpu.loops.elementwise import random_words, unary
from lanewise.kernels.cpu.loops.matvec import dot_rows, weigh_rows
from lanewise.kernels.cpu.loops.norms import norm_rows
from lanewise.kernels.cpu.loops.reductions import reduce_columns, reduce_rows
from lanewise.kernels.cpu.loops.softmax import (
    softmax_columns,
    softmax_long_rows,
    softmax_short_rows,
)
from lanewise.kernels.cpu.loops.transposing import transpose

__all__ = [
    "dot_rows",
    "norm_rows",
    "random_words",
    "reduce_columns",
    "reduce_rows",
    "softmax_columns",
    "softmax_long_rows",
    "softmax_short_rows",
    "transpose",
    "unary",
    "weigh_rows",
]
