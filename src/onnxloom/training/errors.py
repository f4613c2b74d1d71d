"""The refusals and warnings of training. Refusals are ValueErrors too, as scikit-learn's conventions ask."""

from onnxloom.errors import OnnxLoomError


class TrainingError(OnnxLoomError, ValueError):
    """The settings, the data or a saved state do not fit the model."""


class DivergenceError(TrainingError):
    """The loss or a weight stopped being finite. The last finite weights are kept."""


class OverfittingWarning(UserWarning):
    """A fit is likely to overfit with nothing to show it, or its holdout shows that it has."""


class MonotonicityWarning(UserWarning):
    """A forest was monotone in a column, and is no longer."""
