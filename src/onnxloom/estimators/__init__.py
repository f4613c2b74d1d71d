"""ONNX models as scikit-learn estimators. The names in `__all__` are the public interface."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ImportError("onnxloom.estimators needs scikit-learn: pip install 'onnxloom[estimators]'.", name="sklearn")

from onnxloom.estimators.classifier import OnnxClassifier
from onnxloom.estimators.regressor import OnnxRegressor
from onnxloom.estimators.transformer import OnnxTransformer
from onnxloom.training.errors import DivergenceError, MonotonicityWarning, OverfittingWarning, TrainingError
from onnxloom.training.schedules import Constant, Cosine, InverseScaling, Optimal, Schedule
from onnxloom.training.weights import Weight, list_weights

__all__ = [
    "Constant",
    "Cosine",
    "DivergenceError",
    "InverseScaling",
    "MonotonicityWarning",
    "OnnxClassifier",
    "OnnxRegressor",
    "OnnxTransformer",
    "Optimal",
    "OverfittingWarning",
    "Schedule",
    "TrainingError",
    "Weight",
    "list_weights",
]

# Pickles then name the public home of a class, and not the file that holds it today.
for _estimator in (OnnxClassifier, OnnxRegressor, OnnxTransformer):
    _estimator.__module__ = __name__
