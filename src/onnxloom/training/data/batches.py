"""Batches as users give them: a list, a DataLoader, or anything else that gives `(X, y)` anew in each epoch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxloom.training.data.collated import LABELS
from onnxloom.training.data.parts import Read
from onnxloom.training.data.samples import Samples
from onnxloom.training.errors import TrainingError


@dataclass(frozen=True)
class Batches:
    """`is_ordered` says that a pass with no shuffling always gives the same samples in the same places.

    `read` gives each batch with its number in such a pass. Without `are_steps`, they are cut to the batch size.
    """

    read: Read[tuple[int, Samples]]
    is_ordered: bool
    are_steps: bool = True

    def map(self, change: Callable[[Samples], Samples]) -> "Batches":
        return replace(self, read=lambda rng: ((number, change(batch)) for number, batch in self.read(rng)))


def samples_or_batches(x: Any, y: Any, weight: Any = None) -> Samples | Batches:
    if y is not None or not _holds_batches(x):
        return Samples(x, y, weight)
    if isinstance(x, Iterator):
        raise TrainingError(
            "The batches come from a generator or an iterator, which cannot start again, and a fit reads them once "
            "for each epoch. Give a list, a DataLoader or an object whose __iter__ starts anew, or call partial_fit "
            "on each batch."
        )
    if weight is not None:
        raise TrainingError("With batches, sample_weight goes into each one, as (X, y, sample_weight).")
    if not isinstance(x, list | tuple):
        return Batches(lambda rng: enumerate(map(_as_samples, x)), is_ordered=False)

    def read(rng: np.random.Generator | None) -> Iterator[tuple[int, Samples]]:
        order = range(len(x)) if rng is None else rng.permutation(len(x)).tolist()
        return ((number, _as_samples(x[number])) for number in order)

    return Batches(read, is_ordered=True)


def _holds_batches(x: Any) -> bool:
    if isinstance(x, list | tuple):
        # The rows of an array may be given as lists too.
        first = x[0] if x else None
        if isinstance(first, Mapping):
            # So may those of a table, as dicts.
            return LABELS in first and any(map(_has_rows, first.values()))
        return isinstance(first, list | tuple) and bool(first) and _is_x(first[0])
    return isinstance(x, Iterable) and not (_is_x(x) or isinstance(x, str | bytes) or hasattr(x, "__array__"))


def _has_rows(value: Any) -> bool:
    """A tokenizer gives lists of lists, unless it is asked for arrays."""
    is_nested = isinstance(value, list) and bool(value) and isinstance(value[0], list)
    return is_nested or len(getattr(value, "shape", ())) > 1


def _is_x(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "columns") or bool(getattr(value, "shape", ()))


def _as_samples(batch: Any) -> Samples:
    if _is_x(batch):
        return Samples(batch)
    if not (isinstance(batch, list | tuple) and 1 <= len(batch) <= 3):
        raise TrainingError(
            f"Each batch must be (X, y), (X, y, sample_weight) or a dict with labels, not {batch!r:.60}."
        )
    return Samples(*batch)
