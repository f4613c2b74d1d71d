"""Optimizers, as nodes that update one weight. What depends only on the step's number is computed in NumPy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxloom.graph.model import PRIVATE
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


class Controls(NamedTuple):
    """A step's scalars for one weight. `keep` is what decay leaves of it, and `share` what clipping leaves of its
    gradient. Unless the step `is_sound`, nothing changes. None stands for 1, or for true.
    """

    size: str
    keep: str | None
    share: str | None
    is_sound: str | None

    def settled(self, calc: Arithmetic, new: str, old: str) -> str:
        return calc("Where", self.is_sound, new, old) if self.is_sound else new


def update(
    calc: Arithmetic, settings: Settings, weight: str, gradient: Gradient, slots: Sequence[str], controls: Controls
) -> list[str]:
    """The new weight, then its new slots."""
    if settings.optimizer in ("adam", "adamw"):
        return _adam(calc, settings, weight, gradient, slots, controls)
    values = calc("Mul", gradient.values, controls.share) if controls.share else gradient.values
    direction, new_slots = gradient.spread(calc, values), []
    if settings.optimizer in ("momentum", "nesterov"):
        velocity = controls.settled(calc, calc("Add", calc("Mul", slots[0], settings.momentum), direction), slots[0])
        new_slots = [velocity]
        looks_ahead = settings.optimizer == "nesterov"
        direction = calc("Add", calc("Mul", velocity, settings.momentum), direction) if looks_ahead else velocity
    return [controls.settled(calc, calc("Sub", weight, calc("Mul", direction, controls.size)), weight), *new_slots]


def _adam(
    calc: Arithmetic, settings: Settings, weight: str, gradient: Gradient, slots: Sequence[str], controls: Controls
) -> list[str]:
    builder = calc.builder
    beta_1, beta_2 = settings.beta_1, settings.beta_2
    decays = builder.constant([beta_1, 1 - beta_1, beta_2, 1 - beta_2, settings.epsilon], calc.dtype)
    share, keep = (name or builder.constant(1, calc.dtype) for name in (controls.share, controls.keep))
    is_sound = controls.is_sound or builder.constant(True, np.bool_)
    inputs = [weight, *slots, gradient.values, controls.size, decays, share, keep, is_sound]
    places = [gradient.places] if gradient.places else []
    return list(builder.multi_op("AdamUpdate", 3, *inputs, *places, domain=PRIVATE))
