"""The table that the walk kernel steps through.

A slot is two words: a threshold, and `next << shift | column`. A row goes on to slot `next`, or the one after it if
its key is above the threshold. Column 0 holds the lowest key, so a leaf's slot leads to itself whatever its first
word is, and that word holds its weight or leads to its votes. Slot 0 is a spare leaf, and the roots follow it.

A feature whose branches send NaN both ways has a second column, whose number is the first's with a higher bit set. The
two differ only for NaN, so other rows need only the first `n_plain` columns, and drop that bit.
"""

from typing import NamedTuple

import numpy as np

from onnxloom.forests.splits import Splits, boundaries_of
from onnxloom.values import Tensor


class WalkTable(NamedTuple):
    slots: Tensor
    shift: int
    columns: Tensor
    n_plain: int


def make_walk_table(splits: Splits, payloads: Tensor) -> WalkTable | None:
    """`payloads` has the first word of each leaf. Gives None if the words are too narrow for the forest."""
    column, threshold, low, high = _without_sets(splits)
    columns, numbers, n_plain = _with_twins_apart(*_numbered(column))
    targets = np.concatenate([[-1], splits.roots, np.stack([low, high], axis=1).reshape(-1)])
    room = 8 * threshold.itemsize - 1 - targets.size.bit_length()
    # A column that fills a byte is the quickest to take out.
    if (shift := max(columns.size.bit_length(), min(room, 8))) > room:
        return None
    # One table for leaves and branches: a leaf's negative number counts from its end.
    first_words = np.concatenate([threshold, payloads[::-1].view(threshold.dtype)])
    pairs = 1 + splits.roots.size + 2 * np.arange(column.size)
    links = np.concatenate([pairs << shift | numbers + 1, np.zeros(payloads.size, np.int64)])
    slots = np.empty((targets.size, 2), threshold.dtype)
    slots[:, 0], slots[:, 1] = (
        first_words[targets],
        np.where(targets < 0, np.arange(targets.size) << shift, links[targets]),
    )
    return WalkTable(slots, shift, columns, n_plain)


def _numbered(column: Tensor) -> tuple[Tensor, Tensor]:
    """The columns in use, and each branch's place among them."""
    if column.max(initial=0) > 4 * column.size:
        return np.unique(column, return_inverse=True)
    used = np.bincount(column) > 0
    return np.flatnonzero(used), (np.cumsum(used) - 1)[column]


def _with_twins_apart(columns: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor, int]:
    """The same in the table's order, and how many columns are a feature's first."""
    seconds = np.flatnonzero(np.diff(columns >> 1, prepend=-1) == 0)
    if not seconds.size:
        return columns, numbers, columns.size
    is_alone = np.ones(columns.size, bool)
    is_alone[seconds] = is_alone[seconds - 1] = False
    firsts = np.concatenate([seconds - 1, np.flatnonzero(is_alone)])
    distance = 1 << firsts.size.bit_length()
    places = np.empty(columns.size, np.int64)
    places[firsts] = np.arange(firsts.size)
    places[seconds] = distance + np.arange(seconds.size)
    spaced = np.zeros(distance + seconds.size, columns.dtype)
    spaced[places] = columns
    return spaced, places[numbers], firsts.size


def _without_sets(splits: Splits) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each set becomes a balanced search among its boundaries, whose ends are shared."""
    if not splits.sets:
        return splits.column, splits.threshold, splits.low, splits.high
    columns = [splits.column, splits.threshold, splits.low, splits.high]
    added: list[tuple[int, int, int, int]] = []

    def search(branch: int, bounds: list[int], start: int, stop: int) -> int:
        if start == stop:
            return int((splits.high if start % 2 else splits.low)[branch])
        middle = (start + stop) // 2
        children = search(branch, bounds, start, middle), search(branch, bounds, middle + 1, stop)
        added.append((int(splits.column[branch]), bounds[middle], *children))
        return splits.column.size + len(added) - 1

    # No key is above the highest, so an empty set leads low.
    nothing = [np.iinfo(splits.threshold.dtype).max]
    tops = [
        search(b, bounds := boundaries_of(members) or nothing, 0, len(bounds)) for b, members in splits.sets.items()
    ]
    column, threshold, low, high = (
        np.concatenate([old, np.array(new, old.dtype)])
        for old, new in zip(columns, zip(*added, strict=True), strict=True)
    )
    for field in (threshold, low, high):
        field[list(splits.sets)] = field[tops]
    return column, threshold, low, high
