"""The plot of the loss."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnxloom.errors import OnnxLoomError, listed, quoted
from onnxloom.files import replacing
from onnxloom.training.fitting.state import TrainingState

_SUFFIXES = (".png", ".svg", ".pdf")


def plot_loss(state: TrainingState, axes: Any = None) -> Any:
    """Draws on Matplotlib `axes`, or on new ones, and returns them."""
    if axes is None:
        axes = _matplotlib("pyplot").subplots(layout="constrained")[1]
    epochs = range(1, len(state.loss_curve) + 1)
    for label, curve in (("training", state.loss_curve), ("validation", state.validation_loss_curve)):
        if curve:
            axes.plot(epochs[-len(curve) :], curve, label=label, marker="." if len(curve) < 30 else None)
    axes.set(xlabel="epoch", ylabel="loss")
    axes.locator_params(axis="x", integer=True)
    if state.loss_curve:
        axes.legend()
    return axes


def loss_plotter(path: Path) -> Callable[[TrainingState], None]:
    """What writes the plot to a file. It refuses now what it could not do then."""
    if path.suffix.lower() not in _SUFFIXES:
        raise OnnxLoomError(f"The plot {quoted(path)} must end in one of {listed(_SUFFIXES)}.")
    figure = _matplotlib("figure").Figure(layout="constrained")

    def write(state: TrainingState) -> None:
        plot_loss(state, figure.add_subplot())
        with replacing(path) as temporary:
            figure.savefig(temporary, format=path.suffix[1:].lower())

    return write


def _matplotlib(module: str) -> Any:
    try:
        return importlib.import_module(f"matplotlib.{module}")
    except ImportError:
        raise OnnxLoomError("Plots need Matplotlib: pip install 'onnxloom[plot]'.") from None
