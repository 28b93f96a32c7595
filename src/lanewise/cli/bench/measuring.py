"""Checks a case in each library, then times them in turns."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lanewise as lw
from lanewise.cli.bench.cases import Case, Shape
from lanewise.cli.bench.libraries import Library, Namespace, ours
from lanewise.testing.references import reference

Array = NDArray[Any]

_CHECKED_LINES = 64
_ROUNDS = 5
# A peer may be less accurate than we must be, but its time counts only if it is roughly right.
_PEER_TOLERANCE = 1e-2
# Some libraries' threads spin for a while after a call, and would slow the next library.
_PAUSE_SECONDS = 0.02
_CALLS_IN_A_ROW_ON_A_CARD = 8
_REFERENCE = Namespace(reference, contiguous=np.asarray)


@dataclass(frozen=True)
class Measurement:
    """One library on one case. A wrong result is not timed."""

    seconds: float | None
    ulps: float


@dataclass(frozen=True)
class Result:
    """`nbytes` is the size of the inputs and the output; None where memory is not the limit."""

    case: str
    shapes: list[Shape]
    nbytes: int | None
    ours: Measurement
    peers: dict[str, Measurement]

    @property
    def speedup(self) -> float | None:
        """The fastest peer's time over ours."""
        times = [peer.seconds for peer in self.peers.values() if peer.seconds]
        return min(times) / self.ours.seconds if times and self.ours.seconds else None


class Bench:
    """Measures on one device, with inputs of `side` squared elements and `seconds` a library."""

    def __init__(
        self, device: lw.Device, side: int, peers: Sequence[Library], seconds: float
    ) -> None:
        self.device, self.side, self.peers = device, side, peers
        self._ours = ours(device)
        self._seconds = seconds
        self._numbers = functools.cache(self._draw)

    @functools.cached_property
    def copy_bandwidth(self) -> float:
        """The bytes a second, read and written, of the device's own copy or ours if faster."""
        source = self._ours.upload(self._input(0, (self.side, self.side)))
        target = lw.empty_like(source)
        ranges = (target.memory, 0, source.memory, source.offset, source.nbytes)
        stream = self.device.current_stream.handle
        calls = [
            lambda: target.__setitem__(..., source),
            lambda: self.device.executor.copy_on_device(*ranges, stream),
        ]
        return 2 * int(source.nbytes) / min(self._time([(call, self._ours) for call in calls]))

    def measure(self, case: Case) -> Result:
        """Check the case in each library that has it, and time the right ones."""
        shapes = case.shapes(self.side)
        inputs = [self._input(position, shape) for position, shape in enumerate(shapes)]
        sampled = [
            _lines(x, axis).astype(float) for x, axis in zip(inputs, case.lines[1:], strict=True)
        ]
        expected = np.asarray(case.run(_REFERENCE, *sampled), float)
        errors, calls, nbytes = {}, {}, sum(x.nbytes for x in inputs)
        for library in (self._ours, *self.peers):
            prepare = library.fuse if case.is_fused else library.compile
            function = prepare(functools.partial(case.run, library.xp))
            call = functools.partial(function, *map(library.upload, inputs))
            try:
                result = call()
            except NotImplementedError:
                if library is self._ours:
                    raise
                continue
            actual = library.download(_lines(result, case.lines[0]))
            errors[library.name] = _ulps(actual, expected, case.cancels)
            if library is self._ours:
                nbytes += result.nbytes
                is_right = errors[library.name] <= case.ulps
            else:
                is_right = _ulps(actual, expected, True) <= _PEER_TOLERANCE * 2**23
            if is_right:
                calls[library.name] = call, library
            del result
        times = dict(zip(calls, self._time(list(calls.values())), strict=True))
        found = {name: Measurement(times.get(name), ulps) for name, ulps in errors.items()}
        own = found.pop(self._ours.name)
        return Result(case.name, shapes, None if case.is_compute_bound else nbytes, own, found)

    def _draw(self, position: int, size: int) -> Array:
        return np.random.default_rng(position).standard_normal(size, np.float32)

    def _input(self, position: int, shape: Shape) -> Array:
        size = math.prod(shape)
        drawn = self._numbers(position, size if position > 1 else max(size, self.side**2))
        return drawn[:size].reshape(shape)

    def _time(self, calls: Sequence[tuple[Callable[[], Any], Library]]) -> list[float]:
        """Return each call's median. They take turns, so that a noisy moment hits all alike."""
        in_a_row = _CALLS_IN_A_ROW_ON_A_CARD if self.device.platform == "cuda" else 1
        samples: list[list[float]] = [[] for _ in calls]
        for _ in range(_ROUNDS):
            for (call, library), times in zip(calls, samples, strict=True):
                time.sleep(min(_PAUSE_SECONDS, self._seconds))
                library.wait(call())
                deadline = time.perf_counter() + self._seconds / _ROUNDS
                while True:
                    start = time.perf_counter()
                    for _ in range(in_a_row - 1):
                        call()
                    library.wait(call())
                    times.append(((end := time.perf_counter()) - start) / in_a_row)
                    if end > deadline:
                        break
        return [statistics.median(times) for times in samples]


def _lines(x: Any, axis: int | None) -> Any:
    if axis is None:
        return x
    # An odd step visits every position within a pack or a tile.
    return x[(*[slice(None)] * axis, slice(None, None, x.shape[axis] // _CHECKED_LINES | 1))]


def _ulps(actual: Array, expected: Array, cancels: bool) -> float:
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return math.inf
    scale = np.maximum(np.abs(expected), cancels * np.sqrt(np.mean(expected**2)))
    return float(np.max(np.abs(actual - expected) / np.spacing(scale.astype(np.float32))))
