"""Timing work on a device, warmed up and waited for."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.core.device import Device
from lanewise.core.device_names import device as named_device
from lanewise.core.dispatch import Attrs, Operation, apply, intercept
from lanewise.core.foreign import ForeignArray, read_foreign
from lanewise.core.launch.launcher import LAUNCH
from lanewise.core.launch.loading import default_device
from lanewise.core.placement import choose_device
from lanewise.core.platforms import shared_devices, started_devices
from lanewise.core.tensor import Tensor
from lanewise.devices.sim.streams import newest_work
from lanewise.graph.structure import flatten
from lanewise.plugin_api.errors import Error, InvalidArgumentError

_FEWEST_RUNS, _MOST_RUNS, _BUDGET_SECONDS = 3, 200, 0.5


@dataclass(frozen=True)
class Timing:
    """The seconds that each run took. A `simulated` time says nothing about real hardware."""

    samples: tuple[float, ...]
    device: Device
    simulated: bool

    @property
    def median(self) -> float:
        """The middle run's seconds."""
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, in seconds."""
        low, high = np.percentile(self.samples, [25, 75])
        return float(high - low) / 2

    def __str__(self) -> str:
        label = ", simulated" if self.simulated else ""
        return (
            f"{format_seconds(self.median)} ± {self.spread / (self.median or 1):.0%} "
            f"({len(self.samples)} runs on {self.device}{label})"
        )


def benchmark(
    fn: Callable[..., Any],
    /,
    *args: Any,
    device: Device | str | None = None,
    runs: int | None = None,
) -> Timing:
    """Time `fn(*args)` after one call to warm up: `runs` times, or for about half a second.

    Time runs from idle to idle, by events on the device that the work used, or the one given. Work
    that other libraries queue on a card, on any stream, is waited for too.
    """
    if runs is not None and runs < 1:
        raise InvalidArgumentError(f"runs must be 1 or more; got {runs}")
    with devices_used() as used, simulators_used() as simulated:
        result = fn(*args)
    cards = shared_devices()
    _wait_for_others(result, cards)
    synchronize()
    if not any(other.simulated for other in used):
        used += simulated
    used += _cards_of([args, result])
    del result
    simulators = [other for other in used if other.simulated]
    target = named_device(device or choose_device(simulators or used))
    samples = sample(lambda: _wait_for_others(fn(*args), cards), target, runs)
    return Timing(samples, target, bool(simulators))


def _wait_for_others(result: Any, cards: Sequence[Device]) -> None:
    for leaf in flatten(result)[0]:
        # JAX's arrays, whose work may not even be queued yet.
        if hasattr(leaf, "block_until_ready"):
            leaf.block_until_ready()
    for card in cards:
        card.executor.synchronize_all()


def _cards_of(tree: Any) -> list[Device]:
    others = [leaf for leaf in flatten(tree)[0] if not isinstance(leaf, Tensor)]
    cards = []
    for leaf in others:
        # A tensor that a kernel could not take is no reason to refuse to time a function of it.
        with contextlib.suppress(Error):
            if isinstance(array := read_foreign(leaf, "an argument"), ForeignArray):
                cards.append(array.device)
    return cards


@contextlib.contextmanager
def devices_used() -> Iterator[list[Device]]:
    """Collect the devices that this thread's work inside the block runs on."""
    used: list[Device] = []

    def note(op: Operation, inputs: Sequence[Tensor], attrs: Attrs) -> Sequence[Tensor]:
        outputs = apply(op, inputs, attrs)
        found = [tensor.device for tensor in (*inputs, *outputs)]
        if op is LAUNCH and all(device.host_memory for device in found):
            found.append(attrs["stream"].device if attrs["stream"] else default_device())
        used.extend(device for device in dict.fromkeys(found) if device not in used)
        return outputs

    with intercept(note):
        yield used


@contextlib.contextmanager
def simulators_used() -> Iterator[list[Device]]:
    """Collect a simulator if any got work inside the block. numba's passes no interceptor."""
    queued_before, used = newest_work(), list[Device]()
    yield used
    if newest_work() > queued_before:
        used += [device for device in started_devices() if device.simulated][:1]


def sample(call: Callable[[], object], device: Device, runs: int | None) -> tuple[float, ...]:
    """Time a call that is already warm."""
    samples: list[float] = []
    deadline = time.perf_counter() + _BUDGET_SECONDS
    while len(samples) < (runs or _MOST_RUNS):
        if not runs and len(samples) >= _FEWEST_RUNS and time.perf_counter() > deadline:
            break
        samples.append(time_once(call, device))
    return tuple(samples)


def format_seconds(seconds: float) -> str:
    """Write a time with three digits."""
    for unit, scale in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def time_once(call: Callable[[], object], device: Device) -> float:
    """Return the seconds of one call, on devices that are idle."""
    stream = device.current_stream
    start = stream.record(timing=True)
    call()
    # Work that went to other streams or devices counts too.
    for other in started_devices():
        other.join(stream)
    end = stream.record(timing=True)
    synchronize()
    return end.seconds_since(start)


def synchronize() -> None:
    """Wait for every device."""
    for device in started_devices():
        device.synchronize()
