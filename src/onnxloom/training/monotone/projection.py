"""The nodes that put a forest's leaves back in order after each step.

A vote goes midway between the most of what must be below it and the least of what must be above it. Both bounds are in
order, so their mean is, even once rounded. No ordered values are nearer to the votes in the largest change.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import sparse

from onnxloom.training.errors import TrainingError
from onnxloom.training.loss.arithmetic import Arithmetic
from onnxloom.training.loss.trees import Projection, share_projection
from onnxloom.training.monotone.forests import MonotoneForest
from onnxloom.values import Tensor

# Each step visits every pair, and their number grows as the square of a tree's leaves.
_MOST_PAIRS = 1 << 21
_VOTES_AT_ONCE = 1 << 10


def order_projection(forest: MonotoneForest, directions: Tensor) -> Projection | None:
    """For a direction for each feature. None if no two leaves have to be in order."""
    table = forest.table
    if table.n_targets > 2 and share_projection(forest.node):
        raise TrainingError(
            f"The leaves of the {forest.node} hold probabilities of {table.n_targets} classes, "
            "which sum to 1, so they cannot all be monotone."
        )
    vote_at = np.full((table.n_leaves, table.n_targets), -1)
    vote_at[table.vote_leaf, table.vote_target] = np.arange(table.vote_leaf.size)
    if (vote_at >= 0).sum() < table.vote_leaf.size:
        raise _irregular(forest)
    links = _touching_votes(forest, directions, vote_at)
    pairs = None if links is None else _with_all_that_follow(links, table.vote_leaf.size)
    if pairs is None:
        return _by_splits(forest, directions, vote_at)
    return partial(_pairs_in_order, pairs) if pairs.size else None


def _pairs_in_order(pairs: Tensor, calc: Arithmetic, votes: str) -> str:
    most, least = _passed(calc, votes, pairs, votes, "max"), _passed(calc, votes, pairs[::-1], votes, "min")
    return calc("Mul", calc("Add", most, least), 0.5)


def _sides_in_order(lesser: Tensor, greater: Tensor, n_splits: int, calc: Arithmetic, votes: str) -> str:
    """`lesser` and `greater` pair each vote with the splits on whose lower or higher side it lies."""
    bounds = []
    for sources, targets, reduction, start in ((lesser, greater, "max", -np.inf), (greater, lesser, "min", np.inf)):
        splits = _passed(calc, votes, sources, np.full(n_splits, start), reduction)
        bounds.append(_passed(calc, splits, targets[::-1], votes, reduction))
    return calc("Mul", calc("Add", *bounds), 0.5)


def _passed(calc: Arithmetic, values: str, pairs: Tensor, into: str | Tensor, reduction: str) -> str:
    """`into`, combined at the second place of each pair with `values` at its first."""
    taken = calc("Gather", values, calc.integers(pairs[0]))
    return calc("ScatterElements", into, calc.integers(pairs[1]), taken, reduction=reduction)


def _touching_votes(forest: MonotoneForest, directions: Tensor, vote_at: Tensor) -> Tensor | None:
    """Pairs of votes in leaves that touch, of which the first may not be above the second. None if too many."""
    pairs, count = [], 0
    for found in forest.regions.neighbours(lambda feature, *_: directions[feature] != 0, through_missing=True):
        votes = np.stack([vote_at[found.below], vote_at[found.above]])
        votes = np.where(directions[found.feature, None] * forest.target_signs > 0, votes, votes[::-1])
        if ((votes[0] < 0) != (votes[1] < 0)).any():
            raise _irregular(forest)
        pairs.append(votes[:, votes[0] >= 0])
        if (count := count + pairs[-1].shape[1]) > _MOST_PAIRS:
            return None
    return _joined(pairs)


def _with_all_that_follow(pairs: Tensor, n_votes: int) -> Tensor | None:
    """The transitive closure, which lets one pass do what would take a pass for each link of a chain."""
    links = sparse.csr_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (n_votes, n_votes))
    closed, count = [], 0
    for start in range(0, n_votes, _VOTES_AT_ONCE):
        reached = fresh = links[start : start + _VOTES_AT_ONCE]
        while fresh.nnz:
            fresh = (fresh @ links) > reached
            reached = reached + fresh
            if count + reached.nnz > _MOST_PAIRS:
                return None
        rows, columns = reached.nonzero()
        closed.append(np.stack([rows + start, columns]))
        count += reached.nnz
    return _joined(closed)


def _by_splits(forest: MonotoneForest, directions: Tensor, vote_at: Tensor) -> Projection:
    """A stricter order, which costs only a leaf's depth: all of one side of a split stays below all of the other."""
    if forest.regions.shares_leaves:
        raise TrainingError(f"The {forest.node} is too large to keep monotone, as several paths share its leaves.")
    sides = forest.regions.sides(directions != 0)
    entry, target = np.nonzero(vote_at[sides.leaf] >= 0)
    keys, splits, sizes = np.unique(
        sides.fork[entry] * forest.table.n_targets + target, return_inverse=True, return_counts=True
    )
    if (sizes != np.bincount(sides.fork)[keys // forest.table.n_targets]).any():
        raise _irregular(forest)
    is_greater = sides.is_high[entry] == (directions[sides.feature[entry]] * forest.target_signs[target] > 0)
    pairs = np.stack([vote_at[sides.leaf[entry], target], splits])
    return partial(_sides_in_order, pairs[:, ~is_greater], pairs[:, is_greater], keys.size)


def _joined(pairs: Sequence[Tensor]) -> Tensor:
    return np.hstack([np.empty((2, 0), np.int64), *pairs])


def _irregular(forest: MonotoneForest) -> TrainingError:
    return TrainingError(f"monotone needs one value in each leaf, and the {forest.node} has several or none.")
