"""Checks, a seed, a profile and breakpoints for a whole process, which its children inherit."""

import atexit
import functools
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lanewise.devices.sim.machine import options
from lanewise.devices.sim.tools.profiling.profile import Profile, checked_path
from lanewise.plugin_api.errors import InvalidArgumentError, UnavailableError

if TYPE_CHECKING:
    from lanewise.devices.sim.machine.fault_log import FaultLog
    from lanewise.devices.sim.tools.debugger.breakpoints import Breakpoint

CHECK, SEED, PROFILE = "LANEWISE_CHECK", "LANEWISE_SEED", "LANEWISE_PROFILE"
PROFILE_FILES = "LANEWISE_PROFILE_FILES"
KEEP_GOING, BREAKPOINTS = "LANEWISE_KEEP_GOING", "LANEWISE_BREAKPOINTS"
COVERAGE = "LANEWISE_COVERAGE"


def export(checks: Sequence[str], seed: int | None, profile: bool) -> None:
    """Add to what the environment asks for, and apply that. Commas may join checks.

    `index` is on unless either turns it off, since numba's own simulator checks indices too.
    """
    names = _names(",".join(["index", os.environ.get(CHECK, ""), *checks]))
    with options.checks(*names, seed=seed):
        pass  # Refuses a wrong name while nothing has changed.
    # If a name is repeated, keep its last place, because later names override earlier ones.
    os.environ[CHECK] = ",".join(reversed(dict.fromkeys(reversed(names))))
    if seed is not None:
        os.environ[SEED] = str(int(seed))
    if profile:
        os.environ[PROFILE] = "1"
    apply()


def save_profile_to(paths: Sequence[str | os.PathLike[str]]) -> None:
    """Make the profile at exit go to files. Other processes add their ids to the names."""
    files = [str(checked_path(path)) for path in paths]
    os.environ.update({PROFILE: "1", PROFILE_FILES: json.dumps([os.getpid(), files])})


def keep_going() -> None:
    """Make kernels go on after their faults, once the environment is applied."""
    os.environ[KEEP_GOING] = "1"


def break_at(places: Sequence[str], block: str | None, thread: str | None) -> None:
    """Set breakpoints, once the environment is applied. A block or a thread is "x" or "x,y,z"."""
    try:
        chosen = [text and list(map(int, text.split(","))) for text in (block, thread)]
    except ValueError:
        raise InvalidArgumentError("give a block or a thread as X, as X,Y or as X,Y,Z") from None
    os.environ[BREAKPOINTS] = json.dumps([[place, *chosen] for place in places])


def start_coverage() -> None:
    """In a compiled program, add its kernels' lines to coverage.py's data if that is asked for."""
    if os.environ.get(COVERAGE, "0") in ("", "0"):
        return
    try:
        import coverage
    except ImportError:
        raise UnavailableError(f"{COVERAGE} needs coverage.py; pip install coverage") from None
    if coverage.Coverage.current() is None:
        measuring = coverage.Coverage(auto_data=True)
        # The Python that runs here is lanewise's own.
        measuring.set_option("run:omit", [*measuring.config.run_omit, "*.py"])
        measuring.set_option("run:disable_warnings", ["no-data-collected", "module-not-imported"])
        measuring.start()


def apply() -> None:
    """Make what the environment asks for the default of every thread."""
    try:
        seed = int(os.environ[SEED]) if os.environ.get(SEED) else None
        with (
            options.using(options.DEFAULTS),
            options.checks(*_names(os.environ.get(CHECK, "")), seed=seed),
        ):
            chosen = options.current.options
    except ValueError as error:
        raise InvalidArgumentError(f"{CHECK} or {SEED} cannot be used: {error}") from None
    if os.environ.get(PROFILE, "0") not in ("", "0"):
        chosen = chosen._replace(profiles=(_profile_until_exit(),))
    if os.environ.get(KEEP_GOING, "0") not in ("", "0"):
        chosen = chosen._replace(faults=_faults_until_exit())
    if places := os.environ.get(BREAKPOINTS):
        chosen = chosen._replace(breakpoints=_breakpoints_until_exit(places))
    options.set_default(chosen)


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


@functools.cache
def _faults_until_exit() -> "FaultLog":
    from lanewise.devices.sim.machine.fault_log import FaultLog

    (log := FaultLog(prints=True)).count_at_exit()
    return log


@functools.cache
def _breakpoints_until_exit(places: str) -> "tuple[Breakpoint, ...]":
    from lanewise.devices.sim.tools.debugger.breakpoints import Breakpoint

    made = tuple(Breakpoint(*place) for place in json.loads(places))

    @atexit.register
    def name_those_never_reached() -> None:
        for each in made:
            if each.is_enabled and not each.hits:
                print(f"lanewise: no thread stopped at the breakpoint {each}", file=sys.stderr)

    return made


@functools.cache
def _profile_until_exit() -> Profile:
    profile = Profile()

    @atexit.register
    def print_report() -> None:
        owner, files = json.loads(os.environ.get(PROFILE_FILES) or "[0, []]")
        is_owner, has_counts = owner == os.getpid(), profile.launches or profile.stand_ins
        if has_counts and not files:
            print(profile.report(), file=sys.stderr)
        for file in map(Path, files if has_counts or is_owner else ()):
            file = file if is_owner else file.with_suffix(f".{os.getpid()}{file.suffix}")
            profile.save(file)
            print(f"lanewise: wrote the profile to {file}", file=sys.stderr)

    return profile
