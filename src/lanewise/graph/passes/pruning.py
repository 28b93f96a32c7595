"""Drops the nodes that neither a result nor an effect depends on."""

from lanewise.plugin_api import Graph


def prune(graph: Graph) -> Graph:
    """Return the graph of the nodes that are needed."""
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.is_stateful or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return graph.with_nodes(kept[::-1])
