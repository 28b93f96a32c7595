"""Which checks and profiles a thread's launches get."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from lanewise.plugin_api.errors import InvalidArgumentError

if TYPE_CHECKING:
    from lanewise.devices.sim.profiling.profile import Profile

ALWAYS_ON = ("memory", "sync")
OPTIONAL = ("race", "init", "stream")


class Options(NamedTuple):
    checks: tuple[str, ...] = ()
    seed: int | None = None
    profiles: "tuple[Profile, ...]" = ()


DEFAULTS = Options()


# Work that a parallel device does on other threads takes the caller's context with it.
_chosen: ContextVar[Options] = ContextVar("lanewise.sim.options")


class _Current:
    default = DEFAULTS

    @property
    def options(self) -> Options:
        return _chosen.get(self.default)


current = _Current()


@contextmanager
def checks(*names: str, seed: int | None = None) -> Iterator[None]:
    """Check the work that this thread gives the simulator inside the `with` block.

    `names` are "race", "init", "stream" or "all"; "memory" and "sync" are always on. A `seed`
    picks another order of blocks and threads, the same each time. Nested blocks add their checks.
    """
    known = (*ALWAYS_ON, *OPTIONAL, "all")
    if unknown := [name for name in names if name not in known]:
        raise InvalidArgumentError(
            f"there is no check {unknown[0]!r}; choose from {', '.join(map(repr, known))}"
        )
    if seed is not None and not hasattr(seed, "__index__"):
        raise InvalidArgumentError(f"seed must be an integer or None; got {seed!r}")
    outer = current.options
    chosen = tuple(name for name in OPTIONAL if name in (*names, *outer.checks) or "all" in names)
    with using(outer._replace(checks=chosen, seed=outer.seed if seed is None else int(seed))):
        yield


@contextmanager
def using(options: Options) -> Iterator[None]:
    token = _chosen.set(options)
    try:
        yield
    finally:
        _chosen.reset(token)


def set_default(options: Options) -> None:
    """Set what holds outside any `with` block, in every thread."""
    current.default = options
