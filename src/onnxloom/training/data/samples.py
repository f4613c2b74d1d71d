"""Samples as they are given, and as a fit holds them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxloom.training.data.rows import ColumnNames, Rows, count_rows, take_rows
from onnxloom.training.data.targets import checked_sample_weight, class_indices
from onnxloom.training.errors import TrainingError
from onnxloom.values import Tensor


class Samples(NamedTuple):
    """`x` is an array, a data frame or a dict of feeds. `names` finds the columns of the table that feeds came from."""

    x: Any
    y: Any = None
    weight: Any = None
    names: Callable[[], ColumnNames] = dict


@dataclass(frozen=True)
class Checked:
    rows: Rows
    y: Tensor | None
    weight: Tensor | None

    def take(self, which: Tensor) -> "Checked":
        y, weight = (None if values is None else values[which] for values in (self.y, self.weight))
        return Checked(take_rows(self.rows, which), y, checked_sample_weight(weight, len(which)))

    def split(self, fraction: float, seed: int) -> tuple["Checked", "Checked"]:
        """Those to train on, and the `fraction` that is held out."""
        count = count_rows(self.rows)
        held = max(1, round(count * fraction))
        if held >= count:
            raise TrainingError(f"{count} samples are too few to hold {fraction:.0%} out for validation.")
        order = np.random.default_rng((seed, 0)).permutation(count)
        return self.take(np.sort(order[held:])), self.take(np.sort(order[:held]))

    def weighted(self, classes: Tensor, by_class: Tensor) -> "Checked":
        assert self.y is not None
        weight = by_class[class_indices(self.y, classes)[:, 0]] * (1 if self.weight is None else self.weight)
        if not weight.any():
            raise TrainingError("class_weight gives every sample, or every one that is held out, a weight of 0.")
        return replace(self, weight=weight)
