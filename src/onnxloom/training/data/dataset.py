"""The samples of a fit, with what must be known of all of them before the first step."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloom.tables.batches import count_rows
from onnxloom.training.data.parts import Parts, grouped, joined_rows
from onnxloom.training.data.samples import Checked
from onnxloom.training.data.targets import are_counted, distinct_labels
from onnxloom.training.errors import TrainingError
from onnxloom.values import Tensor


class Tally:
    """A classifier's labels with the total weight of each, or a regressor's least target with that of all samples."""

    def __init__(self, *, classifier: bool) -> None:
        self._classifier = classifier
        self._totals: dict[Any, float] = defaultdict(float)
        self.least = np.inf
        self.weight = 0.0
        # How many terms the loss has: samples, or labelled tokens.
        self.terms = 0

    def add(self, part: Checked) -> None:
        y, weights = part.y, np.ones(count_rows(part.rows)) if part.weight is None else part.weight
        if y is not None and self._classifier:
            counted = are_counted(y)
            weights = np.broadcast_to(weights.reshape(-1, *[1] * (y.ndim - 1)), y.shape)[counted]
            labels, positions = distinct_labels(y[counted])
            for label, total in zip(labels.tolist(), np.bincount(positions, weights).tolist(), strict=True):
                self._totals[label] += total
        elif y is not None and y.dtype.kind in "biuf":
            self.least = min(self.least, float(y.min(initial=np.inf if y.dtype.kind == "f" else 0)))
        else:
            self.least = -np.inf
        self.weight += float(weights.sum())
        self.terms += len(weights)

    @property
    def labels(self) -> Tensor:
        labels = list(self._totals)
        return np.array(labels, object if any(isinstance(label, str) for label in labels) else None)

    @property
    def totals(self) -> Tensor:
        return np.array(list(self._totals.values()))

    def check(self) -> None:
        if not self.terms:
            raise TrainingError("Every label of the samples to train on, or of those held out, is -100.")
        if not self.weight:
            raise TrainingError("Sample weights may not be negative, and must contain at least one non-zero number.")


@dataclass(frozen=True)
class Dataset:
    parts: Parts[Checked]
    tally: Tally

    @classmethod
    def in_memory(cls, parts: list[Checked], *, classifier: bool) -> "Dataset":
        tally = Tally(classifier=classifier)
        for part in parts:
            tally.add(part)
        tally.check()
        return cls(Parts(parts, Counter(count_rows(part.rows) for part in parts)), tally)


def merged(parts: Iterable[Checked]) -> list[Checked]:
    """As few parts as their shapes allow, the largest first."""
    return [_joined(group) for group in grouped(parts, lambda part: part.rows)]


def _joined(parts: list[Checked]) -> Checked:
    if len(parts) == 1:
        return parts[0]
    targets = [part.y for part in parts if part.y is not None]
    if len({y.shape[1:] for y in targets}) > 1:
        raise TrainingError("Batches whose X have one shape must have one shape of y too.")
    weights = [np.ones(count_rows(part.rows)) if part.weight is None else part.weight for part in parts]
    return Checked(
        joined_rows([part.rows for part in parts]),
        np.concatenate(targets) if targets else None,
        np.concatenate(weights) if any(part.weight is not None for part in parts) else None,
    )
