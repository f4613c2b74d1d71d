"""Samples as they are given, and as a fit holds them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.training.data.rows import ColumnNames, Rows
from onnxloom.training.data.targets import are_counted
from onnxloom.training.errors import TrainingError
from onnxloom.values import Tensor

# With fewer samples, a holdout says nothing.
FEWEST_TO_SPLIT = 20
# A class with fewer samples needs them all for training.
_FEWEST_OF_A_CLASS = 4


class Samples(NamedTuple):
    """`x` is an array, a table or a dict of feeds. `names` are the columns of the table that feeds came from."""

    x: Any
    y: Any = None
    weight: Any = None
    names: ColumnNames | None = None

    def map(self, change: Callable[["Samples"], "Samples"]) -> "Samples":
        return change(self)


@dataclass(frozen=True)
class Checked:
    rows: Rows
    y: Tensor | None
    weight: Tensor | None

    def rows_at(self, which: Tensor) -> "Checked":
        y, weight = (None if values is None else values[which] for values in (self.y, self.weight))
        return Checked(take_rows(self.rows, which), y, weight)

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
        return self.rows_at(np.flatnonzero(~is_held)), self.rows_at(np.flatnonzero(is_held))

    def have_labels(self) -> Tensor:
        """False for each sample whose tokens all lack a label."""
        if self.y is None:
            return np.ones(count_rows(self.rows), bool)
        return np.asarray(are_counted(self.y).any(axis=tuple(range(1, self.y.ndim))))

    def labelled(self) -> "Checked":
        """The samples that have a label, if any has."""
        has_label = self.have_labels()
        return self.rows_at(np.flatnonzero(has_label)) if has_label.any() and not has_label.all() else self

    def split_if_enough(self, fraction: float, seed: int, *, by_class: bool) -> tuple["Checked", "Checked | None"]:
        """Samples of weight 0 can judge nothing, so they are left out first."""
        counted = self if self.weight is None or self.weight.all() else self.rows_at(np.flatnonzero(self.weight))
        if count_rows(counted.rows) < FEWEST_TO_SPLIT:
            return self, None
        return counted.split(fraction, seed, by_class=by_class)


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
