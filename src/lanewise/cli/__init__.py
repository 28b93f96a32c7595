"""The `lanewise` command."""

import contextlib
import sys
import traceback
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import lanewise
from lanewise.cli.bench import bench
from lanewise.cli.compare import compare
from lanewise.cli.devices import devices
from lanewise.cli.explain import explain
from lanewise.cli.run import PASS_ON_THE_REST, run
from lanewise.plugin_api.errors import Error

UNUSABLE = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(bench)
app.command()(compare)
app.command()(devices)
app.command()(explain)
app.command(context_settings=PASS_ON_THE_REST)(run)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lanewise {lanewise.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run one kernel on a card, the simulator and the CPU."""


def main() -> None:
    """Run the command line, and report a failure by the user's own lines."""
    warnings.showwarning = _show_warning
    try:
        app(prog_name="lanewise")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        packages = (Path(lanewise.__file__).parent, Path(typer.__file__).parent)
        ours = (*packages, Path(contextlib.__file__))
        theirs = [
            frame
            for frame in frames[1:]
            if Path(frame.filename).is_absolute()
            and not any(map(Path(frame.filename).is_relative_to, ours))
        ]
        is_known = isinstance(error, Error)
        is_located = theirs or is_known or isinstance(error, SyntaxError)
        sys.stderr.writelines(traceback.format_list(theirs if is_located else frames))
        cause = str(error) if is_known else "".join(traceback.format_exception_only(error))
        print(f"error: {cause.strip()}", file=sys.stderr)
        sys.exit(UNUSABLE)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
