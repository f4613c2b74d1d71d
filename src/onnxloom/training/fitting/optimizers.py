"""Optimizers, as nodes that update one weight. What depends only on the step's number is computed in NumPy."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxloom.training.fitting.sparse import Gradient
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
    gradient: Gradient,
    slots: Sequence[str],
    scalars: Sequence[str],
    is_bias: bool,
    settle: Callable[[str, str], str],
) -> list[str]:
    """The new weight, then its new slots. `settle(new, old)` gives the value that a slot takes."""
    if settings.optimizer in ("adam", "adamw"):
        squares = calc("Mul", gradient.values, gradient.values)
        new_slots = []
        for slot, value, decay in zip(
            slots, (gradient.values, squares), (settings.beta_1, settings.beta_2), strict=True
        ):
            average = calc("Add", calc("Mul", slot, decay), gradient.spread(calc, calc("Mul", value, 1 - decay)))
            new_slots.append(settle(average, slot))
        direction = calc("Div", new_slots[0], calc("Add", calc("Sqrt", new_slots[1]), settings.epsilon))
        if settings.optimizer == "adamw" and not is_bias:
            weight = calc("Mul", weight, scalars[1])
    elif settings.optimizer in ("momentum", "nesterov"):
        whole = gradient.spread(calc, gradient.values)
        direction = settle(calc("Add", calc("Mul", slots[0], settings.momentum), whole), slots[0])
        new_slots = [direction]
        if settings.optimizer == "nesterov":
            direction = calc("Add", calc("Mul", direction, settings.momentum), whole)
    else:
        direction, new_slots = gradient.spread(calc, gradient.values), []
    return [calc("Sub", weight, calc("Mul", direction, scalars[0])), *new_slots]
