"""The `mlir` tracing engine: StableHLO text, which JAX's CPU compiler runs."""

from lanewise.plugin_api import API_VERSION, Executable, Graph, Node, Registry, TracingEngine


class MlirEngine(TracingEngine):
    """It imports its parts at first use, since plugins load before the first op runs."""

    name = "mlir"
    api_version = API_VERSION

    def takes(self, node: Node) -> bool:
        from lanewise.kernels.mlir.functions import has_counterpart

        return has_counterpart(node)

    def build(self, graph: Graph) -> Executable:
        from lanewise.kernels.mlir.program import StableHloProgram

        return StableHloProgram(graph)


def register(registry: Registry) -> None:
    """Add the engine."""
    registry.add_tracing_engine(MlirEngine())
