"""Traced graphs. Treat them as immutable: an optimizer makes new nodes, and shares the others.

Layouts, devices and ops here are core's own objects.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lanewise.plugin_api import graph_text
from lanewise.plugin_api.dtypes import DType
from lanewise.plugin_api.op_def import TensorSpec


class Value:
    """A tensor of a graph: an input, whose `node` is None, or an output of a node.

    A view lies `offset` bytes past element zero of its `base`. Any other value is its own base.
    """

    __slots__ = ("_base", "layout", "name", "node", "offset", "shape")

    def __init__(
        self,
        name: str,
        layout: Any,
        node: "Node | None" = None,
        base: "Value | None" = None,
        offset: int = 0,
    ) -> None:
        self.name = name
        self.layout = layout
        self.node = node
        self.offset = offset
        # In a graph that an optimizer or a client gets, every size is known.
        self.shape: tuple[Any, ...] = layout.shape
        self._base = base

    def __repr__(self) -> str:
        return f"<Value {self.name}: {graph_text.type_of(self)}>"

    @property
    def base(self) -> "Value":
        """The value whose memory this one is in."""
        return self._base or self

    @property
    def dtype(self) -> DType:
        """The elements' NumPy dtype."""
        return self.layout.dtype  # type: ignore[no-any-return]

    @property
    def device(self) -> Any:
        """Where the elements are."""
        return self.layout.device

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis."""
        return self.layout.strides  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.layout.size  # type: ignore[no-any-return]

    @property
    def nbytes(self) -> int:
        """The elements' size in bytes."""
        return self.layout.nbytes  # type: ignore[no-any-return]

    @property
    def spec(self) -> TensorSpec:
        """The dtype and the shape."""
        return TensorSpec(self.dtype, self.shape)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One operation. Make one with `OptimizerContext.node`."""

    name: str
    op: Any
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    device: Any
    outputs: tuple[Value, ...] = ()
    """New and contiguous, unless the node is a view."""
    is_view: bool = False
    is_stateful: bool = False
    """Whether it must run, once, and in order with the other stateful nodes."""
    writes: tuple[int, ...] = ()
    """The positions of the inputs that it may write."""
    is_opaque: bool = False
    """Whether it may also write memory that it was not given, as a raw kernel can."""
    reuses: tuple[Value | None, ...] = ()
    """For each output, an earlier value that is dead by now, and whose memory it may take."""

    def __repr__(self) -> str:
        return f"<Node {graph_text.line_of(self)}>"

    @property
    def op_name(self) -> str:
        """The name of the op, such as "Add"."""
        return self.op.name  # type: ignore[no-any-return]

    @property
    def is_free(self) -> bool:
        """Whether running it costs no launch: it is a view or a constant."""
        return self.is_view or self.op_name == "Constant"

    @property
    def calls(self) -> list[str]:
        """The functions that a Cond or a While runs, in the order of their captured inputs."""
        return [callee.graph.name for callee in getattr(self.op, "callees", ())]

    def with_inputs(self, inputs: Sequence[Value]) -> "Node":
        """Return the same operation on inputs of the same layouts. Its outputs are new values."""
        node = replace(self, inputs=tuple(inputs), reuses=())
        base = inputs[0].base if self.is_view else None
        shift = inputs[0].offset - self.inputs[0].offset if self.is_view else 0
        node.outputs = tuple(
            Value(old.name, old.layout, node, base, old.offset + shift) for old in self.outputs
        )
        return node

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Run the operation on tensors, and return its outputs."""
        with self.device:
            return self.op.execute(inputs, self.attrs)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A function. Its nodes run in order, so a write is seen by the nodes after it."""

    name: str
    inputs: tuple[Value, ...]
    """The arguments, and then the tensors that the function captured."""
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    functions: Mapping[str, "Graph"] = field(default_factory=dict)
    """By name, the branches and loop bodies that its nodes call."""

    def __str__(self) -> str:
        return graph_text.as_text(self)

    __repr__ = __str__

    @property
    def devices(self) -> list[Any]:
        """The devices that it uses, in the order of first use."""
        used = [value.device for value in self.inputs] + [node.device for node in self.nodes]
        return list(dict.fromkeys(used))

    def with_nodes(self, nodes: Sequence[Node], outputs: Sequence[Value] | None = None) -> "Graph":
        """Return a graph of the same inputs."""
        fetches = self.outputs if outputs is None else tuple(outputs)
        return replace(self, nodes=tuple(nodes), outputs=fetches)

    def to_dot(self) -> str:
        """Return the graph in Graphviz's DOT language."""
        return graph_text.as_dot(self)


class Aliases:
    """What a rewrite must know of a graph's memory. The sets hold bases."""

    def __init__(self, graph: Graph) -> None:
        self.mutable = {node.inputs[i].base for node in graph.nodes for i in node.writes}
        """Those that may change while the graph runs."""
        # Two inputs may be one tensor.
        if any(node.is_opaque for node in graph.nodes) or self.mutable & set(graph.inputs):
            self.mutable.update(graph.inputs)
        self.mutable.update(x for node in graph.nodes if node.is_opaque for x in node.outputs)
        self.pinned = self.mutable | {value.base for value in graph.outputs}
        """Those that need memory of their own: they are written, returned, or seen by address."""
        for node in graph.nodes:
            if node.is_stateful or node.op_name == "Reinterpret":
                self.pinned.update(value.base for value in node.inputs)

    def is_stable(self, *values: Value) -> bool:
        """Say whether nothing ever writes to these values."""
        return not any(value.base in self.mutable for value in values)
