"""The table that the lane kernel runs: a row in each byte of a vector, and every branch evaluated, deepest first.

A search replaces each key of a column by its rank among the forest's thresholds. Byte columns are cut from the ranks:
one for every 255 thresholds, or one bit for each of 8 categories. A step then computes, for a branch, the number of
the leaf that each row reaches below it: `out = (column & mask) > threshold ? high + offset : low`.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from onnxloom.compiled.fixed.records import CATEGORIES_PER_BYTE, FAN_OUT, LANE_STEP, LANE_TREE, RANKS_PER_BYTE, SEARCH
from onnxloom.compiled.trees.splits import Splits, boundaries_of
from onnxloom.compiled.trees.votes import Votes
from onnxloom.graph.types import DType, Tensor
from onnxloom.kernels.ml.tree_table import spans

_MOST_LEAVES = 256
_MOST_LEAF_VALUES = 1 << 26
_EVERY_BYTE = 0x01010101


class LaneTable(NamedTuple):
    """`n_rows` counts the byte rows that steps address: one of zeros, the columns, then the results."""

    searches: Tensor
    bounds: Tensor
    steps: Tensor
    trees: Tensor
    values: Tensor
    n_rows: int


class _Unrolled(NamedTuple):
    """Every path through the forest, a level after another. `first` numbers the first leaf below, within the tree."""

    node: Tensor
    tree: Tensor
    first: Tensor
    depth: Tensor


def make_lane_table(splits: Splits, votes: Votes, weight_dtype: DType, chunk: int, row_bytes: int) -> LaneTable | None:
    """Gives None if a tree has too many leaves. Each tree's leaf values are padded to a multiple of `chunk`."""
    counts = _leaf_counts(splits)
    if counts is None:
        return None
    paths = _unroll(splits, counts)
    branches, leaves = (_Unrolled(*(field[kept] for field in paths)) for kept in (paths.node >= 0, paths.node < 0))
    trees = np.zeros(splits.roots.size, LANE_TREE)
    trees["n_values"] = -(-counts[np.maximum(splits.roots, -1)] // chunk) * chunk
    values = _leaf_values(leaves, votes, trees, weight_dtype)
    if values is None:
        return None
    columns = _Columns(splits)
    owners, steps = columns.tests(branches.node)
    high = splits.high[branches.node]
    n_low = counts[np.maximum(splits.low[branches.node], -1)]
    out, high_row, n_results = _result_rows(branches, n_low, 1 + columns.count)
    is_link = np.diff(owners, prepend=-1) == 0
    steps["out"], steps["offset"] = out[owners], n_low[owners] * _EVERY_BYTE
    steps["low"] = np.where(is_link | (splits.low[branches.node] >= 0)[owners], out[owners], 0)
    steps["high"] = np.where(high >= 0, high_row, 0)[owners]
    for field in ("column", "low", "high", "out"):
        steps[field] *= row_bytes
    tree = branches.tree[owners]
    trees["n_steps"] = np.bincount(tree, minlength=trees.size)
    trees["result"] = np.where(splits.roots >= 0, 1 + columns.count, 0) * row_bytes
    ordered = steps[np.lexsort((-branches.depth[owners], tree))]
    return LaneTable(*columns.tables(), ordered, trees, values, 1 + columns.count + n_results)


def _leaf_counts(splits: Splits) -> Tensor | None:
    """The paths below each branch, followed by the 1 of a leaf."""
    if splits.low.size > (1 + 16 * bool(splits.sets)) * _MOST_LEAVES * splits.roots.size:
        return None
    levels, level = list[Tensor](), splits.roots
    while (level := np.unique(level[level >= 0])).size:
        if len(levels) == _MOST_LEAVES:
            return None
        levels.append(level)
        level = np.concatenate([splits.low[level], splits.high[level]])
    counts = np.ones(splits.low.size + 1, np.int64)
    for level in reversed(levels):
        counts[level] = counts[np.maximum(splits.low[level], -1)] + counts[np.maximum(splits.high[level], -1)]
        if counts[level].max() > _MOST_LEAVES:
            return None
    return counts


def _unroll(splits: Splits, counts: Tensor) -> _Unrolled:
    node, tree, first = splits.roots, np.arange(splits.roots.size), np.zeros(splits.roots.size, np.int64)
    levels: list[_Unrolled] = []
    while node.size:
        levels.append(_Unrolled(node, tree, first, np.full(node.size, len(levels))))
        node, tree, first = (field[levels[-1].node >= 0] for field in (node, tree, first))
        low = splits.low[node]
        first = np.concatenate([first, first + counts[np.maximum(low, -1)]])
        node, tree = np.concatenate([low, splits.high[node]]), np.tile(tree, 2)
    return _Unrolled(*map(np.concatenate, zip(*levels, strict=True)))


def _result_rows(branches: _Unrolled, n_low: Tensor, first_row: int) -> tuple[Tensor, Tensor, int]:
    """The row of each branch's result and of its high child's, and how many there are. A low child shares its row."""
    places = branches.tree * _MOST_LEAVES + branches.first
    used = np.unique(places)
    start = np.searchsorted(used, branches.tree * _MOST_LEAVES)
    out, high = (np.searchsorted(used, wanted) - start for wanted in (places, places + n_low))
    return out + first_row, high + first_row, int(out.max(initial=0)) + 1


def _leaf_values(leaves: _Unrolled, votes: Votes, trees: Tensor, dtype: DType) -> Tensor | None:
    """For each tree, a row of values for each target from the first to the last that it votes for."""
    n_votes = np.diff(votes.starts)[~leaves.node]
    vote = spans(votes.starts[~leaves.node], n_votes)
    tree, target = np.repeat(leaves.tree, n_votes), votes.targets[vote]
    first, stop = np.full(trees.size, target.max(initial=0)), np.zeros(trees.size, np.int64)
    np.minimum.at(first, tree, target)
    np.maximum.at(stop, tree, target + 1)
    trees["first_target"], trees["n_targets"] = first, np.maximum(stop - first, 0)
    sizes = trees["n_targets"].astype(np.int64) * trees["n_values"]
    if sizes.sum() > _MOST_LEAF_VALUES:
        return None
    # The kernel reads a power of two of chunks, so the last tree needs room after it.
    values, starts = np.zeros(sizes.sum() + _MOST_LEAVES, dtype), np.cumsum(sizes) - sizes
    rows = starts[tree] + (target - first[tree]) * trees["n_values"][tree]
    values[rows + np.repeat(leaves.first, n_votes)] = votes.weights[vote]
    return values


class _Columns:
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
        steps["mask"] = np.concatenate([np.full(plain.size, 255), by_sets[:, 2]]) * _EVERY_BYTE
        steps["threshold"][: plain.size] = threshold * _EVERY_BYTE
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
