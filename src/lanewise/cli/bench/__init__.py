"""`lanewise bench`: the built-in ops beside other libraries, and beside a copy."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

import lanewise as lw
from lanewise.cli.bench import libraries, report
from lanewise.cli.bench.cases import CASES, Case
from lanewise.cli.bench.measuring import Bench
from lanewise.cli.output import print_json
from lanewise.plugin_api.errors import InvalidArgumentError, MissingFileError

SECONDS = 0.5
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def default_side(device: lw.Device) -> int:
    """Return the side of a matrix that does not fit the device's caches: on a card, 1 GiB."""
    return 512 if device.simulated else 4096 if device.host_memory else 16_384


def bench(
    cases: Annotated[
        list[str] | None, typer.Argument(help="Only the cases whose names contain one of these.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, gpu, cuda:1, sim, ...")] = "cpu",
    size: Annotated[
        int | None,
        typer.Option(
            min=8, max=32_768, help="The matrices' side: 4096, on a card 16384, on sim 512."
        ),
    ] = None,
    peers: Annotated[
        str, typer.Option(help="The libraries to compare with if installed, with commas.")
    ] = ",".join(libraries.PEERS),
    seconds: Annotated[
        float, typer.Option(min=0, max=600, help="How long to time each library on each case.")
    ] = SECONDS,
    json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw a .png, .svg or .pdf file.")] = None,
) -> None:
    """Check built-in and fused ops, then time them beside NumPy, PyTorch, JAX, CuPy and a copy."""
    chosen, names, target = _choose(cases), _peer_names(peers), lw.device(device)
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise InvalidArgumentError(f"--plot must end in {', '.join(_PLOT_SUFFIXES)}; got {plot}")
    if plot and not plot.parent.is_dir():
        raise MissingFileError(f"there is no folder {plot.parent} for the plot")
    runner = Bench(target, size or default_side(target), libraries.peers(target, names), seconds)
    results, console = [], Console(stderr=True)
    # It is redrawn between cases only, so that no thread competes with what is timed.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(chosen))
        for done, case in enumerate(chosen):
            progress.update(task, description=case.name, completed=done, refresh=True)
            results.append(runner.measure(case))
    if json:
        print_json(report.as_json(runner, results))
    else:
        report.print_report(runner, results)
    if plot:
        report.plot(runner, results, plot)
    if any(result.ours.seconds is None for result in results):
        raise typer.Exit(1)


def _choose(words: list[str] | None) -> list[Case]:
    for word in words or ():
        if not any(word in case.name for case in CASES):
            known = ", ".join(case.name for case in CASES)
            raise InvalidArgumentError(f"no case has {word!r} in its name; the cases are: {known}")
    return [case for case in CASES if not words or any(word in case.name for word in words)]


def _peer_names(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(text.lower().replace(",", " ").split()))
    for name in set(names) - set(libraries.PEERS):
        raise InvalidArgumentError(f"{name!r} is not a peer; use {', '.join(libraries.PEERS)}")
    return names
