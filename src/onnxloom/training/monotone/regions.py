"""The region of feature space that reaches each node of a forest, and which leaves touch across a split.

A tree rises with a feature exactly if no leaf is above one that it touches on that feature's higher side.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from onnxloom.forests.table import Mode, TreeTable, spans
from onnxloom.training.errors import TrainingError
from onnxloom.values import Tensor

# A node that several paths share counts once for each, so a small file can stand for very many.
_MOST_NODES = 1 << 23
_PAIRS_AT_ONCE = 1 << 14
_WALKERS_AT_ONCE = 1 << 16


class Span(NamedTuple):
    """The values of a feature above `low`, up to and including `high`, and NaN if `missing`."""

    low: Tensor
    high: Tensor
    missing: Tensor

    def take(self, which: Tensor) -> "Span":
        return Span(self.low[which], self.high[which], self.missing[which])

    def within(self, other: "Span") -> "Span":
        return Span(np.maximum(self.low, other.low), np.minimum(self.high, other.high), self.missing & other.missing)


class Neighbours(NamedTuple):
    """A row can pass straight from the leaf `below` to the leaf `above` as its `feature` grows."""

    feature: Tensor
    below: Tensor
    above: Tensor


class Sides(NamedTuple):
    """`leaf` lies under the node `fork`, which tests `feature`, on its high or its low side."""

    fork: Tensor
    feature: Tensor
    leaf: Tensor
    is_high: Tensor


class Regions:
    """Nodes are numbered a level after another. A branch's low child is `first_child`, and its high child the next.

    A test for equality or membership orders nothing: both its children are taken to hold every value.
    """

    def __init__(self, table: TreeTable) -> None:
        self.table = table
        self._ordered = (table.mode <= Mode.GT) & ~np.isnan(table.threshold)
        self._true_is_high = np.isin(table.mode, (Mode.GTE, Mode.GT))
        # A value goes high if it is above the cut.
        equal_is_high = np.isin(table.mode, (Mode.LT, Mode.GTE))
        self._cut = np.where(equal_is_high, np.nextafter(table.threshold, -np.inf), table.threshold)
        self._missing_is_high = table.missing_true == self._true_is_high
        self._unroll()

    @cached_property
    def split_counts(self) -> Tensor:
        return np.bincount(self.table.feature, minlength=self.table.width)

    @cached_property
    def categorical(self) -> Tensor:
        """For each feature, whether some split takes its values as names."""
        return np.bincount(self.table.feature[~self._ordered], minlength=self.table.width) > 0

    def extremes(self, leaf_values: Tensor) -> tuple[Tensor, Tensor]:
        """For each node, the least and the most of the leaves at or under it."""
        least = leaf_values[~np.minimum(self._code, -1)]
        most = least.copy()
        for start, stop in reversed(list(pairwise(self._starts[1:]))):
            parents = self._parent[start:stop:2]
            least[parents] = np.minimum(least[start:stop:2], least[start + 1 : stop : 2])
            most[parents] = np.maximum(most[start:stop:2], most[start + 1 : stop : 2])
        return least, most

    def sides(self, wanted: Tensor) -> Sides:
        """Each leaf, once for each test above it of a feature that is set in `wanted`."""
        nodes = np.flatnonzero(self._code < 0)
        leaves, found = ~self._code[nodes], [np.empty((2, 0), np.int64)]
        while nodes.size:
            inner = self._parent[nodes] >= 0
            nodes, leaves = nodes[inner], leaves[inner]
            found.append(np.stack([nodes, leaves])[:, wanted[self._tested[nodes]]])
            nodes = self._parent[nodes]
        nodes, leaves = np.hstack(found)
        forks = self._parent[nodes]
        return Sides(forks, self._tested[nodes], leaves, nodes != self._first_child[forks])

    @property
    def shares_leaves(self) -> bool:
        return bool(np.bincount(~self._code[self._code < 0]).max() > 1)

    def neighbours(
        self, matters: Callable[[Tensor, Tensor, Tensor], Tensor], *, through_missing: bool
    ) -> Iterator[Neighbours]:
        """In batches. `matters(feature, below, above)` is asked anew under which pairs of nodes to look.

        `through_missing` also counts leaves that touch only for rows with NaN in another feature.
        """
        forks = np.flatnonzero(self._code >= 0)
        forks = forks[self._ordered[self._code[forks]]]
        lows = self._first_child[forks]
        holds_values = self._span.low < self._span.high
        forks = forks[holds_values[lows] & holds_values[lows + 1]]
        pending = [np.stack([self._code[forks], self._first_child[forks], self._first_child[forks] + 1])]
        while pending:
            pairs = pending.pop()
            if pairs.shape[1] > _PAIRS_AT_ONCE:
                pending.append(pairs[:, :-_PAIRS_AT_ONCE])
                pairs = pairs[:, -_PAIRS_AT_ONCE:]
            pairs = pairs[:, matters(self.table.feature[pairs[0]], pairs[1], pairs[2])]
            below, above = self._code[pairs[1:]]
            if (done := (below < 0) & (above < 0)).any():
                yield Neighbours(self.table.feature[pairs[0, done]], ~below[done], ~above[done])
            if not done.all():
                sides = ((1, below >= 0), (2, (below < 0) & ~done))
                pending.append(np.hstack([self._descend(pairs[:, at], side, through_missing) for side, at in sides]))

    def largest_falls(self, x: Tensor, feature: int, leaf_values: Tensor) -> Tensor:
        """For each row, the largest step down in the sum of its leaves as `feature` goes through all values."""
        cuts = np.unique(self._cut[self.table.feature == feature])
        falls, block = np.zeros(len(x)), max(1, _WALKERS_AT_ONCE // self.table.roots.size)
        for start in range(0, len(x), block):
            rows, nodes = self._leaves_along(x[start : start + block], feature)
            span, values = self._span_of(nodes, np.full(nodes.size, feature)), leaf_values[~self._code[nodes]]
            ends, rows = np.concatenate([span.low, span.high]), np.tile(rows, 2)
            real = np.isfinite(ends) & np.tile(span.low < span.high, 2)
            places = rows[real], np.searchsorted(cuts, ends[real])
            steps = sparse.coo_array((np.concatenate([values, -values])[real], places), (block, cuts.size))
            steps.sum_duplicates()
            np.maximum.at(falls, start + steps.row, -steps.data)
        return falls

    def _unroll(self) -> None:
        table, size = self.table, self.table.roots.size
        low_child = np.where(self._true_is_high, table.false_child, table.true_child)
        high_child = np.where(self._true_is_high, table.true_child, table.false_child)
        codes, parents, starts = [table.roots], [np.full(size, -1)], [0]
        while (forks := np.flatnonzero(codes[-1] >= 0)).size:
            parents.append(np.repeat(starts[-1] + forks, 2))
            starts.append(size)
            if (size := size + 2 * forks.size) > _MOST_NODES:
                raise TrainingError(f"The forest has over {_MOST_NODES:,} nodes, too many to put its leaves in order.")
            codes.append(np.stack([low_child[codes[-1][forks]], high_child[codes[-1][forks]]], axis=1).reshape(-1))
        self._code, self._parent = np.concatenate(codes), np.concatenate(parents)
        self._starts = [*starts, size]
        self._first_child = table.roots.size + 2 * (np.cumsum(self._code >= 0) - 1)
        # The feature that a node's parent tests, and what the whole path to the node allows of it.
        self._tested, self._span = np.full(size, -1), _everything(size)
        for start, level in zip(starts[1:], parents[1:], strict=True):
            branch, is_high = self._code[level], np.arange(level.size) % 2 == 1
            ordered, cut = self._ordered[branch], self._cut[branch]
            step = Span(
                np.where(ordered & is_high, cut, -np.inf),
                np.where(ordered & ~is_high, cut, np.inf),
                self._missing_is_high[branch] == is_high,
            )
            nodes = slice(start, start + level.size)
            self._tested[nodes] = table.feature[branch]
            for whole, part in zip(self._span, step.within(self._span_of(level, self._tested[nodes])), strict=True):
                whole[nodes] = part

    def _span_of(self, nodes: Tensor, features: Tensor) -> Span:
        """A root's span is everything, so the search for the last test of a feature may end there."""
        nodes, seeking = nodes.copy(), np.arange(nodes.size)
        while seeking.size:
            tested = self._tested[nodes[seeking]]
            seeking = seeking[(tested != features[seeking]) & (tested >= 0)]
            nodes[seeking] = self._parent[nodes[seeking]]
        return self._span.take(nodes)

    def _descend(self, pairs: Tensor, side: int, through_missing: bool) -> Tensor:
        """`pairs` has the rows: the branch between, the node below, the node above. One node goes a level on."""
        between, branch = pairs[0], self._code[pairs[side]]
        feature = self.table.feature[branch]
        along = feature == self.table.feature[between]
        goes_high = (np.greater if side == 1 else np.greater_equal)(self._cut[between], self._cut[branch])
        other, found = self._span_of(pairs[3 - side], feature), []
        for is_high in (False, True):
            child = pairs.copy()
            child[side] = self._first_child[pairs[side]] + is_high
            both = other.within(self._span.take(child[side]))
            overlap = (both.low < both.high) | (both.missing & through_missing)
            found.append(child[:, np.where(along, goes_high == is_high, overlap)])
        return np.hstack(found)

    def _leaves_along(self, x: Tensor, feature: int) -> tuple[Tensor, Tensor]:
        """Rows, and the ends that they reach if they go both ways at each test of `feature`."""
        rows, nodes = np.divmod(np.arange(len(x) * self.table.roots.size), self.table.roots.size)
        arrived = []
        while nodes.size:
            inner = self._code[nodes] >= 0
            arrived.append(np.stack([rows[~inner], nodes[~inner]]))
            rows, nodes = rows[inner], nodes[inner]
            branch, low = self._code[nodes], self._first_child[nodes]
            along = self.table.feature[branch] == feature
            high = self._goes_high(branch, x[rows, self.table.feature[branch]].astype(np.float64))
            rows, nodes = np.append(rows, rows[along]), np.append(low + (high & ~along), low[along] + 1)
        rows, nodes = np.hstack(arrived)
        return rows, nodes

    def _goes_high(self, branch: Tensor, value: Tensor) -> Tensor:
        table = self.table
        holds = (value == table.threshold[branch]) != (table.mode[branch] == Mode.NEQ)
        sets = np.flatnonzero(table.mode[branch] == Mode.MEMBER)
        sizes = np.diff(table.member_start)[branch[sets]]
        askers = np.repeat(sets, sizes)
        holds[sets] = False
        holds[askers[table.members[spans(table.member_start[branch[sets]], sizes)] == value[askers]]] = True
        high = np.where(self._ordered[branch], value > self._cut[branch], holds == self._true_is_high[branch])
        return np.where(np.isnan(value), self._missing_is_high[branch], high)


def _everything(count: int) -> Span:
    return Span(np.full(count, -np.inf), np.full(count, np.inf), np.ones(count, bool))
