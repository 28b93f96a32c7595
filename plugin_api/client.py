"""From a graph to something that runs: clients, after PJRT, and tracing engines."""

from collections.abc import Sequence
from typing import Any

from lanewise.plugin_api.graph import Graph, Node


class Executable:
    """A compiled graph. Any thread may run it."""

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Queue the work for tensors of the graph's input layouts, and return its outputs."""
        raise NotImplementedError


class Client:
    """Compiles the optimized graphs of one device type. `__init__` takes the named options."""

    def compile(self, graph: Graph) -> Executable:
        """Return the executable. `Node.run` serves for the nodes that it has no code for."""
        raise NotImplementedError


class TracingEngine:
    """Makes a program of its own from a trace. `name`, `api_version` and `build` are required."""

    name: str
    api_version: tuple[int, int]

    def takes(self, node: Node) -> bool:
        """Say whether a node can be built. If not, its op's decomposition is traced instead."""
        return True

    def build(self, graph: Graph) -> Executable:
        """Return what calls will run. `Function.graph` returns it too, so it should print well."""
        raise NotImplementedError
