"""How well a model's predictions match held-out samples."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from onnxloom.errors import OnnxLoomError
from onnxloom.graph.model import Model
from onnxloom.training.data.samples import Checked
from onnxloom.training.data.targets import are_counted
from onnxloom.training.fitting.state import TrainingState
from onnxloom.training.model.outputs import Outputs
from onnxloom.training.predict import Predictor
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor


def score_on(
    parts: Iterable[Checked], model: Model, outputs: Outputs, state: TrainingState, settings: Settings
) -> float | None:
    """A classifier's accuracy, or a regressor's R2. None where it has no value."""
    if settings.own_loss:
        return None
    try:
        # One pass over a holdout does not repay compiling.
        predictor = Predictor(model, outputs, state, replace(settings, engine="numpy"))
    except OnnxLoomError:
        return None
    predict = predictor.values if state.classes is None else predictor.labels
    figures = []
    for part in parts:
        assert part.y is not None
        try:
            predicted = predict(part.rows)
        except OnnxLoomError:
            # A label may need inputs that the loss does not. That must not cost the fit.
            return None
        if state.classes is None:
            figures.append(_moments(predicted, part.y))
        else:
            figures.append(count_right(predicted, part.y, by_token=bool(state.class_axis)))
    if state.classes is None:
        return _r_squared(figures)
    right, total = np.sum(figures, axis=0)
    return float(right / total)


def count_right(predicted: Tensor, y: Tensor, *, by_token: bool, weights: Tensor | None = None) -> Tensor:
    """The weight of the right answers, and of all. With several labels a sample, all must be right."""
    is_right = predicted.reshape(len(y), -1).astype(object) == y.reshape(len(y), -1)
    is_right = is_right if by_token else is_right.all(axis=1, keepdims=True)
    counted = are_counted(y).reshape(is_right.shape) if by_token else np.ones(is_right.shape)
    counted = counted if weights is None else counted * weights[:, None]
    return np.array([(is_right * counted).sum(), counted.sum()], np.float64)


def _moments(predicted: Tensor, y: Tensor) -> Tensor:
    """For each output: the count, the mean and variance of y, and the mean squared error."""
    y, predicted = (values.reshape(len(y), -1).astype(np.float64) for values in (y, predicted))
    errors = np.mean((predicted - y) ** 2, axis=0)
    return np.array(np.broadcast_arrays(len(y), y.mean(axis=0), y.var(axis=0), errors))


def _r_squared(parts: list[Tensor]) -> float | None:
    """The mean over the outputs, which count as one if their number varies. It has no value where y is constant."""
    is_ragged = len({part.shape for part in parts}) > 1
    counts, means, variances, errors = np.hstack(parts)[..., None] if is_ragged else np.stack(parts, axis=1)
    shares = counts / counts.sum(axis=0)
    spread = (shares * (variances + (means - (shares * means).sum(axis=0)) ** 2)).sum(axis=0)
    return float(np.mean(1 - (shares * errors).sum(axis=0) / spread)) if spread.all() else None
