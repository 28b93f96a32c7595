"""A graph, with its branches and loops, as a StableHLO module."""

import textwrap
from collections.abc import Mapping, Sequence

from lanewise.kernels.mlir import views
from lanewise.kernels.mlir.operations import rule_for
from lanewise.kernels.mlir.text import BOOL, Block, Ssa, names, parameters, types
from lanewise.plugin_api import Graph, Node, Value


def has_counterpart(node: Node) -> bool:
    """Say whether StableHLO can do what a node does."""
    if not getattr(node.op, "is_built_in", True):
        return False
    if node.is_view:
        return views.can_read(node)
    if node.op_name == "Assign":
        return views.can_write(node.inputs[0])
    return not node.is_stateful and (node.op_name in ("Cond", "While") or bool(rule_for(node)))


def module_text(graph: Graph) -> str:
    """Return a module whose `main` is the graph. No name in it comes from the user."""
    block = Block()
    inputs = [block.fresh(value.dtype, value.shape) for value in graph.inputs]
    outputs = _inline(block, graph, inputs)
    heading = f"func.func public @main({parameters(inputs)}) -> ({types(outputs)})"
    function = f"{heading} {block.braced(outputs, 'func.return')}"
    return f"module {{\n{textwrap.indent(function, '  ')}\n}}\n"


def _inline(block: Block, graph: Graph, inputs: Sequence[Ssa]) -> list[Ssa]:
    bases = dict(zip(graph.inputs, inputs, strict=True))
    seen: dict[tuple[Value, Ssa], Ssa] = {}

    def read(value: Value) -> Ssa:
        if (key := (value, bases[value.base])) not in seen:
            seen[key] = views.read(block, *key)
        return seen[key]

    for node in graph.nodes:
        if node.op_name == "Assign":
            target, source = node.inputs
            bases[target.base] = views.write(block, target, bases[target.base], read(source))
        elif not node.is_view:
            results = _compute(block, node, list(map(read, node.inputs)), graph.functions)
            bases.update(zip(node.outputs, results, strict=True))
    return list(map(read, graph.outputs))


def _compute(
    block: Block, node: Node, inputs: list[Ssa], functions: Mapping[str, Graph]
) -> list[Ssa]:
    if rule := rule_for(node):
        return [rule(block, node, *inputs)]
    control = _cond if node.op_name == "Cond" else _while
    return control(block, node, inputs, *(functions[name] for name in node.calls))


def _as_condition(block: Block, x: Ssa) -> Ssa:
    return block.reshape(block.convert(x, BOOL), ())


def _cond(block: Block, node: Node, inputs: list[Ssa], then: Graph, otherwise: Graph) -> list[Ssa]:
    condition, end, regions = _as_condition(block, inputs[0]), 1 + len(then.inputs), []
    for graph, captured in ((then, inputs[1:end]), (otherwise, inputs[end:])):
        inner = Block(block)
        regions.append(inner.region([], _inline(inner, graph, captured)))
    heading = f'"stablehlo.if"({condition.name}) ({", ".join(regions)})'
    return block.many(heading, [condition], node.outputs)


def _while(block: Block, node: Node, inputs: list[Ssa], test: Graph, body: Graph) -> list[Ssa]:
    count, end, regions = len(node.outputs), len(test.inputs), []
    for graph, captured in ((test, inputs[count:end]), (body, inputs[end:])):
        inner, state = Block(block), [block.fresh(x.dtype, x.shape) for x in inputs[:count]]
        results = _inline(inner, graph, [*state, *captured])
        regions.append(
            inner.region(state, [_as_condition(inner, *results)] if graph is test else results)
        )
    heading = f'"stablehlo.while"({names(inputs[:count])}) ({", ".join(regions)})'
    return block.many(heading, inputs[:count], node.outputs)
