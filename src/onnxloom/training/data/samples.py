"""Samples as they are given, and as a fit holds them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.training.data.rows import ColumnNames, Rows
from onnxloom.training.data.targets import checked_sample_weight, class_indices
from onnxloom.training.errors import TrainingError
from onnxloom.values import Tensor

# With fewer samples, a holdout says nothing.
_FEWEST_TO_SPLIT = 20
# A class with fewer samples needs them all for training.
_FEWEST_OF_A_CLASS = 4


class Samples(NamedTuple):
    """`x` is an array, a table or a dict of feeds. `names` are the columns of the table that feeds came from."""

    x: Any
    y: Any = None
    weight: Any = None
    names: ColumnNames | None = None


@dataclass(frozen=True)
class Checked:
    rows: Rows
    y: Tensor | None
    weight: Tensor | None

    def take(self, which: Tensor) -> "Checked":
        y, weight = (None if values is None else values[which] for values in (self.y, self.weight))
        return Checked(take_rows(self.rows, which), y, checked_sample_weight(weight, len(which)))

    def split(self, fraction: float, seed: int, *, by_class: bool = False) -> tuple["Checked", "Checked"]:
        """Those to train on, and the `fraction` that is held out, of each class if `by_class`."""
        count = count_rows(self.rows)
        held = max(1, round(count * fraction))
        if held >= count:
            raise TrainingError(f"{count} samples are too few to hold {fraction:.0%} out for validation.")
        order = np.random.default_rng((seed, 0)).permutation(count)
        is_held = np.zeros(count, bool)
        if by_class and self.y is not None:
            is_held[order] = _first_of_each_class(self.y.ravel()[order], fraction)
        if not is_held.any():
            is_held[order[:held]] = True
        return self.take(np.flatnonzero(~is_held)), self.take(np.flatnonzero(is_held))

    def split_if_enough(self, fraction: float, seed: int, *, by_class: bool) -> tuple["Checked", "Checked | None"]:
        """Samples of weight 0 can judge nothing, so they are left out first."""
        counted = self if self.weight is None or self.weight.all() else self.take(np.flatnonzero(self.weight))
        if count_rows(counted.rows) < _FEWEST_TO_SPLIT:
            return self, None
        return counted.split(fraction, seed, by_class=by_class)

    def weighted(self, classes: Tensor, by_class: Tensor) -> "Checked":
        assert self.y is not None
        weight = by_class[class_indices(self.y, classes)[:, 0]] * (1 if self.weight is None else self.weight)
        if not weight.any():
            raise TrainingError("class_weight gives every sample, or every one that is held out, a weight of 0.")
        return replace(self, weight=weight)


def _first_of_each_class(labels: Tensor, fraction: float) -> Tensor:
    """A mask that takes at least one sample of each class that can spare one, and never the last."""
    members = defaultdict(list)
    for position, label in enumerate(labels.tolist()):
        members[label].append(position)
    mask = np.zeros(len(labels), bool)
    for positions in members.values():
        held = max(1, round(len(positions) * fraction)) if len(positions) >= _FEWEST_OF_A_CLASS else 0
        mask[positions[: min(held, len(positions) - 1)]] = True
    return mask
