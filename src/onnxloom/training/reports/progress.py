"""The progress bar, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onnxloom.training.fitting.state import TrainingState

# Takes the share of the fit that is done.
Report = Callable[[float], None]


@contextmanager
def progress(state: TrainingState, last_epoch: int, verbose: int) -> Iterator[Report]:
    """A bar in a terminal or a notebook; in a log file, a line for each epoch."""
    if not verbose:
        yield lambda done: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield _line_writer(state, last_epoch)
        return
    with Progress(TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn(), console=console) as bar:
        task = bar.add_task(_summary(state, last_epoch), total=1)
        yield lambda done: bar.update(task, completed=done, description=_summary(state, last_epoch))


def _line_writer(state: TrainingState, last_epoch: int) -> Report:
    written = len(state.loss_curve)

    def report(done: float) -> None:
        nonlocal written
        if len(state.loss_curve) > written:
            written = len(state.loss_curve)
            print(_summary(state, last_epoch), file=sys.stderr)

    return report


def _summary(state: TrainingState, last_epoch: int) -> str:
    curves = (("loss", state.loss_curve), ("validation loss", state.validation_loss_curve))
    losses = "".join(f", {label} {curve[-1]:.5g}" for label, curve in curves if curve)
    return f"epoch {len(state.loss_curve)}/{last_epoch}{losses}"
