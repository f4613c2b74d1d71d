"""Learning rates as functions of the step."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from onnxloom.errors import listed, quoted
from onnxloom.training.errors import TrainingError
from onnxloom.values import Tensor


@dataclass
class Schedule:
    """The base of schedules. A subclass is a dataclass that defines `rates`; its fields are nested parameters."""

    rate: float = 1e-3

    def rates(self, steps: Tensor, total: int) -> Tensor:
        """The learning rate at each of `steps`, which count from 0. `total` is the number of steps in `max_iter`."""
        raise NotImplementedError

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return dict(vars(self))

    def set_params(self, **params: Any) -> Self:
        if unknown := params.keys() - vars(self).keys():
            raise TrainingError(
                f"Invalid parameter {listed(unknown)} for {self}. Its parameters are {listed(vars(self))}."
            )
        vars(self).update(params)
        return self


@dataclass
class Constant(Schedule):
    """`rate` at every step."""

    def rates(self, steps: Tensor, total: int) -> Tensor:
        return np.full(len(steps), self.rate)


@dataclass
class InverseScaling(Schedule):
    """`rate / (step + 1) ** power`."""

    power: float = 0.25

    def rates(self, steps: Tensor, total: int) -> Tensor:
        return self.rate / (steps + 1.0) ** self.power


@dataclass
class Optimal(Schedule):
    """`rate / (1 + rate * alpha * step)`: Bottou's schedule for an L2 penalty of strength `alpha`."""

    alpha: float = 1e-4

    def rates(self, steps: Tensor, total: int) -> Tensor:
        return self.rate / (1 + self.rate * self.alpha * steps)


@dataclass
class Cosine(Schedule):
    """Half a cosine from `rate` to `final_rate`, over `period` steps or else the whole fit. Then it starts again."""

    final_rate: float = 0.0
    period: int | None = None

    def rates(self, steps: Tensor, total: int) -> Tensor:
        period = self.period or total
        return self.final_rate + (self.rate - self.final_rate) * (1 + np.cos(math.pi * (steps % period) / period)) / 2


SCHEDULES: dict[str, type[Schedule]] = {
    "constant": Constant,
    "invscaling": InverseScaling,
    "optimal": Optimal,
    "cosine": Cosine,
}


def make_schedule(learning_rate: float | str | Schedule, initial_rate: float, alpha: float) -> Schedule:
    if isinstance(learning_rate, Schedule):
        return learning_rate
    if not isinstance(learning_rate, str):
        return Constant(learning_rate)
    if learning_rate not in SCHEDULES:
        raise TrainingError(f"learning_rate {quoted(learning_rate)} is not one of {listed(('auto', *SCHEDULES))}.")
    return Optimal(initial_rate, alpha) if learning_rate == "optimal" else SCHEDULES[learning_rate](initial_rate)


def to_plain(learning_rate: Any) -> Any:
    """A built-in schedule as a dict, for pickles. Anything else stays as it is."""
    name = next((name for name, kind in SCHEDULES.items() if type(learning_rate) is kind), None)
    return learning_rate if name is None else {"schedule": name, "params": asdict(learning_rate)}


def from_plain(stored: Any) -> Any:
    is_schedule = isinstance(stored, dict) and "schedule" in stored
    return SCHEDULES[stored["schedule"]](**stored["params"]) if is_schedule else stored
