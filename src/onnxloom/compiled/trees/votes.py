"""What each leaf adds to the scores."""

from typing import NamedTuple

import numpy as np

from onnxloom.graph.types import Tensor
from onnxloom.kernels.ml.tree_table import TreeTable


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
    leaves, targets = np.divmod(cells, table.n_targets)
    return Votes(np.concatenate([[0], np.cumsum(np.bincount(leaves, minlength=table.n_leaves))]), targets, weights)
