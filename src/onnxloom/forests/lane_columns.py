"""The bytes that the lane kernel tests.

A search replaces each key of a column by its rank among the forest's thresholds. Byte columns are cut from the ranks:
one for every 255 thresholds, or one bit for each of 8 categories.
"""

from collections import defaultdict

import numpy as np

from onnxloom.forests.records import CATEGORIES_PER_BYTE, FAN_OUT, LANE_STEP, RANKS_PER_BYTE, SEARCH
from onnxloom.forests.splits import Splits, boundaries_of
from onnxloom.values import Tensor

EVERY_BYTE = 0x01010101


class Columns:
    """Numbers the byte columns from 1, and words each branch as tests of them."""

    def __init__(self, splits: Splits) -> None:
        self.splits, self.count = splits, 0
        self._searches: list[tuple[int, ...]] = []
        self._bounds: list[Tensor] = []
        self._n_bounds = 0

    def tests(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Steps with their tests filled in, and for each the place in `nodes` that it belongs to, in order."""
        is_set = np.isin(nodes, list(self.splits.sets))
        plain = np.flatnonzero(~is_set)
        column, threshold = self._threshold_tests(nodes[plain])
        by_sets = np.array(self._set_tests(nodes, np.flatnonzero(is_set)), np.int64).reshape(-1, 3)
        owners = np.concatenate([plain, by_sets[:, 0]])
        steps = np.zeros(owners.size, LANE_STEP)
        steps["column"] = np.concatenate([column, by_sets[:, 1]])
        steps["mask"] = np.concatenate([np.full(plain.size, 255), by_sets[:, 2]]) * EVERY_BYTE
        steps["threshold"][: plain.size] = threshold * EVERY_BYTE
        order = np.argsort(owners, kind="stable")
        return owners[order], steps[order]

    def tables(self) -> tuple[Tensor, Tensor]:
        return np.array(self._searches, SEARCH), np.concatenate(
            [np.zeros(0, self.splits.threshold.dtype), *self._bounds]
        )

    def _threshold_tests(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        ranks, source = np.empty(nodes.size, np.int64), self.splits.column[nodes]
        order = np.argsort(source, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(source[order])) + 1) if nodes.size else ():
            bounds, rank = np.unique(self.splits.threshold[nodes[group]], return_inverse=True)
            first = self._add_search(source[group[0]], bounds, -(-bounds.size // RANKS_PER_BYTE), is_set=False)
            ranks[group] = first * RANKS_PER_BYTE + rank
        return np.divmod(ranks, RANKS_PER_BYTE)

    def _set_tests(self, nodes: Tensor, places: Tensor) -> list[tuple[int, int, int]]:
        by_column = defaultdict(list)
        for place, node in zip(places.tolist(), nodes[places].tolist(), strict=True):
            by_column[int(self.splits.column[node])].append((place, self.splits.sets[node]))
        tests = []
        for source, sets in by_column.items():
            categories = sorted({member for _, members in sets for member in members})
            bounds = np.array(boundaries_of(categories), self.splits.threshold.dtype)
            first = self._add_search(source, bounds, -(-len(categories) // CATEGORIES_PER_BYTE), is_set=True)
            numbers = {member: divmod(number, CATEGORIES_PER_BYTE) for number, member in enumerate(categories)}
            for place, members in sets:
                masks: defaultdict[int, int] = defaultdict(int)
                for byte, bit in map(numbers.__getitem__, members):
                    masks[first + byte] |= 1 << bit
                tests += [(place, column, mask) for column, mask in masks.items()] or [(place, 0, 0)]
        return tests

    def _add_search(self, source: int, bounds: Tensor, n_columns: int, *, is_set: bool) -> int:
        """Stores `bounds` as a tree of fan-out 16, root first. Gives the number of the search's first column."""
        highest, levels = np.iinfo(bounds.dtype).max, list[Tensor]()
        level = np.append(bounds, bounds.dtype.type(highest))
        while not levels or levels[-1].size > FAN_OUT:
            levels.append(np.pad(level, (0, -level.size % FAN_OUT), constant_values=bounds.dtype.type(highest)))
            level = levels[-1][FAN_OUT - 1 :: FAN_OUT]
        self._searches.append((source, is_set, self._n_bounds, bounds.size + 1, len(levels), n_columns))
        self._bounds += reversed(levels)
        self._n_bounds += sum(level.size for level in levels)
        self.count += n_columns
        return self.count - n_columns + 1
