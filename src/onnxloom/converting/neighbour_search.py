"""Picks among equally near neighbours as scikit-learn does.

Its search keeps the nearest points so far in a heap. A tree meets them in an order that depends on the row, and
brute force in the order of the fit. Which of the tied points is left at the end depends on the heap's whole history, so
the graph replays that for the rows that have a tie.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from onnxloom.converting.arithmetic import clip
from onnxloom.converting.distances import Metric
from onnxloom.converting.loops import while_any
from onnxloom.converting.trees.libraries import is_a
from onnxloom.converting.writer import FLOAT64, INT64, Matrix, elementwise, where

# As a share of a distance, more than the rounding of a ball's own distance.
_BALL_ROUNDING = 1e-9


def with_ties_settled(tree: Any, metric: Metric, rows: Matrix, distances: Matrix, nearest: Matrix) -> Matrix:
    """`nearest` has the places of one neighbour more than is wanted. `tree` is None for brute force."""
    writer, count, has_balls = rows.writer, nearest.width - 1, is_a(tree, "sklearn", "BallTree")
    last, following = (_at(distances, nearest.take([place])) for place in (count - 1, count))
    is_tied = last >= (following - abs(following) * _BALL_ROUNDING if has_balls else following)
    tied = is_tied.op("NonZero", dtype=INT64).op("Gather", writer.constant(0, INT64), axis=0)
    rows, distances = (x.op("Gather", tied.name, axis=0) for x in (rows, distances))
    if tree is None:
        kept = _kept(distances, distances.take([0]) * 0.0 + np.arange(distances.width, dtype=FLOAT64), count)
    else:
        visits = _Visits(tree, metric, rows)
        kept = _kept(distances, visits.order, count, visits.skipped if has_balls and visits.levels else None)
    places = tied.op("Unsqueeze", writer.constant([1], INT64))
    return nearest.take(range(count)).op("ScatterND", places.name, kept.name)


class _Visits:
    """`order` has a number for each point that is larger the later the search meets it. The nearer child comes first.

    `levels` go up from the leaves. Each has its nodes' span in that order, and the distance of each leaf's ancestor.
    """

    def __init__(self, tree: Any, metric: Metric, rows: Matrix) -> None:
        _, points, nodes, bounds = tree.get_arrays()
        # The tree is complete. Node n has the children 2n + 1 and 2n + 2, and the last level is the leaves.
        leaves, least = np.arange(len(nodes) // 2, len(nodes)), _least_distances(metric, rows, nodes, bounds)
        ranks, ancestors, span = least.take(leaves) * 0.0, leaves, float(len(points))
        self.levels: list[tuple[float, Matrix]] = []
        while ancestors[0]:
            is_left = ancestors % 2 == 1
            own, sibling = least.take(ancestors), least.take(np.where(is_left, ancestors + 1, ancestors - 1))
            ranks = ranks + where(own.equals(sibling), ~is_left * span, where(own > sibling, span, 0.0))
            self.levels.append((span, own))
            ancestors, span = (ancestors - 1) // 2, span * 2
        stored = np.argsort(points)
        self._ranks, self._leaf_of = ranks, np.searchsorted(nodes["idx_end"][leaves], stored, "right")
        self.order = ranks.take(self._leaf_of) + stored.astype(FLOAT64)

    def skipped(self, visited: Matrix, furthest: Matrix) -> Matrix:
        """The points of the nodes that are yet to be entered, and are further off than all in the heap.

        Rounding can put a ball further off than a point in it.
        """
        marks = (
            elementwise("And", own > furthest, self._ranks >= ((visited / span).op("Floor") + 1) * span)
            for span, own in self.levels
        )
        return reduce(partial(elementwise, "Or"), marks).take(self._leaf_of)


def _least_distances(metric: Metric, rows: Matrix, nodes: np.ndarray, bounds: np.ndarray) -> Matrix:
    """Reduced, to each node. A ball tree's bounds are its centres, and a k-d tree's the two corners of its boxes."""
    if len(bounds) == 1:
        return metric.raised(clip(metric.root(metric.reduced_to(rows, bounds[0])) - nodes["radius"], 0, None))
    sides = zip((rows.take([place]) for place in range(rows.width)), bounds[0].T, bounds[1].T, strict=True)
    return metric.reduced(clip(low - cell, 0, None) + clip(cell - high, 0, None) for cell, low, high in sides)


def _kept(
    distances: Matrix, order: Matrix, count: int, skipped: Callable[[Matrix, Matrix], Matrix] | None = None
) -> Matrix:
    """The places of the points that end in the heap. Each turn goes on to the next point that gets in."""

    def turn(visited: Matrix, heap: Matrix, places: Matrix) -> tuple[Matrix, list[Matrix]]:
        gets_in = elementwise("And", distances < heap.take([0]), order > visited)
        if skipped:
            gets_in = elementwise("And", gets_in, skipped(visited, heap.take([0])).op("Not"))
        waiting = where(gets_in, order, np.inf)
        place = waiting.op("ArgMin", dtype=INT64, width=1, axis=1)
        visited = _at(waiting, place)
        # A row that is done puts its root back.
        goes_on = visited < np.inf
        distance, place = where(goes_on, _at(distances, place), heap.take([0])), where(goes_on, place, places.take([0]))
        return goes_on, [visited, *_with_new_root(heap, places, distance, place, count)]

    zeros = (order.take([0]) < 0).astype(FLOAT64)
    # Each entry has two children, and those beyond the heap never rise.
    heap = zeros + np.where(np.arange(2 * count + 1) < count, np.inf, -np.inf)
    start = [zeros - 1, heap, (heap > np.inf).astype(INT64)]
    return while_any(zeros.equals(0), start, turn)[2].take(range(count))


def _with_new_root(heap: Matrix, places: Matrix, distance: Matrix, place: Matrix, count: int) -> list[Matrix]:
    """It sinks below the larger child, the left of two equal ones, for as long as it is smaller."""
    at = place * 0
    for _ in range(count.bit_length()):
        left = at * 2 + 1
        child = where(_at(heap, left) >= _at(heap, left + 1), left, left + 1)
        sinks = distance < _at(heap, child)
        heap, places = (
            whole.op("ScatterElements", at.name, where(sinks, _at(whole, child), own).name, axis=1)
            for whole, own in ((heap, distance), (places, place))
        )
        at = where(sinks, child, at)
    return [heap, places]


def _at(x: Matrix, places: Matrix) -> Matrix:
    return x.op("GatherElements", places.name, width=places.width, axis=1)
