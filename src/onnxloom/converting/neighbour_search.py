"""Picks among equally near neighbours as scikit-learn does.

Its search keeps the nearest points so far in a heap. A k-d tree meets them in an order that depends on the row, and
brute force in the order of the fit. Which of the tied points is left at the end depends on the heap's whole history, so
the graph replays that for the rows that have a tie.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from onnx import helper

from onnxloom.converting.arithmetic import clip
from onnxloom.converting.writer import BOOL, FLOAT64, INT64, Matrix, elementwise, where
from onnxloom.graph.element_types import code_of

Size = Callable[[Matrix], Matrix]


def with_ties_settled(tree: Any, size: Size, rows: Matrix, distances: Matrix, nearest: Matrix) -> Matrix:
    """`nearest` has the places of one neighbour more than is wanted.

    `tree` is None for brute force. A distance is the sum of each difference's `size`.
    """
    writer, count = rows.writer, nearest.width - 1
    last = _at(distances, nearest.take([count - 1, count]))
    is_tied = last.take([0]).equals(last.take([1]))
    tied = is_tied.op("NonZero", dtype=INT64).op("Gather", writer.constant(0, INT64), axis=0)
    rows, distances = (x.op("Gather", tied.name, axis=0) for x in (rows, distances))
    if tree is None:
        order = distances.take([0]) * 0.0 + np.arange(distances.width, dtype=FLOAT64)
    else:
        order = _order_of_visits(tree, size, rows)
    kept = _kept(distances, order, count)
    places = tied.op("Unsqueeze", writer.constant([1], INT64))
    return nearest.take(range(count)).op("ScatterND", places.name, kept.name)


def _order_of_visits(tree: Any, size: Size, rows: Matrix) -> Matrix:
    """For each point, a number that is larger the later the search meets it. The nearer child's box comes first."""
    _, points, nodes, (lows, highs) = tree.get_arrays()
    # The tree is complete. Node n has the children 2n + 1 and 2n + 2, and the last level is the leaves.
    leaves = np.arange(len(nodes) // 2, len(nodes))
    cells = (rows.take([place]) for place in range(rows.width))
    sides = zip(cells, lows.T, highs.T, strict=True)
    boxes = reduce(add, (size(clip(low - cell, 0, None) + clip(cell - high, 0, None)) for cell, low, high in sides))
    ranks, ancestors, span = boxes.take(leaves) * 0.0, leaves, float(len(points))
    while ancestors[0]:
        is_left = ancestors % 2 == 1
        own, sibling = boxes.take(ancestors), boxes.take(np.where(is_left, ancestors + 1, ancestors - 1))
        ranks = ranks + where(own.equals(sibling), ~is_left * span, where(own > sibling, span, 0.0))
        ancestors, span = (ancestors - 1) // 2, span * 2
    stored = np.argsort(points)
    return ranks.take(np.searchsorted(nodes["idx_end"][leaves], stored, "right")) + stored.astype(FLOAT64)


def _kept(distances: Matrix, order: Matrix, count: int) -> Matrix:
    """The places of the points that end in the heap. Each turn goes on to the next point that gets in."""

    def turn(visited: Matrix, heap: Matrix, places: Matrix) -> tuple[Matrix, list[Matrix]]:
        gets_in = elementwise("And", distances < heap.take([0]), order > visited)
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
    return _while_any(zeros.equals(0), start, turn)[2].take(range(count))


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


def _while_any(
    first: Matrix, start: Sequence[Matrix], turn: Callable[..., tuple[Matrix, list[Matrix]]]
) -> list[Matrix]:
    """A Loop over the state that begins as `start`. `first`, and then each `turn`, marks the rows that go on."""
    writer = first.writer

    def any_of(marks: Matrix) -> str:
        return (marks.astype(INT64).op("ReduceSum", keepdims=0) > 0).name

    def like_start(word: str) -> list[Matrix]:
        return [Matrix(writer, writer.fresh(word), x.dtype, x.width) for x in start]

    def declared(flag: str, state: Sequence[Matrix]) -> list[Any]:
        matrices = (helper.make_tensor_value_info(x.name, code_of(x.dtype), [None, x.width]) for x in state)
        return [helper.make_tensor_value_info(flag, code_of(BOOL), []), *matrices]

    begins, outside, before, after = any_of(first), len(writer.nodes), like_start("before"), like_start("after")
    goes_on, state = turn(*before)
    outputs = declared(any_of(goes_on), state)
    number = helper.make_tensor_value_info(writer.fresh("turn"), code_of(INT64), [])
    body = helper.make_graph(
        writer.nodes[outside:], "turn", [number, *declared(writer.fresh("going"), before)], outputs
    )
    writer.nodes[outside:] = [
        helper.make_node("Loop", ["", begins, *(x.name for x in start)], [x.name for x in after], body=body)
    ]
    return after
