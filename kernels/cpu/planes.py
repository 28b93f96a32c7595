"""Brings an array into the form that the loops along one axis take."""

import contextlib
from collections.abc import Iterator

import numpy as np

from lanewise.kernels.cpu.copies import copy_into
from lanewise.kernels.cpu.parts import Array, as_planes
from lanewise.plugin_api import KernelContext


@contextlib.contextmanager
def float_planes(
    ctx: KernelContext, x: Array, axis: int, out: Array
) -> Iterator[tuple[Array, Array]]:
    """Give `as_planes` of `x` in float32 or float64, and an array like that which becomes `out`."""
    dtype = np.promote_types(x.dtype, np.float32)
    planes = as_planes(x, axis, axis + 1) if x.dtype == dtype else None
    if planes is None:
        dense = ctx.allocate_temp(x.shape, dtype).host_view()
        copy_into(x, dense)
        planes = as_planes(dense, axis, axis + 1)
        assert planes is not None
    result = out if out.dtype == dtype else ctx.allocate_temp(x.shape, dtype).host_view()
    yield planes, result
    if result is not out:
        copy_into(result, out)
