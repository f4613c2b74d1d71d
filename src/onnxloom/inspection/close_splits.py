"""The splits of a forest at which a row lies within rounding of the threshold."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxloom.graph.types import Tensor
from onnxloom.inspection.rounding import rounding_step
from onnxloom.kernels.ml.tree_table import Mode, TreeTable
from onnxloom.kernels.ml.tree_walk import TreeWalker

# A few trials do not meet the worst case, and the source library rounds too.
_MARGIN = 2
_BLOCK_ENTRIES = 1 << 16


@dataclass(frozen=True)
class Features:
    """A forest's input as the model computes it, as float64 does, and how far from that it may truly lie."""

    actual: Tensor
    wide: Tensor
    spread: Tensor

    @property
    def uncomputed(self) -> Tensor:
        """The columns that were rounded once and no more, as a model's own inputs are."""
        with np.errstate(all="ignore"):
            once = (self.wide.astype(self.actual.dtype) == self.actual) & (self.spread <= rounding_step(self.wide) / 2)
        return (once | np.isnan(self.wide)).all(axis=0)


@dataclass(frozen=True)
class CloseSplit:
    """`across` is the nearest value, of the input's type, that takes the other side."""

    row: int
    branch: int
    feature: int
    across: float


class _PathWalker(TreeWalker):
    def steps(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows, and a branch that each of them passes, a level at a time."""
        table, roots = self.table, self.table.roots
        block = max(1, _BLOCK_ENTRIES // roots.size)
        for start in range(0, len(x), block):
            numbers = np.arange(start, min(start + block, len(x)))
            rows, reached = np.repeat(numbers, roots.size), np.tile(roots, numbers.size)
            while (inner := reached >= 0).any():
                rows, branches = rows[inner], reached[inner]
                yield rows, branches
                holds = self._test(branches, x[rows, table.feature[branches]].astype(np.float64))
                reached = np.where(holds, table.true_child[branches], table.false_child[branches])


def close_splits(table: TreeTable, features: Features) -> Iterator[CloseSplit]:
    """Those on each row's own path through each tree."""
    uncomputed, steps, x = features.uncomputed, rounding_step(table.threshold), features.actual
    for rows, branches in _PathWalker(table).steps(x):
        columns, thresholds, modes = table.feature[branches], table.threshold[branches], table.mode[branches]
        actual, wide = x[rows, columns], features.wide[rows, columns]
        with np.errstate(all="ignore"):
            # An exporter may round a threshold down, by up to a whole step.
            reach = _MARGIN * features.spread[rows, columns] + np.abs(wide - actual) + steps[branches]
            close = (modes < Mode.EQ) & (reach > 0) & (np.abs(wide - thresholds) <= reach) & np.isfinite(reach)
            # Rounding keeps the order of two numbers, so it only hides which is larger when it makes them equal.
            # Libraries that work in float32 themselves split at data values, and do so with < or >.
            tied = (wide.astype(np.float32) == thresholds.astype(np.float32)) & (
                (modes == Mode.LEQ) | (actual != thresholds)
            )
        for at in np.flatnonzero(close & (tied | ~uncomputed[columns])):
            across = _across(actual[at], thresholds[at], Mode(modes[at]))
            yield CloseSplit(int(rows[at]), int(branches[at]), int(columns[at]), across)


def _across(value: np.floating, threshold: np.float64, mode: Mode) -> float:
    def is_low(candidate: np.floating) -> bool:
        return bool(candidate <= threshold if mode in (Mode.LEQ, Mode.GT) else candidate < threshold)

    nearest = threshold.astype(value.dtype)
    if is_low(nearest) == is_low(value):
        nearest = np.nextafter(nearest, value.dtype.type(np.inf if is_low(value) else -np.inf))
    return float(nearest)
