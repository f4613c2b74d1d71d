"""The refusals of training. They are ValueErrors too, as scikit-learn's conventions ask."""

from onnxloom.errors import OnnxLoomError


class TrainingError(OnnxLoomError, ValueError):
    """The settings, the data or a saved state do not fit the model."""


class DivergenceError(TrainingError):
    """The loss or a weight stopped being finite. The last finite weights are kept."""
