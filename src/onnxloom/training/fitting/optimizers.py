"""Optimizers, as nodes that update one weight. What depends only on the step's number is computed in NumPy."""

from collections.abc import Sequence

import numpy as np

from onnxloom.training.loss.arithmetic import Arithmetic
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor

# What each optimizer remembers of a weight, in tensors of the weight's shape that start at zero.
SLOTS = {
    "sgd": (),
    "momentum": ("velocity",),
    "nesterov": ("velocity",),
    "adam": ("mean", "square"),
    "adamw": ("mean", "square"),
}


def step_scalars(settings: Settings, rates: Tensor, steps: Tensor) -> list[Tensor]:
    """For each of `steps`: the size of the step and, for AdamW, the share of a weight that outlasts its decay."""
    if not settings.optimizer.startswith("adam"):
        return [rates]
    sizes = rates * np.sqrt(1 - settings.beta_2 ** (steps + 1.0)) / (1 - settings.beta_1 ** (steps + 1.0))
    return [sizes, 1 - rates * settings.weight_decay] if settings.optimizer == "adamw" else [sizes]


def update(
    calc: Arithmetic,
    settings: Settings,
    weight: str,
    gradient: str,
    slots: Sequence[str],
    scalars: Sequence[str],
    is_bias: bool,
) -> list[str]:
    """The new weight, then its new slots."""
    direction, new_slots = gradient, []
    if settings.optimizer in ("momentum", "nesterov"):
        direction = velocity = calc("Add", calc("Mul", slots[0], settings.momentum), gradient)
        new_slots = [velocity]
        if settings.optimizer == "nesterov":
            direction = calc("Add", calc("Mul", velocity, settings.momentum), gradient)
    elif settings.optimizer in ("adam", "adamw"):
        mean = _moving_average(calc, slots[0], gradient, settings.beta_1)
        square = _moving_average(calc, slots[1], calc("Mul", gradient, gradient), settings.beta_2)
        direction, new_slots = calc("Div", mean, calc("Add", calc("Sqrt", square), settings.epsilon)), [mean, square]
        if settings.optimizer == "adamw" and not is_bias:
            weight = calc("Mul", weight, scalars[1])
    return [calc("Sub", weight, calc("Mul", direction, scalars[0])), *new_slots]


def _moving_average(calc: Arithmetic, average: str, value: str, decay: float) -> str:
    return calc("Add", calc("Mul", average, decay), calc("Mul", value, 1 - decay))
