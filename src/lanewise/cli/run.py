"""`lanewise run`."""

import itertools
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from lanewise.cli.output import ProfileFiles
from lanewise.plugin_api.errors import InvalidArgumentError, MissingFileError
from lanewise_command.shortcuts import SOURCE_SUFFIXES, hand_over


def run(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="PROGRAM [ARGS]",
            help="A script, CUDA sources or a binary.",
        ),
    ],
    module: Annotated[bool, typer.Option("-m", help="PROGRAM is the name of a module.")] = False,
    check: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Also check race, init, stream, overflow, all of them, or nan. Indices are "
            "checked unless no-index.",
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The simulator's order of threads.")] = None,
    card: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The card to simulate, such as T4, B200 or sm_89."),
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="At exit, show the counters for each line.")
    ] = False,
    save_profile: ProfileFiles = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Report every distinct fault, and fail at the end.")
    ] = False,
    break_at: Annotated[
        list[str] | None,
        typer.Option("--break", metavar="PLACE", help="Stop kernels at FILE:LINE or a function."),
    ] = None,
    block: Annotated[
        str | None, typer.Option(metavar="X,Y,Z", help="Stop only this block.")
    ] = None,
    thread: Annotated[
        str | None, typer.Option(metavar="X,Y,Z", help="Stop only this thread.")
    ] = None,
    leaks: Annotated[
        bool, typer.Option("--leaks", help="List the memory that a CUDA program never frees.")
    ] = False,
    coverage: Annotated[
        bool,
        typer.Option("--coverage", help="Add a CUDA program's kernel lines to coverage.py's data."),
    ] = False,
    nvcc_flags: Annotated[
        str, typer.Option(metavar="FLAGS", help="More flags for compiling CUDA sources.")
    ] = "",
) -> None:
    """Run a Python program or a CUDA C++ program, with the simulator as its device.

    Exits as the program does, or with 1 if a kernel faulted and the program took no notice.
    """
    from lanewise.devices.sim.cards import choose_card
    from lanewise.devices.sim.machine import options
    from lanewise.devices.sim.tools import environment

    if card is not None:
        choose_card(card)
    if save_profile:
        environment.save_profile_to(save_profile)
    if keep_going:
        environment.keep_going()
    if break_at:
        environment.break_at(break_at, block, thread)
    elif block or thread:
        raise InvalidArgumentError(
            "--block and --thread choose who stops at --break; give that too"
        )
    if not module and not Path(command[0]).exists():
        raise MissingFileError(f"there is no script {command[0]!r}; for a module, put -m before it")
    environment.export(check or (), seed, profile)
    checks = options.current.options.checks
    # The optional checks need optimized code, and a profile describes it.
    is_observed = bool(set(checks) - {"index"} or options.current.options.profiles)
    debug = bool(break_at) or (coverage and not is_observed)
    if not module and (compiled := _compiled(command, nvcc_flags, debug, "init" in checks)):
        os.environ.update({"LANEWISE_LEAKS": "1"} if leaks else {})
        os.environ.update({environment.COVERAGE: "1"} if coverage else {})
        # A saved profile is tied to this process, so the command cannot simply be repeated.
        hand_over(compiled[0], None if save_profile else compiled[1])
    if leaks or nvcc_flags:
        raise InvalidArgumentError("--leaks and --nvcc-flags are for CUDA C++ programs, not Python")
    if coverage:
        raise InvalidArgumentError(
            "for Python, use `lanewise run -m coverage run` and not --coverage"
        )
    from lanewise import numba_compat

    numba_compat.enable(check=check or (), seed=seed, profile=profile)
    # A new interpreter, so that the program finds nothing imported that it did not import itself.
    os.execv(sys.executable, [sys.executable, "-m" if module else "--", *command])


def _compiled(
    command: list[str], nvcc_flags: str, debug: bool, checks_host: bool
) -> tuple[list[str], list[Path] | None] | None:
    """Return the command of a program that is not Python, and its inputs. Sources are built."""
    from lanewise.programs import building, tools

    sources = list(itertools.takewhile(lambda x: x.endswith(SOURCE_SUFFIXES), command))
    if not sources:
        binary = Path(command[0])
        return (command, [binary]) if building.is_runnable_binary(binary) else None
    try:
        flags = shlex.split(nvcc_flags) + [tools.DEBUG] * debug
    except ValueError as error:
        raise InvalidArgumentError(f"--nvcc-flags cannot be split into words: {error}") from None
    # Two sanitizers cannot share a build.
    flags += [tools.CHECK_HOST] * (checks_host and "-fsanitize" not in nvcc_flags)
    # After the sources, `--` lets the first argument be the name of a source file too.
    arguments = command[len(sources) :]
    arguments = arguments[1:] if arguments[:1] == ["--"] else arguments
    built = building.build(list(map(Path, sources)), flags)
    return [str(built.path), *arguments], built.inputs
