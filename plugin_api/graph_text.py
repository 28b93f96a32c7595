"""A graph as text, and as DOT."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from lanewise.plugin_api.graph import Graph, Node, Value

_LONGEST_ATTR = 60
_SHOWN_ELEMENTS = 6
# The outputs' types say as much.
_IMPLIED_ATTRS = ("device", "dtype", "shares", "written")


def type_of(value: "Value") -> str:
    """Return a type such as "float32[?, 3]"."""
    sizes = ", ".join("?" if size is None else str(size) for size in value.shape)
    return f"{value.dtype}[{sizes}]"


def line_of(node: "Node") -> str:
    """Return a node as an assignment."""
    call = f"{node.op_name}({', '.join([x.name for x in node.inputs] + _attrs(node))})"
    results = ", ".join(f"{value.name}: {type_of(value)}" for value in node.outputs)
    donors = ", ".join(value.name for value in node.reuses if value)
    return (f"{results} = {call}" if results else call) + (f"  # reuses {donors}" if donors else "")


def as_text(graph: "Graph") -> str:
    """Return a graph, and those that it calls, in the style of Python."""
    inputs = ", ".join(f"{value.name}: {type_of(value)}" for value in graph.inputs)
    devices = graph.devices
    lines = [f"def {graph.name}({inputs}):" + (f"  # on {devices[0]}" if devices else "")]
    for node in graph.nodes:
        elsewhere = "" if node.device is devices[0] else f"  # on {node.device}"
        lines.append(f"    {line_of(node)}{elsewhere}")
    lines.append(f"    return {', '.join(value.name for value in graph.outputs)}".rstrip())
    return "\n\n".join(["\n".join(lines), *map(as_text, graph.functions.values())])


def as_dot(graph: "Graph") -> str:
    """Return DOT, in which dashed edges give the order of the stateful nodes."""
    lines = [f"digraph {_quoted(graph.name)} {{", "  node [shape=box];"]
    sources: dict[Value, str] = {}

    def edge(value: "Value", target: str) -> str:
        return f"  {sources[value]} -> {target} [label={_quoted(type_of(value))}];"

    for position, value in enumerate(graph.inputs):
        sources[value] = f"input{position}"
        lines.append(f"  input{position} [shape=ellipse, label={_quoted(value.name)}];")
    previous = None
    for position, node in enumerate(graph.nodes):
        name = f"node{position}"
        sources.update(dict.fromkeys(node.outputs, name))
        lines.append(f"  {name} [label={_quoted(node.op_name, *_attrs(node))}];")
        lines += [edge(value, name) for value in node.inputs]
        if node.is_stateful:
            lines += [f"  {previous} -> {name} [style=dashed];"] if previous else []
            previous = name
    for position, value in enumerate(graph.outputs):
        lines.append(f'  output{position} [shape=ellipse, label="output {position}"];')
        lines.append(edge(value, f"output{position}"))
    return "\n".join([*lines, "}", ""])


def _quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("\n", " ") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def _attrs(node: "Node") -> list[str]:
    shown = {**node.attrs, **getattr(node.op, "details", {})}
    shown |= {"calls": node.calls} if node.calls else {}
    return [
        f"{name}={_short(value)}" for name, value in shown.items() if name not in _IMPLIED_ATTRS
    ]


def _short(value: Any) -> str:
    text = " ".join(_spelled(value).split())
    return text if len(text) <= _LONGEST_ATTR else f"{text[: _LONGEST_ATTR - 3]}..."


def _spelled(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, threshold=_SHOWN_ELEMENTS, edgeitems=2, separator=", ")
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, slice):
        parts = (value.start, value.stop) + (() if value.step is None else (value.step,))
        return ":".join("" if part is None else repr(part) for part in parts)
    return "..." if value is ... else str(value) if isinstance(value, np.dtype) else repr(value)
