"""What each leaf adds to the scores."""

from enum import Enum
from typing import NamedTuple

import numpy as np

from onnxloom.forests.records import VOTE
from onnxloom.forests.table import TreeTable
from onnxloom.values import DType, Tensor


class Tally(Enum):
    """How the walk joins the leaves that it reaches. With ONE_WEIGHT its slots hold the weights of a single target."""

    ONE_WEIGHT, SUM, MIN, MAX = range(4)


class Votes(NamedTuple):
    """Those of a leaf stand from `starts[leaf]` to before `starts[leaf + 1]`."""

    starts: Tensor
    targets: Tensor
    weights: Tensor

    @property
    def fit_float32(self) -> bool:
        with np.errstate(over="ignore", under="ignore"):
            return bool((self.weights.astype(np.float32) == self.weights).all())


def votes_by_leaf(table: TreeTable) -> Votes:
    """In a sum, a leaf's votes for one target become one, so that every kernel adds the same numbers."""
    cells, weights = table.vote_leaf.astype(np.int64) * table.n_targets + table.vote_target, table.vote_weight
    if (cells[1:] <= cells[:-1]).any():
        order = np.argsort(cells, kind="stable")
        cells, weights = cells[order], weights[order]
        if table.aggregate in ("SUM", "AVERAGE"):
            firsts = np.flatnonzero(np.diff(cells, prepend=-1))
            cells, weights = cells[firsts], np.add.reduceat(weights, firsts)
    if table.aggregate in ("SUM", "AVERAGE") and table.n_targets > 1:
        cells, weights = cells[weights != 0], weights[weights != 0]
    leaves, targets = np.divmod(cells, table.n_targets)
    return Votes(np.concatenate([[0], np.cumsum(np.bincount(leaves, minlength=table.n_leaves))]), targets, weights)


def leaf_payloads(table: TreeTable, votes: Votes, dtype: DType) -> tuple[Tally, Tensor, Tensor]:
    """How leaves are tallied, the word that the walk keeps for each, and the records that those words lead to."""
    tally = {"MIN": Tally.MIN, "MAX": Tally.MAX}.get(table.aggregate, Tally.SUM)
    if tally != Tally.SUM or table.n_targets > 1 or (dtype == np.float32 and not votes.fit_float32):
        records, firsts = _vote_lists(votes, table.n_targets, 0 if tally == Tally.SUM else np.nan)
        return tally, firsts.astype(f"i{dtype.itemsize}"), records
    weights = np.zeros(table.n_leaves, dtype)
    weights[np.diff(votes.starts) > 0] = votes.weights
    return Tally.ONE_WEIGHT, weights, np.zeros(0, VOTE)


def _vote_lists(votes: Votes, n_targets: int, nothing: float) -> tuple[Tensor, Tensor]:
    """The votes as records, and each leaf's first. A leaf with none gets the last, whose weight is `nothing`."""
    records, counts = np.zeros(votes.weights.size + 1, VOTE), np.diff(votes.starts)
    records["weight"], records["target"] = np.append(votes.weights, nothing), np.append(votes.targets, 0)
    records["is_last"][votes.starts[1:] - 1] = records["is_last"][-1] = 1
    firsts = np.where(counts > 0, votes.starts[:-1], votes.weights.size)
    if n_targets > 1:
        # The pure leaves of a classifier are few kinds. Sharing one record for each keeps them in cache.
        lone = firsts[counts == 1]
        kinds = np.unique(votes.weights[lone], return_inverse=True)[1] * n_targets + votes.targets[lone]
        _, example, kind = np.unique(kinds, return_index=True, return_inverse=True)
        firsts[counts == 1] = lone[example][kind]
    return records, firsts
