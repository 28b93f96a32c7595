"""The functions, blocks and variables of PTX from a debug compile, for a debugger."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lanewise.kernels.compile.cpp.dwarf import Attribute, Node, Reader, Tag, nodes_in, section_bytes

_ADDRESS, _PLUS, _REGISTER = 0x03, 0x23, 0x90
_LABEL = re.compile(r"\s*(\$L__\w+):")
_VARIABLES = (Tag.VARIABLE, Tag.PARAMETER)


class Location(NamedTuple):
    """A variable is in whichever of `registers` was written last, or `offset` past `symbol`."""

    registers: tuple[str, ...] = ()
    symbol: str = ""
    offset: int = 0


class Scope(NamedTuple):
    """A function, or one inlined copy of it, with the variables that are visible at some place.

    `called_at` is a file and a line, if the function is inlined.
    """

    name: str
    variables: dict[str, Node]
    called_at: tuple[str, int] | None = None


class DebugInfo:
    """Places in the code are the numbers of the PTX's lines. Without `ptx`, none is known."""

    def __init__(self, sections: Mapping[str, str], ptx: str = "") -> None:
        found = enumerate(map(_LABEL.match, ptx.split("\n")), 1)
        labels = {label[1]: number for number, label in found if label}
        symbols: dict[str, int] = {}

        def value_of(name: str) -> int:
            return (
                0
                if name[0] == "."
                else labels.get(name) or symbols.setdefault(name, len(symbols) + 1)
            )

        self._nodes = nodes_in(sections, value_of)
        self._lists = section_bytes(sections.get(".debug_loc", ""), value_of)
        self._symbols = ["", *symbols]
        self._functions = {
            node.get(Attribute.LINKAGE_NAME) or node.get(Attribute.NAME): node
            for node in self._nodes
            if node.tag == Tag.FUNCTION and Attribute.LOW_PC in node.attributes
        }

    def registers_of(self, symbol: str) -> set[str]:
        """Return the registers that hold a function's variables."""
        pending = [self._functions[symbol]] if symbol in self._functions else []
        found: set[str] = set()
        for node in pending:
            pending += node.children
            found.update(self.location(node).registers)
        return found

    def scopes_at(self, symbol: str, place: int, files: Mapping[int, str]) -> list[Scope]:
        """Return a function, and then those that are inlined in it at `place`."""
        if (node := self._functions.get(symbol)) is None:
            return []
        scopes = [Scope(node.get(Attribute.NAME), {})]
        while node is not None:
            named = (x for x in node.children if x.tag in _VARIABLES and x.get(Attribute.NAME))
            scopes[-1].variables.update((x.get(Attribute.NAME), x) for x in named)
            node = next((child for child in node.children if _covers(child, place)), None)
            if node is not None and node.tag == Tag.INLINED:
                call = files.get(node.get(Attribute.CALL_FILE), ""), node.get(Attribute.CALL_LINE)
                scopes.append(Scope(node.get(Attribute.NAME), {}, call))
        return scopes

    def variables_by_place(self) -> dict[tuple[str, int], list[Node]]:
        """Return the variables and parameters that lie at each offset past each symbol."""
        found = defaultdict(list)
        for node in self._nodes:
            if node.tag in _VARIABLES and (at := self.location(node)).symbol:
                found[at.symbol, at.offset].append(node)
        return found

    def variables_by_symbol(self) -> dict[str, Node]:
        """Return the variables that are whole symbols, as shared and global ones are."""
        whole = ((self.location(x), x) for x in self._nodes if x.tag == Tag.VARIABLE)
        return {at.symbol: node for at, node in whole if at.symbol and not at.offset}

    def location(self, variable: Node) -> Location:
        """Return where a variable is. That is nowhere if the compiler has not said."""
        stored = variable.attributes.get(Attribute.LOCATION, b"")
        registers = []
        for expression in [stored] if isinstance(stored, bytes) else self._listed(stored):
            reader = Reader(expression, 1)
            if expression[:1] == bytes([_ADDRESS]):
                symbol = self._symbols[reader.fixed(8)]
                offset = reader.varying() if reader.fixed(1) == _PLUS else 0
                return Location((), symbol, offset)
            if expression[:1] == bytes([_REGISTER]):
                # The register's number is its name in ASCII.
                name = reader.varying().to_bytes(16, "big").lstrip(b"\0").decode(errors="replace")
                registers += [name] * (reader.position == len(expression))
        return Location(tuple(registers))

    def _listed(self, start: int) -> Iterator[bytes]:
        reader = Reader(self._lists, start)
        while reader.fixed(8) | reader.fixed(8):
            yield reader.take(reader.fixed(2))


def _covers(node: Node, place: int) -> bool:
    low, high = (node.attributes.get(x, 0) for x in (Attribute.LOW_PC, Attribute.HIGH_PC))
    return node.tag in (Tag.BLOCK, Tag.INLINED) and low <= place < high
