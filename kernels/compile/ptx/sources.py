"""Finds the lines of the source that an instruction came from."""

import functools
import re
from typing import NamedTuple

from lanewise.kernels.compile.ptx.syntax import PTX_FILE, Instruction, Unit

_LIBRARY = re.compile(
    r"/(nvidia/[^/]+|cuda[-\d.]*)/(bin/\.\./)?include/|/targets/[^/]+/include/"
    r"|/toolkits/sm_[^/]+/(libexec/\.\./)?include/"
    r"|^/usr/include/|/include/c\+\+/"
    r"|/cupy/_core/include/|/numba_cuda/|/(site|dist)-packages/numba/|__nv_nvrtc_builtin_header"
    r"|^<ptx>$|/triton/(language|experimental|tools)/"
    r"|(^|/)(<[^/]*numba[^/]*>|<unnamed-cu>|nrt\.cu)$"
)


class SourceFrame(NamedTuple):
    """`function` is the symbol of an inlined function, if the PTX has it."""

    function: str
    file: str
    line: int


@functools.cache
def is_library(path: str) -> bool:
    return _LIBRARY.search(path) is not None


def frames_of(unit: Unit, instruction: Instruction) -> list[SourceFrame]:
    """Return an instruction's line, and then each line at which the one before was inlined."""
    frames, position = [], instruction.position
    names = _strings(unit.sections.get(".debug_str", ""))
    while position is not None:
        if position.line and (path := unit.files.get(position.file)) is not None:
            frames.append(SourceFrame(names.get(position.function, ""), path, position.line))
        position = position.inlined_at
    return frames


def source_line(unit: Unit, instruction: Instruction) -> tuple[str, int]:
    """Return the innermost file and line outside library code, or else the line of the PTX."""
    found = PTX_FILE, instruction.line
    for frame in frames_of(unit, instruction):
        found = frame.file, frame.line
        if not is_library(frame.file):
            break
    return found


@functools.lru_cache(maxsize=16)
def _strings(section: str) -> dict[str, str]:
    """Return the text at each label of `.debug_str`."""
    labelled = re.findall(r"([\w$]+):((?:\s*\.b8[\s\d,]*)+)", section)
    codes = {label: re.findall(r"\b\d+", data) for label, data in labelled}
    return {
        x: bytes(int(n) % 256 for n in codes[x]).rstrip(b"\0").decode(errors="replace")
        for x in codes
    }
