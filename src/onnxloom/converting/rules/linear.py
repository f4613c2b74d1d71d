"""Models of matrix products that skl2onnx lacks or gets wrong, and constants."""

from typing import Any

import numpy as np

from onnxloom.converting import delegated
from onnxloom.converting.arithmetic import clip
from onnxloom.converting.conversion import PREDICTORS, TRANSFORMERS, Conversion, rule
from onnxloom.converting.estimator import as_matrix, call
from onnxloom.converting.features import Features
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import FLOAT64, INT64, Matrix

_ACTIVATIONS = {"identity": "Identity", "logistic": "Sigmoid", "tanh": "Tanh", "exp": "Exp"}


@rule(PREDICTORS, "SGDClassifier")
def gradient_descent(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    """Several classes' probabilities often tie at 0 or 1, and the label still goes by the decisions."""
    if method != "predict":
        return delegated.predicted(conversion, step, x, method)
    decisions = x.numbers(FLOAT64) @ as_matrix(step.coef_).T + step.intercept_
    return (decisions > 0).astype(INT64) if decisions.width == 1 else decisions.argmax()


@rule(PREDICTORS, "BaseMultilayerPerceptron")
def network(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    """skl2onnx has no probabilities for several labels, and no link for Poisson's loss."""
    has_labels = step.out_activation_ == "logistic" and step.n_outputs_ > 1
    if not has_labels and step.out_activation_ != "exp":
        return delegated.predicted(conversion, step, x, method)
    if has_labels and method == "predict":
        return None
    values, activations = x.numbers(FLOAT64), [step.activation] * (len(step.coefs_) - 1) + [step.out_activation_]
    for weights, offsets, activation in zip(step.coefs_, step.intercepts_, activations, strict=True):
        values = values @ weights + offsets
        values = clip(values, 0, None) if activation == "relu" else values.op(_ACTIVATIONS[activation])
    return values


@rule(TRANSFORMERS, "FastICA", "FactorAnalysis")
def projection(conversion: Conversion, step: Any, x: Features) -> Matrix:
    """It is affine, so its answers for the origin and for each axis say all."""
    width = len(x.columns)
    origin, *others = as_matrix(call(step, "transform", np.vstack([np.zeros(width), np.eye(width)])))
    return (x.numbers(FLOAT64) @ (np.array(others) - origin) + origin).astype(x.dtype)


@rule(PREDICTORS, "DummyClassifier", "DummyRegressor")
def constant(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    if step.strategy in ("stratified", "uniform"):
        raise UnreadableError("it draws its answers at random")
    if method == "predict" and hasattr(step, "classes_"):
        return None
    cells = x.columns[0].matrix.take([0])
    zeros = cells.op("Equal", cells.name).astype(FLOAT64) * 0.0
    return zeros + as_matrix(call(step, method, x.sample))[0].astype(FLOAT64)
