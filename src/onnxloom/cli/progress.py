"""A progress bar on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def row_progress(wanted: bool) -> Iterator[Callable[[int, float], None]]:
    """A function to tell the rows done and their share of the whole. It draws only on a terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield lambda rows, share: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    count, time = TextColumn("{task.fields[rows]:,} rows"), TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(
        BarColumn(), TaskProgressColumn(), count, time, console=Console(stderr=True), redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=1.0, rows=0)
        # Readers run ahead of the rows that are written, so only the end says 100%.
        yield lambda rows, share: bar.update(task, completed=min(share, 0.99), rows=rows)
        bar.update(task, completed=1.0)
