"""A progress bar for bytes."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Advance = Callable[[int], None]


@contextlib.contextmanager
def progress_bar(label: str, total: int, is_wanted: bool) -> Iterator[Advance]:
    """Show a bar, which vanishes at the end, if standard error is a terminal."""
    if not (is_wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label if label.isprintable() else ascii(label), total=total)
        yield lambda count: bar.advance(task, count)
