"""A dataset of batches that stay where they are, in flat memory, and the samples to hold out of it.

Each sample has a random key, and those with the lowest keys are held out. The key comes from the sample's place or,
if the source may shuffle, from its content.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxloom.tables.batches import count_rows
from onnxloom.training.data.batches import Batches
from onnxloom.training.data.dataset import Dataset, Tally, merged
from onnxloom.training.data.parts import Parts
from onnxloom.training.data.rows import mask_name
from onnxloom.training.data.samples import FEWEST_TO_SPLIT, Checked, Samples
from onnxloom.training.errors import TrainingError
from onnxloom.values import Tensor

_MOST_HELD, _HELD_BYTES = 1 << 14, 128 << 20
# What is kept in memory for the trials of the rate.
_SAMPLE_BATCHES, _SAMPLE_ROWS, _SAMPLE_BYTES = 128, 4096, 64 << 20
_CHANGING = (
    "Nothing can be held out of these batches, since their samples differ from pass to pass, as augmented ones do. "
    "Give a holdout as X_val, or set early_stopping=False."
)


@dataclass(frozen=True)
class _Survey:
    """`keys` are the lowest distinct ones, in order."""

    batches: int
    count: int
    nbytes: int
    keys: Tensor


class Stream:
    """`check` turns a batch into feeds. It is told whether this is the first pass."""

    def __init__(
        self, batches: Batches, check: Callable[[Samples, bool], Checked], seed: int, *, classifier: bool
    ) -> None:
        self._batches, self._check, self._seed, self._classifier = batches, check, seed, classifier

    def whole(self) -> Dataset:
        return self._divided(self._survey(), None)[0]

    def split(self, fraction: float, warn: Callable[[Warning], None] | None) -> tuple[Dataset, Dataset | None]:
        """Those to train on, and a holdout in memory. Without `warn`, it is an error if there can be none."""
        survey = self._survey()
        distinct = len(survey.keys) if len(survey.keys) < _MOST_HELD else survey.count
        room = max(FEWEST_TO_SPLIT, _HELD_BYTES * survey.count // max(1, survey.nbytes))
        n_held = min(max(1, round(distinct * fraction)), len(survey.keys), room)
        if warn and distinct < FEWEST_TO_SPLIT:
            return self._divided(survey, None)[0], None
        if n_held >= distinct:
            raise TrainingError(f"{distinct} samples are too few to hold {fraction:.0%} out for validation.")
        data, held, keys = self._divided(survey, survey.keys[n_held - 1])
        if 2 * len(np.intersect1d(keys, survey.keys)) >= n_held:
            return data, Dataset.in_memory(merged(held), classifier=self._classifier)
        if warn is None:
            raise TrainingError(_CHANGING)
        warn(UserWarning(_CHANGING))
        return self._divided(survey, None)[0], None

    def _read(self, rng: np.random.Generator | None = None, *, is_first: bool = False) -> Iterator[tuple[int, Checked]]:
        is_empty = True
        for number, batch in self._batches.read(rng):
            is_empty = False
            yield number, self._check(batch, is_first)
        if is_empty:
            raise TrainingError(
                "There are no batches. They must start again for each pass, which they cannot do from a generator "
                "that has been used up."
            )

    def _survey(self) -> _Survey:
        batches = count = nbytes = 0
        lowest, pending = np.empty(0, np.uint64), []
        for number, part in self._read(is_first=True):
            batches += 1
            count += count_rows(part.rows)
            nbytes += sum(values.nbytes for values in (*part.rows.values(), part.y) if values is not None)
            pending.append(self._keys(number, part))
            if len(pending) * len(pending[-1]) > _MOST_HELD:
                lowest, pending = np.unique(np.concatenate([lowest, *pending]))[:_MOST_HELD], []
        return _Survey(batches, count, nbytes, np.unique(np.concatenate([lowest, *pending]))[:_MOST_HELD])

    def _divided(self, survey: _Survey, highest: np.uint64 | None) -> tuple[Dataset, list[Checked], Tensor]:
        """The samples whose keys are above `highest`, the others, and the keys of those."""
        are_steps, tally, sizes = self._batches.are_steps, Tally(classifier=self._classifier), Counter[int]()
        excess = survey.batches / _SAMPLE_BATCHES if are_steps else survey.count / _SAMPLE_ROWS
        stride = math.ceil(max(excess, survey.nbytes / _SAMPLE_BYTES))
        sample, held, held_keys = [], [], [np.empty(0, np.uint64)]
        for number, part in self._read():
            if highest is not None and (is_held := (keys := self._keys(number, part)) <= highest).any():
                held.append(part.rows_at(np.flatnonzero(is_held)))
                held_keys.append(keys[is_held])
                part = part.rows_at(np.flatnonzero(~is_held))
            if not (size := count_rows(part.rows)):
                continue
            if not are_steps or sizes.total() % stride == 0:
                sample.append(part.rows_at(np.arange(0, size, 1 if are_steps else stride)))
            sizes[size] += 1
            tally.add(part)
        if not sizes:
            raise TrainingError("The batches leave no sample to train on once the holdout is taken. Give X_val.")
        tally.check()

        def read(rng: np.random.Generator | None) -> Iterator[Checked]:
            for number, part in self._read(rng):
                kept = part if highest is None else part.rows_at(np.flatnonzero(self._keys(number, part) > highest))
                if count_rows(kept.rows):
                    yield kept

        parts = Parts(sample if are_steps else merged(sample), sizes, read, are_steps)
        return Dataset(parts, tally), held, np.concatenate(held_keys)

    def _keys(self, number: int, part: Checked) -> Tensor:
        """A sample with no label can judge nothing, so it has the highest key."""
        keys = self._drawn_keys(number, part)
        return np.where(part.have_labels(), keys, ~np.uint64(0)) if self._classifier else keys

    def _drawn_keys(self, number: int, part: Checked) -> Tensor:
        count = count_rows(part.rows)
        if self._batches.is_ordered:
            return _mixed(_mixed(np.arange(count, dtype=np.uint64) + np.uint64(number << 32)) + np.uint64(self._seed))
        keys, mask = np.full(count, self._seed, np.uint64), part.rows.get(mask_name(part.rows) or "")
        for values in part.rows.values():
            keys = _mixed(keys + _digests(values, mask))
        return keys


def _digests(values: Tensor, mask: Tensor | None) -> Tensor:
    """One for each row, whatever padding it has in this batch: what `mask` shuts out, or else zeros at its end."""
    if values.dtype.hasobject:
        words = np.array([zlib.crc32(repr(cell).encode()) + 1 for cell in values.flat], np.uint64)
    else:
        words = np.ascontiguousarray(values).view(f"u{values.itemsize}").astype(np.uint64)
    words = words.reshape(len(values), -1)
    if mask is not None and mask.ndim == 2 and values.shape[:2] == mask.shape:
        counted = np.repeat(mask != 0, math.prod(values.shape[2:]), axis=1)
        places = np.cumsum(counted, axis=1, dtype=np.uint64)
    else:
        counted, places = words != 0, np.arange(1, words.shape[1] + 1, dtype=np.uint64)
    return _mixed(words + _mixed(places)).sum(axis=1, where=counted)


def _mixed(words: Tensor) -> Tensor:
    """A one-to-one scramble, in which each bit sways all others."""
    for _ in range(2):
        words = (words ^ (words >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(29))
