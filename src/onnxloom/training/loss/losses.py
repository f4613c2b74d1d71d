"""Losses and penalties, as nodes. Scores and targets are matrices with a row for each sample."""

from collections.abc import Callable

import numpy as np

from onnxloom.training.loss.arithmetic import Arithmetic
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor

# Keeps the log of a probability finite, where the graph has no logits to take instead.
_SMALLEST_PROBABILITY = 1e-6
# The same for a mean, where the graph has no logarithm to take instead, and for a target of zero.
_SMALLEST_MEAN, _SMALLEST_TARGET = 1e-6, 1e-30


def _squared(calc: Arithmetic, error: str, settings: Settings) -> str:
    return calc("Mul", calc("Mul", error, error), 0.5)


def _absolute(calc: Arithmetic, error: str, settings: Settings) -> str:
    return calc("Abs", error)


def _mixed(calc: Arithmetic, value: str, settings: Settings, l1_ratio: float) -> str:
    parts = ((_absolute, l1_ratio), (_squared, 1 - l1_ratio))
    return calc("Sum", *(calc("Mul", part(calc, value, settings), share) for part, share in parts if share))


def _huber(calc: Arithmetic, error: str, settings: Settings) -> str:
    delta, size = settings.huber_delta, calc("Abs", error)
    assert delta is not None
    far = calc("Mul", calc("Sub", size, delta / 2), delta)
    return calc("Where", calc("Greater", size, delta), far, _squared(calc, error, settings))


def _pinball(calc: Arithmetic, error: str, settings: Settings) -> str:
    levels = np.asarray(settings.quantile, np.float64)
    return calc("Mul", error, calc("Where", calc("Greater", error, 0), 1 - levels, -levels))


_ERROR_LOSSES: dict[str | None, Callable[[Arithmetic, str, Settings], str]] = {
    "squared_error": _squared,
    "absolute_error": _absolute,
    "elastic": lambda calc, error, settings: _mixed(calc, error, settings, settings.loss_l1_ratio),
    "huber": _huber,
    "quantile": _pinball,
}


def error_loss(calc: Arithmetic, predicted: str, target: str, settings: Settings) -> str:
    return _ERROR_LOSSES[settings.loss](calc, calc("Sub", predicted, target), settings)


def class_loss(calc: Arithmetic, logits: str, link: str, target: str, n_columns: int | None, settings: Settings) -> str:
    """`target` holds a column's index if `n_columns` is given, and else the wanted probability of each column."""
    is_class = calc("Equal", target, np.arange(n_columns)) if n_columns else None
    if settings.loss == "log_loss" and link != "sigmoid" and is_class:
        picked = calc("Where", is_class, logits if link == "exp" else calc("LogSoftmax", logits, axis=1), 0)
        return calc("Neg", calc("ReduceSum", picked, calc.integers([1])))
    wanted = calc.cast(is_class, np.dtype(bool)) if is_class else target
    if settings.loss == "log_loss":
        return calc("Sub", calc("Softplus", logits), calc("Mul", logits, wanted))
    probabilities = calc("Sigmoid", logits) if link == "sigmoid" else calc("Softmax", logits, axis=1)
    return error_loss(calc, probabilities, wanted, settings)


def log_of_probabilities(calc: Arithmetic, probabilities: str) -> str:
    return calc("Log", calc("Add", calc("Max", probabilities, 0), _SMALLEST_PROBABILITY))


def log_of_means(calc: Arithmetic, means: str) -> str:
    """Below zero it goes on as a line, so that a negative mean still has a gradient that raises it."""
    return calc("Add", calc("Log", calc("Max", means, _SMALLEST_MEAN)), calc("Min", means, 0))


def deviance(calc: Arithmetic, log_mean: str, target: str, power: float) -> str:
    """Half the Tweedie deviance, which is 0 where the mean is the target. Power 1 is Poisson's, and 2 the gamma's."""
    if power in (1, 2):
        log_ratio = calc("Sub", calc("Log", calc("Max", target, _SMALLEST_TARGET)), log_mean)
        if power == 2:
            return calc("Sub", calc("Sub", calc("Exp", log_ratio), 1), log_ratio)
        return calc("Add", calc("Mul", target, log_ratio), calc("Sub", calc("Exp", log_mean), target))

    def term(exponent: float) -> str:
        return calc("Div", calc("Exp", calc("Mul", log_mean, exponent)), exponent)

    least = calc("Div", calc("Pow", target, 2 - power), (1 - power) * (2 - power))
    return calc("Add", calc("Sub", term(2 - power), calc("Mul", target, term(1 - power))), least)


def anchor_of(calc: Arithmetic, weight: str, original: Tensor, settings: Settings) -> str:
    moved = _squared(calc, calc("Sub", weight, original), settings)
    return calc("Mul", calc("ReduceSum", moved, keepdims=0), settings.anchor)


def penalty_of(calc: Arithmetic, weight: str, settings: Settings) -> str:
    l1_ratio = {"l1": 1.0, "l2": 0.0}.get(settings.penalty or "", settings.l1_ratio)
    return calc("Mul", calc("ReduceSum", _mixed(calc, weight, settings, l1_ratio), keepdims=0), settings.alpha)
