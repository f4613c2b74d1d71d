"""The table that the lane kernel runs: a row in each byte of a vector, and every branch evaluated, deepest first.

From the byte columns, a step computes for one branch the number of the leaf that each row reaches below it:
`out = (column & mask) > threshold ? high + offset : low`.

Loads and stores are the cost, so a crown, a branch with at most one more level below it, is one step for its three
tests. Its `low` and `high` are the columns that its children test.
"""

from typing import NamedTuple

import numpy as np

from onnxloom.forests.lane_columns import EVERY_BYTE, Columns
from onnxloom.forests.records import LANE_STEP, LANE_TREE
from onnxloom.forests.splits import Splits
from onnxloom.forests.table import spans
from onnxloom.forests.votes import Votes
from onnxloom.values import DType, Tensor

_MOST_LEAVES = 256
_MOST_LEAF_VALUES = 1 << 26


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
    below_crown: Tensor


def make_lane_table(splits: Splits, votes: Votes, weight_dtype: DType, chunk: int, row_bytes: int) -> LaneTable | None:
    """Gives None if a tree has too many leaves. Each tree's leaf values are padded to a multiple of `chunk`."""
    counts = _leaf_counts(splits)
    if counts is None:
        return None
    is_crown = _crowns(splits)
    paths = _unroll(splits, counts, is_crown)
    branches, leaves = (_Unrolled(*(field[kept] for field in paths)) for kept in (paths.node >= 0, paths.node < 0))
    trees = np.zeros(splits.roots.size, LANE_TREE)
    trees["n_values"] = -(-counts[np.maximum(splits.roots, -1)] // chunk) * chunk
    values = _leaf_values(leaves, votes, trees, weight_dtype)
    if values is None:
        return None
    columns = Columns(splits)
    steps, owners, n_results = _steps(splits, branches, columns, counts, is_crown)
    for field in ("column", "low", "high", "out"):
        steps[field] *= row_bytes
    tree, crowns = owners.tree, is_crown[owners.node]
    trees["n_crowns"], trees["n_steps"] = (np.bincount(tree[kind], minlength=trees.size) for kind in (crowns, ~crowns))
    trees["result"] = np.where(splits.roots >= 0, 1 + columns.count, 0) * row_bytes
    ordered = steps[np.lexsort((-owners.depth, ~crowns, tree))]
    return LaneTable(*columns.tables(), ordered, trees, values, 1 + columns.count + n_results)


def _steps(
    splits: Splits, branches: _Unrolled, columns: Columns, counts: Tensor, is_crown: Tensor
) -> tuple[Tensor, _Unrolled, int]:
    """The steps, the branch of each, and how many rows their results take."""
    places, steps = columns.tests(branches.node)
    # The last entry, for a leaf, tests the row of zeros.
    test_of = np.zeros(splits.low.size + 1, LANE_STEP)
    test_of[branches.node[places]] = steps
    kept = ~branches.below_crown[places]
    places, steps = places[kept], steps[kept]
    owners = _Unrolled(*(field[places] for field in branches))
    low, high = (np.maximum(child[owners.node], -1) for child in (splits.low, splits.high))
    steps["out"], high_row, n_results = _result_rows(owners, counts[low], 1 + columns.count)
    crowns, is_link = is_crown[owners.node], np.diff(places, prepend=-1) == 0
    steps["low"] = np.where(crowns, test_of["column"][low], np.where(is_link | (low >= 0), steps["out"], 0))
    steps["high"] = np.where(crowns, test_of["column"][high], np.where(high >= 0, high_row, 0))
    steps["low_threshold"], steps["high_threshold"] = test_of["threshold"][low], test_of["threshold"][high]
    steps["offset"] = counts[low] * EVERY_BYTE
    return steps, owners, n_results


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


def _crowns(splits: Splits) -> Tensor:
    is_plain = np.ones(splits.low.size, bool)
    is_plain[list(splits.sets)] = False
    # The last entry stands for a leaf.
    ends = np.append(is_plain & (splits.low < 0) & (splits.high < 0), True)
    return is_plain & ends[np.maximum(splits.low, -1)] & ends[np.maximum(splits.high, -1)]


def _unroll(splits: Splits, counts: Tensor, is_crown: Tensor) -> _Unrolled:
    node, tree, first = splits.roots, np.arange(splits.roots.size), np.zeros(splits.roots.size, np.int64)
    levels, below_crown = list[_Unrolled](), np.zeros(node.size, bool)
    while node.size:
        levels.append(_Unrolled(node, tree, first, np.full(node.size, len(levels)), below_crown))
        node, tree, first = (field[levels[-1].node >= 0] for field in (node, tree, first))
        low, below_crown = splits.low[node], np.tile(is_crown[node], 2)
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
