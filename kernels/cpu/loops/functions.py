"""Functions of vectors of float32 or float64, for numba. Each factory takes the dtype's name."""

import functools
import math

from lanewise.kernels.cpu import vector_math
from lanewise.kernels.cpu.loops import simd
from lanewise.kernels.cpu.loops.signature import inlined
from lanewise.kernels.cpu.loops.simd import fused_multiply_add

_KIT = vector_math.Kit(inlined, *(getattr(simd, name) for name in vector_math.Kit._fields[1:]))
_ROOT_HALF = (0.7071067811865476, -4.833646656726457e-17)

exp = functools.partial(vector_math.exp, _KIT)
gelu = functools.partial(vector_math.gelu, _KIT)
gelu_tanh = functools.partial(vector_math.gelu_tanh, _KIT)


@inlined
def gelu_of_one_float64(x: float) -> float:
    x = -40.0 if x < -40 else x
    z = x * -_ROOT_HALF[0]
    # erfc magnifies the rounding error of z by 2 * z * z.
    lost = fused_multiply_add(x, -_ROOT_HALF[0], -z) - x * _ROOT_HALF[1]
    return x / 2 * (1 - 2 * z * lost if z > 1 else 1.0) * math.erfc(z)
