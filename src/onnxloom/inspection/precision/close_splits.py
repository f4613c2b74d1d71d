"""The splits of a forest at which a row lies within rounding of the threshold."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxloom.forests.table import Mode, TreeTable
from onnxloom.forests.walker import TreeWalker
from onnxloom.graph.model import Node
from onnxloom.inspection.precision.rounding import rounding_step
from onnxloom.values import Tensor

# A few trials do not meet the worst case, and the source library rounds too.
_MARGIN = 2
_BLOCK_ENTRIES = 1 << 16


@dataclass(frozen=True)
class Features:
    """A forest's input as the model computes it, as float64 does, and how far from that it may truly lie."""

    actual: Tensor
    wide: Tensor
    spread: Tensor

    @cached_property
    def uncomputed(self) -> Tensor:
        """The columns that were rounded once and no more, as a model's own inputs are."""
        with np.errstate(all="ignore"):
            once = (self.wide.astype(self.actual.dtype) == self.actual) & (self.spread <= rounding_step(self.wide) / 2)
        return (once | np.isnan(self.wide)).all(axis=0)


@dataclass(frozen=True)
class CloseSplit:
    """`across` is the nearest value, of the input's type, that takes the other side."""

    node: Node
    row: int
    branch: int
    feature: int
    across: float


# The splits of one row that it crosses together. Each after the first lies on the far side of those before it.
Route = tuple[CloseSplit, ...]


class Routes:
    """Gives the forests' input again and again, with some rows moved along a route, until every split was crossed."""

    def __init__(self, forests: Mapping[Node, TreeTable], features: Features) -> None:
        self._forests, self._features = forests, features
        self._waiting: dict[int, deque[Route]] = defaultdict(deque)
        self._seen: set[tuple[int, int, float]] = set()

    def __iter__(self) -> Iterator[tuple[Tensor, list[Route]]]:
        actual = self._features.actual
        self._explore(actual, dict.fromkeys(range(len(actual)), ()))
        while routes := {row: queue.popleft() for row, queue in self._waiting.items() if queue}:
            x = actual.copy()
            for split in (split for route in routes.values() for split in route):
                x[split.row, split.feature] = split.across
            yield x, list(routes.values())
            self._explore(x, routes)

    def _explore(self, x: Tensor, routes: Mapping[int, Route]) -> None:
        for node, table in self._forests.items():
            for split in _close_splits(node, table, self._features, x, np.array(list(routes))):
                # Trees that share a threshold change sides together, and the first of them stands for all.
                if (move := (split.row, split.feature, split.across)) not in self._seen:
                    self._seen.add(move)
                    self._waiting[split.row].append((*routes[split.row], split))


class _PathWalker(TreeWalker):
    def steps(self, x: Tensor, chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Rows, and a branch that each of them passes, a level at a time."""
        table, roots = self.table, self.table.roots
        block = max(1, _BLOCK_ENTRIES // roots.size)
        for start in range(0, len(chosen), block):
            numbers = chosen[start : start + block]
            rows, reached = np.repeat(numbers, roots.size), np.tile(roots, numbers.size)
            while (inner := reached >= 0).any():
                rows, branches = rows[inner], reached[inner]
                yield rows, branches
                holds = self._test(branches, x[rows, table.feature[branches]].astype(np.float64))
                reached = np.where(holds, table.true_child[branches], table.false_child[branches])


def _close_splits(node: Node, table: TreeTable, features: Features, x: Tensor, chosen: Tensor) -> Iterator[CloseSplit]:
    """Those on the paths that the `chosen` rows take with the values `x`, which may have been moved."""
    uncomputed = features.uncomputed
    for rows, branches in _PathWalker(table).steps(x, chosen):
        columns, thresholds, modes = table.feature[branches], table.threshold[branches], table.mode[branches]
        actual, wide = features.actual[rows, columns], features.wide[rows, columns]
        with np.errstate(all="ignore"):
            # An exporter may round a threshold down, by up to a whole step.
            reach = _MARGIN * features.spread[rows, columns] + np.abs(wide - actual) + rounding_step(thresholds)
            close = (modes < Mode.EQ) & (reach > 0) & (np.abs(wide - thresholds) <= reach) & np.isfinite(reach)
            # Rounding keeps the order of two numbers, so it only hides which is larger when it makes them equal.
            # Libraries that work in float32 themselves split at data values, and do so with < or >.
            tied = (wide.astype(np.float32) == thresholds.astype(np.float32)) & (
                (modes == Mode.LEQ) | (actual != thresholds)
            )
        for at in np.flatnonzero(close & (tied | ~uncomputed[columns])):
            across = _across(actual[at], thresholds[at], Mode(modes[at]))
            yield CloseSplit(node, int(rows[at]), int(branches[at]), int(columns[at]), across)


def _across(value: np.floating, threshold: np.float64, mode: Mode) -> float:
    def is_low(candidate: np.floating) -> bool:
        return bool(candidate <= threshold if mode in (Mode.LEQ, Mode.GT) else candidate < threshold)

    nearest = threshold.astype(value.dtype)
    if is_low(nearest) == is_low(value):
        nearest = np.nextafter(nearest, value.dtype.type(np.inf if is_low(value) else -np.inf))
    return float(nearest)
