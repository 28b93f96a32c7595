"""Sorting along the last axis, and searching. Rows are divided among the threads."""

import numpy as np

from lanewise.kernels.cpu.parts import Array, in_parts, widened
from lanewise.plugin_api import KernelContext

# A comparison sort does this many times the work of one pass, so threads pay much sooner.
_PASSES = 16


def _argsort(ctx: KernelContext) -> None:
    x, out = ctx.input(0).host_view(), ctx.allocate_output(0).host_view()

    def run(box: tuple[slice, ...]) -> None:
        if ctx.attr("descending"):
            # Reversing twice keeps equal elements in their order.
            backward = np.argsort(widened(x[box])[..., ::-1], kind="stable")
            out[box] = x.shape[-1] - 1 - backward[..., ::-1]
        else:
            out[box] = np.argsort(widened(x[box]), kind="stable")

    in_parts(run, x.shape[:-1], _PASSES * x.size)


def _sort(ctx: KernelContext) -> None:
    x, out = ctx.input(0).host_view(), ctx.allocate_output(0).host_view()
    order = np.s_[..., :: -1 if ctx.attr("descending") else 1]

    def run(box: tuple[slice, ...]) -> None:
        rows = widened(x[box])[order]
        out[box] = np.sort(rows, kind="stable" if _has_distinct_ties(rows) else None)[order]

    in_parts(run, x.shape[:-1], _PASSES * x.size)


def _has_distinct_ties(x: Array) -> bool:
    """Say whether a result could show that NumPy's fastest sort is not stable."""
    return x.dtype.kind == "f" and bool(np.isnan(x).any() or np.signbit(x[x == 0]).any())


def _search_sorted(ctx: KernelContext) -> None:
    table, values = (widened(tensor.host_view()) for tensor in ctx.inputs)
    table, out = np.ascontiguousarray(table), ctx.allocate_output(0).host_view()

    def run(box: tuple[slice, ...]) -> None:
        out[box] = np.searchsorted(table, values[box], ctx.attr("side"))

    in_parts(run, out.shape, _PASSES * out.size)


KERNELS = {"ArgSort": _argsort, "Sort": _sort, "SearchSorted": _search_sorted}
