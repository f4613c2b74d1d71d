"""If, Loop, Scan and SequenceMap, through their bodies.

What a body requires binds the model only if the body is sure to run. A body that fails can never have run.
"""

from collections.abc import Sequence

import numpy as np

from onnxloom.dims import Dim, Size, is_nonnegative, symbols_of
from onnxloom.graph.model import Graph
from onnxloom.opset.axes import positive_axis
from onnxloom.shapes.context import Context
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import UNKNOWN, OnnxKind, ShapeResult
from onnxloom.shapes.scope import Scope, ShapeNote

# Each loop goes over its body a few times, so loops nested deeper than this start from no knowledge of their states.
_DEEPEST_SEARCH = 3
_MOST_ROUNDS = 6


@rule("If")
def if_(condition: ShapeResult, *, then_branch: Graph, else_branch: Graph, context: Context) -> list[ShapeResult]:
    graphs = [graph for graph, never in ((then_branch, 0), (else_branch, 1)) if condition.scalar != never]
    branches = [context.scope.body(graph, ()) for graph in graphs]
    working = [branch for branch in branches if not branch.failures]
    for branch in branches:
        _report_failure(branch, context, fatal=not working)
    first, last = working[0], working[-1]
    context.constraints += [constraint for constraint in first.constraints if constraint in last.constraints]
    return first.outputs if first is last else [a.either(b) for a, b in zip(first.outputs, last.outputs, strict=True)]


def _report_failure(body: Scope, context: Context, *, fatal: bool) -> None:
    for error in body.failures[:1]:
        if fatal:
            raise error
        context.scope.walk.notes[ShapeNote("failure", f"A subgraph of the {context.node} can never run. {error}")] = (
            None
        )


class _Iteration:
    """Finds what holds of a loop's states on every turn, by forgetting whatever a turn changes.

    The body takes `before`, the states and `after`. Its outputs from `first_state` on are the new states.
    """

    def __init__(
        self,
        context: Context,
        graph: Graph,
        initial: Sequence[ShapeResult],
        before: Sequence[ShapeResult] = (),
        after: Sequence[ShapeResult] = (),
        first_state: int = 0,
    ) -> None:
        self._context, self._graph, self._initial, self._around = context, graph, initial, (before, after)
        self._states = slice(first_state, first_state + len(initial))
        self._walk = context.scope.walk
        self._outer_symbols = len(self._walk.made)
        searching = context.scope.loop_depth < _DEEPEST_SEARCH
        general = [_carried(state) if searching else state.without_shape() for state in initial]
        self._first = self._turn(general)
        for round_ in range(_MOST_ROUNDS if searching and not self._first.failures else 0):
            leaving = map(self._outside, self.body.outputs[self._states])
            widened = [old.either(new) for old, new in zip(general, leaving, strict=True)]
            if widened == general:
                break
            general = widened if round_ < _MOST_ROUNDS - 1 else [state.without_shape() for state in widened]
            self._turn(general)

    def _turn(self, states: Sequence[ShapeResult]) -> Scope:
        scope, node = self._context.scope, self._context.node
        before, self._entering, after = (
            [scope.named(result, node) for result in part] for part in (self._around[0], states, self._around[1])
        )
        self.body = scope.body(self._graph, (*before, *self._entering, *after), repeats=True)
        return self.body

    def finish(self, count: Size | None, *, runs: bool = False) -> tuple[list[ShapeResult], list[ShapeResult]]:
        """The last states, and what each turn adds to the other outputs. `runs` says that there is a first turn."""
        runs = runs or (count is not None and is_nonnegative(count - 1))
        _report_failure(self._first, self._context, fatal=runs)
        if runs:
            self._context.constraints += [c for c in self._first.constraints if not self._is_inner(*c.sizes)]
        elements = [self._outside(element) for element in self.body.outputs[self._states.stop :]]
        if self._first.failures or count == 0:
            return list(self._initial), elements
        states = zip(self._initial, self._entering, self.body.outputs[self._states], strict=True)
        return [self._last(*state, count, runs) for state in states], elements

    def _last(
        self, initial: ShapeResult, entering: ShapeResult, leaving: ShapeResult, count: Size | None, runs: bool
    ) -> ShapeResult:
        result = self._outside(leaving) if runs else _carried(initial).either(self._outside(leaving))
        shapes = [r.shape for r in (result, initial, entering, leaving) if r.shape is not None]
        if count is None or result.kind is not OnnxKind.TENSOR or len(shapes) < 4 or len(set(map(len, shapes))) > 1:
            return result
        # A size that each turn changes by the same amount ends at a known one.
        return result.like(
            start + count * (after - before) if size == UNKNOWN and not self._is_inner(after - before) else size
            for size, start, before, after in zip(*shapes, strict=True)
        )

    def _is_inner(self, *sizes: Size) -> bool:
        return any(self._walk.made.get(name, -1) >= self._outer_symbols for name in symbols_of(*sizes))

    def _outside(self, result: ShapeResult) -> ShapeResult:
        """`result` without the symbols that were made in the body, which stand for another size on each turn."""

        def forget(size: Dim) -> Size:
            return UNKNOWN if self._is_inner(size) else size

        return _carried(result).map_sizes(forget)


def _carried(state: ShapeResult) -> ShapeResult:
    """Contents change from turn to turn, and equality does not see them."""
    if state.kind is OnnxKind.OPTIONAL:
        return ShapeResult.optional(_carried(state.element) if state.element else None)
    return ShapeResult.sequence(state.element, state.length) if state.items is not None else state.without_contents()


def _stacked(element: ShapeResult, *lengths: Size, axis: int = 0) -> ShapeResult:
    if element.shape is None:
        return element.like(None)
    axis = positive_axis(axis, element.rank + 1)
    return element.like((*element.shape[:axis], *lengths, *element.shape[axis:]))


@rule("Loop")
def loop(
    limit: ShapeResult | None = None,
    condition: ShapeResult | None = None,
    *states: ShapeResult,
    body: Graph,
    context: Context,
) -> list[ShapeResult]:
    most = None if limit is None or limit.scalar is None else context.clipped(limit.scalar)
    going = ShapeResult.tensor(bool, condition.shape if condition else ())
    if condition and going.static_shape in ((), (1,)):
        going = going.with_values(1)  # The body is entered only while a given condition holds.
    iteration = _Iteration(context, body, states, (ShapeResult.tensor(np.int64, ()), going), first_state=1)
    starts = condition is None or condition.scalar == 1
    never_breaks = condition is None or (starts and iteration.body.outputs[0].scalar == 1)
    count = 0 if condition and condition.scalar == 0 else most if never_breaks else None
    runs = starts and (limit is None or (most is not None and is_nonnegative(most - 1)))
    last, elements = iteration.finish(count, runs=runs)
    if count is None and elements:
        count = context.data_dependent(int(runs), most)
    return [*last, *(_stacked(element, count or 0) for element in elements)]


@rule("Scan", since=9)
def scan(
    *inputs: ShapeResult,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None,
    scan_output_axes: Sequence[int] | None,
    context: Context,
) -> list[ShapeResult]:
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    lengths, pieces = zip(*map(_sliced, scanned, _axes_for(scanned, scan_input_axes)), strict=True)
    length = _common(lengths, context)
    last, elements = _Iteration(context, body, states, after=pieces).finish(length)
    axes = _axes_for(elements, scan_output_axes)
    return [*last, *(_stacked(element, length, axis=axis) for element, axis in zip(elements, axes, strict=True))]


def _axes_for(values: Sequence[ShapeResult], axes: Sequence[int] | None) -> Sequence[int]:
    if axes and len(axes) != len(values):
        raise ValueError(f"{len(values)} scanned values have {len(axes)} axes")
    return axes or [0] * len(values)


def _sliced(x: ShapeResult, axis: int = 0) -> tuple[Size | None, ShapeResult]:
    """The length of an axis, and the tensor without it."""
    if x.shape is None:
        return None, x.like(None)
    axis = positive_axis(axis, x.rank)
    return x.shape[axis], x.like(x.shape[:axis] + x.shape[axis + 1 :])


def _common(sizes: Sequence[Size | None], context: Context) -> Size:
    known = [size for size in sizes if size is not None]
    return context.equal(*known) if known else context.data_dependent()


@rule("Scan", since=8)
def batched_scan(
    lengths: ShapeResult | None, *inputs: ShapeResult, body: Graph, num_scan_inputs: int, context: Context
) -> list[ShapeResult]:
    batches, rows = zip(*map(_sliced, inputs), strict=True)
    longests, pieces = zip(*map(_sliced, rows[-num_scan_inputs:]), strict=True)
    batch, longest = _common(batches, context), _common(longests[:1], context)
    # Rows may have lengths of their own, and there may be no row, so the body is never sure to run.
    last, elements = _Iteration(context, body, rows[:-num_scan_inputs], after=pieces).finish(None)
    return [*(_stacked(state, batch) for state in last), *(_stacked(element, batch, longest) for element in elements)]


@rule("SequenceMap")
def sequence_map(*inputs: ShapeResult, body: Graph, context: Context) -> list[ShapeResult]:
    sequences = [given for given in inputs if given.kind is OnnxKind.SEQUENCE]
    known = [given.length for given in sequences if given.length is not None]
    length = context.equal(*known) if known else None
    items = [(given.element or ShapeResult()) if given.kind is OnnxKind.SEQUENCE else given for given in inputs]
    _, elements = _Iteration(context, body, (), items).finish(length)
    return [ShapeResult.sequence(element, length) for element in elements]
