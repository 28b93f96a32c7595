"""What a timeline holds. Times are seconds from its start."""

from typing import NamedTuple


class Span(NamedTuple):
    """An "op" or a "range" on a thread, or a "launch" or a "copy" on a stream.

    `track` names that thread or stream. For an op, `detail` describes its inputs.
    """

    kind: str
    name: str
    device: str
    track: str
    start: float
    seconds: float
    nbytes: int = 0
    detail: str = ""


class MemoryChange(NamedTuple):
    """An allocation, or with negative `nbytes` a release, and the pool's bytes in use after it."""

    device: str
    track: str
    time: float
    nbytes: int
    in_use: int
