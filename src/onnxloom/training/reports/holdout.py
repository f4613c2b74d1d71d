"""How well a model's predictions match held-out samples."""

from dataclasses import replace

import numpy as np

from onnxloom.errors import OnnxLoomError
from onnxloom.graph.model import Model
from onnxloom.training.data.samples import Checked
from onnxloom.training.fitting.state import TrainingState
from onnxloom.training.model.outputs import Outputs
from onnxloom.training.predict import Predictor
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor


def score_on(data: Checked, model: Model, outputs: Outputs, state: TrainingState, settings: Settings) -> float | None:
    """A classifier's accuracy, or a regressor's R2. None where it has no value."""
    if data.y is None:
        return None
    try:
        # One pass over a holdout does not repay compiling.
        predictor = Predictor(model, outputs, state, replace(settings, engine="numpy"))
        predicted = predictor.values(data.rows) if state.classes is None else predictor.labels(data.rows)
    except OnnxLoomError:
        # A label may need inputs that the loss does not. That must not cost the fit.
        return None
    return _r_squared(predicted, data.y) if state.classes is None else _accuracy(predicted, data.y)


def _accuracy(predicted: Tensor, y: Tensor) -> float:
    """With several labels a sample, all must be right."""
    return float(np.mean((predicted.reshape(len(y), -1).astype(object) == y.reshape(len(y), -1)).all(axis=1)))


def _r_squared(predicted: Tensor, y: Tensor) -> float | None:
    """The mean over the outputs. It has no value where y is constant."""
    y, predicted = (values.reshape(len(y), -1).astype(np.float64) for values in (y, predicted))
    spread = y.var(axis=0)
    return float(np.mean(1 - np.mean((predicted - y) ** 2, axis=0) / spread)) if spread.all() else None
