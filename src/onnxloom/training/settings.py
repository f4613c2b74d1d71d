"""What a fit is asked to do. docs/training.md describes each setting."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, TypeAlias

from onnxloom.errors import listed
from onnxloom.training.errors import TrainingError
from onnxloom.training.schedules import Schedule, make_schedule

# "auto", "keep", a direction for each column, or directions by the name or the number of a column.
Monotone: TypeAlias = str | Sequence[int] | Mapping[str | int, int]

DEVIANCES = ("poisson", "tweedie")
# A model may have a value of one of these names, which is then the loss.
_YIELDING = (*DEVIANCES, "quantile")
LOSSES = ("squared_error", "absolute_error", "elastic", "huber", "log_loss", *_YIELDING)
OPTIMIZERS = ("sgd", "momentum", "nesterov", "adam", "adamw")
PENALTIES = ("l1", "l2", "elasticnet")

# Each kind of number: its type, its test, the test in words, and the settings of that kind.
_NUMBERS: tuple[tuple[type, Callable[[float], bool], str, str], ...] = (
    (Integral, lambda n: n >= 1, "a positive integer", "batch_size max_iter n_iter_no_change threads lora_rank"),
    (Real, lambda n: 0 < n < math.inf, "a positive number", "learning_rate_init huber_delta epsilon lora_alpha"),
    (Real, lambda n: 0 <= n < math.inf, "a number from 0 up", "alpha anchor weight_decay tol"),
    (Real, lambda n: 1 <= n <= 2, "a number from 1 to 2", "tweedie_power"),
    (Real, lambda n: 0 <= n <= 1, "a number from 0 to 1", "l1_ratio loss_l1_ratio"),
    (Real, lambda n: 0 <= n < 1, "a number from 0 to below 1", "momentum beta_1 beta_2"),
    (Real, lambda n: 0 < n < 1, "a number between 0 and 1", "validation_fraction"),
)
_OPTIONAL_NUMBERS = ("tol", "threads", "huber_delta", "tweedie_power", "lora_rank", "lora_alpha")

# What is left open today was fixed in formats 1 and 2 of checkpoints and pickles.
FIXED_DEFAULTS: dict[str, Any] = {
    "loss": "squared_error",
    "huber_delta": 1.0,
    "tweedie_power": 1.5,
    "monotone": None,
    "learning_rate": 1e-3,
    "early_stopping": False,
}


@dataclass(frozen=True)
class Settings:
    loss: str | None = None
    weights_to_train: str | Iterable[str] | None = None
    output_name: str | None = None
    head: str | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    columns: Iterable[str] | None = None
    huber_delta: float | None = None
    loss_l1_ratio: float = 0.5
    tweedie_power: float | None = None
    quantile: float | tuple[float, ...] | None = None
    class_weight: str | Mapping[Any, float] | None = None
    monotone: Monotone | None = "auto"
    anchor: float = 0.0
    penalty: str | None = None
    alpha: float = 1e-4
    l1_ratio: float = 0.15
    optimizer: str = "adam"
    learning_rate: float | str | Schedule = "auto"
    learning_rate_init: float = 1e-3
    momentum: float = 0.9
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    batch_size: int = 32
    shuffle: bool = True
    max_iter: int = 100
    tol: float | None = 1e-4
    n_iter_no_change: int = 10
    early_stopping: bool | str = "auto"
    validation_fraction: float = 0.1
    checkpoint: str | os.PathLike[str] | None = None
    device: str = "cpu"
    engine: str = "compiled"
    threads: int | None = None
    verbose: int = 0
    # No setting, but a fact of the model: it has a value named like the loss.
    loss_is_a_value: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        for kind, holds, wanted, names in _NUMBERS:
            for name in names.split():
                value = getattr(self, name)
                is_valid = isinstance(value, kind) and not isinstance(value, bool) and holds(value)  # type: ignore[arg-type]
                if not (is_valid or (name in _OPTIONAL_NUMBERS and value is None)):
                    raise TrainingError(f"{name} must be {wanted}, not {value!r:.60}.")
        self._check_choice("optimizer", OPTIMIZERS)
        self._check_choice("engine", ("compiled", "numpy"))
        if self.lora_alpha and not self.lora_rank:
            raise TrainingError("lora_alpha needs a lora_rank.")
        if self.head is not None:
            self._check_choice("head", ("mean", "first"))
        if self.penalty is not None:
            self._check_choice("penalty", PENALTIES)
        rate = self.learning_rate_init if self.schedule is None else self.schedule.rate
        if not (isinstance(rate, Real) and 0 < float(rate) < math.inf):
            raise TrainingError(f"learning_rate must be a positive number, a name or a schedule, not {rate!r:.60}.")
        if not isinstance(self.loss, str | None):
            self._check_choice("loss", LOSSES)
        if isinstance(self.early_stopping, str) and self.early_stopping != "auto":
            raise TrainingError(f"early_stopping must be True, False or 'auto', not {self.early_stopping!r:.60}.")
        if not _is_quantile(self.quantile):
            raise TrainingError(
                f"quantile must be a number between 0 and 1, or one for each output, not {self.quantile!r:.60}."
            )
        if not isinstance(self.weights_to_train, Iterable | None):
            raise TrainingError(f"weights_to_train holds names and patterns, not {self.weights_to_train!r:.60}.")
        if not _is_monotone(self.monotone):
            raise TrainingError(
                "monotone must be 'auto', 'keep' or None, or hold 1, -1 or 0 for each column, or map columns to those, "
                f"not {self.monotone!r:.60}."
            )
        if not _is_class_weight(self.class_weight):
            raise TrainingError(
                f"class_weight must be 'balanced' or map labels to numbers from 0 up, not {self.class_weight!r:.60}."
            )

    def with_fixed_defaults(self) -> "Settings":
        """For going on with a run that was stored in format 1 or 2."""
        left_open = (name for name in FIXED_DEFAULTS if getattr(self, name) == getattr(Settings, name))
        return replace(self, **{name: FIXED_DEFAULTS[name] for name in left_open})

    @property
    def has_automatic_rate(self) -> bool:
        return isinstance(self.learning_rate, str) and self.learning_rate == "auto"

    @property
    def schedule(self) -> Schedule | None:
        if self.has_automatic_rate:
            return None
        return make_schedule(self.learning_rate, self.learning_rate_init, self.alpha)

    @property
    def own_loss(self) -> bool:
        """Whether the loss is a value of the graph itself."""
        return self.loss not in (None, *LOSSES) or (self.loss in _YIELDING and self.loss_is_a_value)

    @property
    def power(self) -> float | None:
        """The Tweedie power of the loss, if it is a deviance."""
        if self.own_loss or self.loss not in DEVIANCES:
            return None
        return 1.0 if self.loss == "poisson" else self.tweedie_power

    @property
    def is_for_amounts(self) -> bool:
        return self.loss in _YIELDING and not self.own_loss

    def _check_choice(self, name: str, choices: Collection[str]) -> None:
        value = getattr(self, name)
        if not isinstance(value, str) or value not in choices:
            raise TrainingError(f"{name} must be one of {listed(choices)}, not {value!r:.60}.")


def _is_quantile(value: object) -> bool:
    levels = value if isinstance(value, tuple) and value else [value]
    return value is None or all(isinstance(level, Real) and 0 < float(level) < 1 for level in levels)


def _is_monotone(value: object) -> bool:
    if value is None or isinstance(value, str):
        return value in (None, "auto", "keep")
    directions = list(value.values()) if isinstance(value, Mapping) else value
    return isinstance(directions, list | tuple) and all(isinstance(d, Real) and d in (-1, 0, 1) for d in directions)


def _is_class_weight(value: object) -> bool:
    if value is None or isinstance(value, str):
        return value in (None, "balanced")
    return isinstance(value, Mapping) and all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in value.values())
