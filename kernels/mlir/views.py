"""StableHLO has no views. A read computes one from its base; a write makes a new base."""

import math
from collections.abc import Callable

import numpy as np

from lanewise.kernels.mlir.text import Block, Ssa
from lanewise.plugin_api import Node, Value


def _slice(block: Block, node: Node, x: Ssa) -> Ssa:
    items = [item for item in node.attrs["items"] if item is not None]
    items += [...] * (... not in items)
    gap = items.index(...)
    items[gap : gap + 1] = [slice(None)] * (len(x.shape) - len(items) + 1)
    chosen = [range(size)[item] for item, size in zip(items, x.shape, strict=True)]
    ranges = [each if isinstance(each, range) else range(each, each + 1) for each in chosen]
    if (shape := tuple(map(len, ranges))) != x.shape:
        ends = [sorted((each[0], each[-1])) for each in ranges]
        bounds = [
            f"{a}:{b + 1}:{abs(each.step)}" for (a, b), each in zip(ends, ranges, strict=True)
        ]
        x = block.op("slice", x, shape=shape, more=f" [{', '.join(bounds)}]")
    if backward := [axis for axis, each in enumerate(ranges) if each.step < 0]:
        x = block.op("reverse", x, more=f", dims = {backward}")
    return block.reshape(x, node.outputs[0].shape)


def _permute(block: Block, node: Node, x: Ssa) -> Ssa:
    axes = list(node.attrs["axes"])
    return block.op("transpose", x, shape=node.outputs[0].shape, more=f", dims = {axes}")


def _reinterpret(block: Block, node: Node, x: Ssa) -> Ssa:
    (out,) = node.outputs
    old, new = x.dtype.itemsize, out.dtype.itemsize
    x = block.reshape(x, (*out.shape, new // old)) if new > old else x
    shape = (*x.shape, old // new) if old > new else out.shape
    return block.reshape(block.op("bitcast_convert", x, dtype=out.dtype, shape=shape), out.shape)


def _complex_part(block: Block, node: Node, x: Ssa) -> Ssa:
    return block.op(("real", "imag")[node.attrs["part"]], x, dtype=node.outputs[0].dtype)


_RULES: dict[str, Callable[[Block, Node, Ssa], Ssa]] = {
    "Slice": _slice,
    "Permute": _permute,
    "Reshape": lambda block, node, x: block.reshape(x, node.outputs[0].shape),
    "Broadcast": lambda block, node, x: block.broadcast(x, node.outputs[0].shape),
    "Reinterpret": _reinterpret,
    "ComplexPart": _complex_part,
}


def can_read(node: Node) -> bool:
    """Say whether a view has a counterpart."""
    kinds = {value.dtype.kind for value in (*node.inputs, *node.outputs)}
    is_opaque = node.op_name == "Reinterpret" and not kinds.isdisjoint("bc")
    return node.op_name in _RULES and not is_opaque


def can_write(view: Value) -> bool:
    """A function's own tensors can be written, as their own dtype or by complex parts."""
    is_plain = all(node.op_name != "Reinterpret" for node in _chain(view))
    return view.base.node is not None and is_plain


def read(block: Block, view: Value, base: Ssa) -> Ssa:
    """Return a view's elements, given those of its base."""
    if not view.size and view is not view.base:
        return block.constant(np.empty(view.shape, view.dtype))
    for node in _chain(view):
        base = _RULES[node.op_name](block, node, base)
    return base


def write(block: Block, view: Value, base: Ssa, source: Ssa) -> Ssa:
    """Return the elements of a view's base, once the view has those of `source`."""
    if not view.size:
        return base
    chain, source = _chain(view), block.broadcast(source, view.shape)
    parts = [node for node in chain if node.op_name == "ComplexPart"]
    moves = [node for node in chain if node not in parts]
    if not parts:
        return _scatter(block, moves, base, source)
    both = [block.op(name, base, dtype=view.dtype) for name in ("real", "imag")]
    part = parts[0].attrs["part"]
    both[part] = _scatter(block, moves, both[part], source)
    return block.op("complex", *both, dtype=base.dtype)


def _scatter(block: Block, moves: list[Node], base: Ssa, source: Ssa) -> Ssa:
    if not moves:
        return source
    size, count = math.prod(base.shape), math.prod(source.shape)
    places = block.reshape(block.iota(size), base.shape)
    for node in moves:
        places = _RULES[node.op_name](block, node, places)
    operands = list(map(block.reshape, (base, places, source), ((size,), (count, 1), (count,))))
    old, new = (block.fresh(base.dtype, ()) for _ in range(2))
    numbers = "inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1"
    heading = (
        f'"stablehlo.scatter"({", ".join(x.name for x in operands)}) '
        f"({Block(block).region([old, new], [new])}) "
        f"{{scatter_dimension_numbers = #stablehlo.scatter<{numbers}>}}"
    )
    return block.reshape(block.many(heading, operands, operands[:1])[0], base.shape)


def _chain(view: Value) -> list[Node]:
    """Return the nodes that lead from a base to its view."""
    nodes = []
    while view.node is not None and view.node.is_view:
        nodes.append(view.node)
        view = view.node.inputs[0]
    return nodes[::-1]
