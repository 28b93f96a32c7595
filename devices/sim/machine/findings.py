"""What a check found, and the `KernelFault` that says so."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lanewise.devices.sim.machine.callers import UNKNOWN, resolved
from lanewise.devices.sim.runtime.artifacts import Site
from lanewise.kernels.compile.ptx.sources import is_library
from lanewise.kernels.compile.source import line_of
from lanewise.plugin_api import Dim3, KernelEntry
from lanewise.plugin_api.errors import KernelFault, StackFrame

VERBS = {"read": "reads", "write": "writes", "update": "atomically updates"}
_HOST_LINES = {
    "launched_at": "The kernel was launched",
    "allocated_at": "The array was allocated",
    "freed_at": "It was freed",
}
# A deep recursion is shown by its two ends.
_FRAMES_AT_EACH_END = 8
_LONGEST_NAME = 120
_PARENT = "\nIts parent is thread {parent_thread} of block {parent_block} of {parent_kernel}"


@dataclass(frozen=True)
class ProgramEntry(KernelEntry):
    """A kernel whose author sees programs and not blocks, as in Triton."""

    blocks_per_program: int = 1

    def program_of(self, block: Dim3) -> Dim3:
        return block[0] // self.blocks_per_program, block[1], block[2]


def thread_name(entry: KernelEntry | None, thread: Dim3, block: Dim3 | None) -> str:
    """Name a thread in the terms of its kernel's author, and its block too if that is given."""
    if not isinstance(entry, ProgramEntry):
        return f"thread {thread}" + (f" of block {block}" if block else "")
    if block is None:
        return f"thread {thread[0]}"
    rank = f" of block {block[0] % entry.blocks_per_program}" * (entry.blocks_per_program > 1)
    return f"thread {thread[0]}{rank} of program {entry.program_of(block)}"


def _quoted(file: str, line: int) -> str:
    text = line_of(file, line).strip()
    return f"\n{line:>6} | {text}" if text else ""


def _short(function: str) -> str:
    """Leave out the arguments of templates, which in CUTLASS or CUB can fill a screen."""
    if len(function) <= _LONGEST_NAME:
        return function
    while (shorter := re.sub(r"<[^<>]*>", "\0", function)) != function:
        function = shorter
    function = function.replace("\0", "<...>")
    return function if len(function) <= _LONGEST_NAME else f"{function[:_LONGEST_NAME]}..."


def _calls(stack: Sequence[StackFrame], inside: Sequence[StackFrame]) -> Iterator[str]:
    """Word the callers of the first frame, and then the library's frames that are `inside` it."""
    hidden = range(_FRAMES_AT_EACH_END, len(stack) - _FRAMES_AT_EACH_END)
    for depth, (function, file, line) in enumerate(stack):
        if depth and depth not in hidden:
            callee = _short(stack[depth - 1].function)
            yield f"\n{callee} was called by {_short(function)} at {file}:{line}"
            yield "" if is_library(file) else _quoted(file, line)
        elif hidden and depth == hidden[0]:
            yield f"\n... and so on, through {len(hidden)} more calls"
    for function, file, line in reversed(inside):
        yield f"\nThat line had gone into {_short(function) or 'library code'} at {file}:{line}"


class Finding(NamedTuple):
    """`problem` ends a sentence whose subject is the thread. `details` go into the fault."""

    site: Site
    problem: str
    details: dict[str, Any]

    def fault(
        self,
        name: str,
        block: Dim3 | None = None,
        thread: Dim3 | None = None,
        entry: KernelEntry | None = None,
        frames: Sequence[StackFrame] = (),
    ) -> KernelFault:
        """`frames` are the site's calls, the innermost first."""
        first = next((n for n, frame in enumerate(frames) if not is_library(frame.file)), None)
        stack, inside = frames[first:], frames[: first or 0]
        own = (self.site.file, self.site.line) if first is None else stack[0][1:]
        file, line = resolved(own)
        site = self.site._replace(file=file, line=line)
        details = dict(self.details)
        for key in _HOST_LINES.keys() & details.keys():
            details[key] = resolved(details[key])
        subject = "it" if thread is None else thread_name(entry, thread, block)
        if isinstance(entry, ProgramEntry) and block is not None:
            details["program"] = entry.program_of(block)
        message = (
            f"{site.kind} fault in {name} at {site.file}:{site.line}: {subject} {self.problem}"
        )
        lines = [(site.file, site.line)]
        if "other_file" in details:
            lines.append((details["other_file"], details["other_line"]))
        message += "".join(_quoted(*line) for line in dict.fromkeys(lines))
        if (element := details.pop("element", None)) is not None:
            message += f"\nThat is {element}"
            details |= {"index": element.index, "shape": element.shape}
        message += "".join(_calls(stack, inside))
        if "parent_kernel" in details:
            message += _PARENT.format_map(details)
        for key, sentence in _HOST_LINES.items():
            if details.get(key, UNKNOWN) != UNKNOWN:
                message += "\n{} at {}:{}".format(sentence, *details[key]) + _quoted(*details[key])
        place: dict[str, Any] = {"file": site.file, "line": site.line, "stack": stack}
        return KernelFault(
            message, site.kind, kernel=name, block=block, thread=thread, **place, **details
        )


def other_place(site: Site) -> dict[str, Any]:
    return {"other_file": site.file, "other_line": site.line}


def coordinates(index: int, shape: Dim3) -> Dim3:
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])
