"""Walks a TreeTable in NumPy: all the trees at once, a level a step, over blocks of rows."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from onnxloom.forests.table import Mode, TreeTable, spans
from onnxloom.limits import check_tensor_size
from onnxloom.opset.ml_attributes import as_rows
from onnxloom.values import Tensor

_BLOCK_ENTRIES = 1 << 16
# Whether each mode holds when the threshold is NaN, or the value is below, equal to or above it.
_HOLDS = np.array([[0, 1, 1, 0], [0, 1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 1], [0, 0, 1, 0], [1, 1, 0, 1], [0] * 4], bool)


def leaves_reached(table: TreeTable, x: Tensor) -> Tensor:
    """The leaf that each row reaches in each tree, as int32 [rows, trees]."""
    return TreeWalker(table).leaves(x)


def tree_scores(table: TreeTable, x: Tensor) -> Tensor:
    """The aggregated votes as float64 [rows, targets], with no base values or post transform."""
    return TreeWalker(table).scores(x)


def checked_rows(table: TreeTable, x: Tensor) -> Tensor:
    """`x` as a matrix that has every feature of the table."""
    x = as_rows(x)
    if x.shape[1] < table.width:
        raise ValueError(f"a tree splits on feature {table.width - 1}, and the input has {x.shape[1]} columns")
    return x


class TreeWalker:
    """Keeps the indexes that a walk needs from one call to the next."""

    def __init__(self, table: TreeTable) -> None:
        self.table = table

    def leaves(self, x: Tensor) -> Tensor:
        x, n_trees = checked_rows(self.table, x), self.table.roots.size
        leaves = np.empty((len(x), n_trees), np.int32)
        for rows in _blocks(len(x), n_trees):
            leaves[rows] = self._walk(x[rows])
        return leaves

    def scores(self, x: Tensor) -> Tensor:
        table, x = self.table, checked_rows(self.table, x)
        scores = np.empty(check_tensor_size((len(x), table.n_targets), np.float64))
        for rows in _blocks(len(x), table.roots.size * self._most_votes):
            scores[rows] = self._tally(self._walk(x[rows]))
        return scores / table.roots.size if table.aggregate == "AVERAGE" else scores

    def _walk(self, x: Tensor) -> Tensor:
        table, cells = self.table, x.reshape(-1)
        reached = np.tile(table.roots, len(x))
        walking = np.flatnonzero(reached >= 0)
        branch, row_start = reached[walking], walking // table.roots.size * x.shape[1]
        while walking.size:
            holds = self._test(branch, cells[row_start + table.feature[branch]].astype(np.float64))
            reached[walking] = branch = np.where(holds, table.true_child[branch], table.false_child[branch])
            if not (inner := branch >= 0).all():
                walking, branch, row_start = walking[inner], branch[inner], row_start[inner]
        return ~reached.reshape(len(x), -1)

    def _test(self, branch: Tensor, value: Tensor) -> Tensor:
        table, threshold = self.table, self.table.threshold[branch]
        if self._only_leq:
            holds = value <= threshold
        else:
            mode = table.mode[branch]
            holds = _HOLDS[mode, (value < threshold) + 2 * (value == threshold) + 3 * (value > threshold)]
            if table.members.size:
                tested = np.flatnonzero(mode == Mode.MEMBER)
                keys = _pairs(branch[tested], value[tested])
                holds[tested] = self._members.take(np.searchsorted(self._members, keys), mode="clip") == keys
        missing = np.isnan(value)
        holds[missing] = table.missing_true[branch[missing]]
        return holds

    def _tally(self, leaves: Tensor) -> Tensor:
        table, (order, starts, counts) = self.table, self._votes_by_leaf
        taken = counts[leaves]
        votes = order[spans(starts[leaves].reshape(-1), taken.reshape(-1))]
        size = len(leaves) * table.n_targets
        cells = np.repeat(np.arange(0, size, table.n_targets), taken.sum(axis=1)) + table.vote_target[votes]
        weights = table.vote_weight[votes]
        if table.aggregate in ("SUM", "AVERAGE"):
            return np.bincount(cells, weights, size).reshape(len(leaves), -1)
        # A target that gets no vote scores zero.
        scores = np.zeros(size)
        scores[cells] = weights
        (np.minimum if table.aggregate == "MIN" else np.maximum).at(scores, cells, weights)
        return scores.reshape(len(leaves), -1)

    @cached_property
    def _only_leq(self) -> bool:
        return bool((self.table.mode == Mode.LEQ).all())

    @cached_property
    def _members(self) -> Tensor:
        branches = np.repeat(np.arange(self.table.mode.size), np.diff(self.table.member_start))
        return np.sort(_pairs(branches, self.table.members))

    @cached_property
    def _votes_by_leaf(self) -> tuple[Tensor, Tensor, Tensor]:
        counts = np.bincount(self.table.vote_leaf, minlength=self.table.n_leaves)
        return np.argsort(self.table.vote_leaf, kind="stable"), np.cumsum(counts) - counts, counts

    @cached_property
    def _most_votes(self) -> int:
        return int(self._votes_by_leaf[2].max(initial=1))


def _pairs(branches: Tensor, values: Tensor) -> Tensor:
    """(branch, value) pairs as complex numbers, which NumPy sorts and searches in that order."""
    pairs = branches.astype(np.complex128)
    pairs.imag = values
    return pairs


def _blocks(n_rows: int, entries_per_row: int) -> Iterator[slice]:
    step = max(1, _BLOCK_ENTRIES // entries_per_row)
    return (slice(start, start + step) for start in range(0, n_rows, step))
