"""Writes a reduction's accumulators and loops, and reduces one result at a time in vectors along a reduced axis."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from onnxloom.compiler.formulas import neutral, product, typical
from onnxloom.compiler.llvm.values import FLOAT32, FLOAT64, Value, concatenate
from onnxloom.compiler.llvm.writer import Integer, Variable
from onnxloom.compiler.loops.evaluate import Evaluator, Point
from onnxloom.compiler.loops.loop_writer import LoopWriter
from onnxloom.compiler.loops.operations import OPERATIONS
from onnxloom.compiler.loops.splitting import split
from onnxloom.compiler.loops.tiling import LONGEST_BATCH

# One result has this many independent accumulators, unless its term has so many operations that they hide the latency.
_ACCUMULATORS = 4
_LONG_TERM = 16
# The totals of more batches than this are added in float64.
_MOST_NARROW_BATCHES = 64


class InnerLoop(NamedTuple):
    """A reduction's innermost loop, which is left to write. It `is_nested` in loops over other axes of its batch."""

    point: Point
    start: Integer
    length: Integer
    is_nested: bool


class ReductionWriter(LoopWriter):
    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__(evaluator)
        assert self.nest.reduction is not None
        op = self.nest.ops[self.nest.reduction]
        self.kind = op.detail
        self.dtype = op.dtype

    def new_accumulator(self, lanes: int) -> Variable:
        return self.writer.variable(self.writer.constant(neutral(self.kind, self.dtype), self.dtype).splat(lanes))

    def reduce_each(self, point: Point, count: Integer) -> Value:
        """Reduces each of `count` neighbouring results to a vector, then folds those into one with a lane for each."""
        writer = self.writer
        axis, lanes = self.tiling.vector_axis, self.tiling.reduction_lanes
        if axis is None:
            return self._horizontal(self._partial_results(point))
        partials = writer.scratch(self.dtype, lanes * lanes)
        if count != lanes:
            with writer.when(writer.integer(count) < lanes):
                writer.store(writer.constant(0, self.dtype).splat(lanes * lanes), partials)
        with writer.loop(0, count) as lane:
            result = point.at(axis, point.position[axis] + lane)
            writer.store(self._partial_results(result), partials, lane * lanes)
        return self.folded(partials)

    def folded(self, partials: Value) -> Value:
        """A vector with a lane for each vector in `partials`, whose own lanes are combined."""
        lanes = self.tiling.reduction_lanes
        totals = [self.writer.load(partials, self.dtype, lane * lanes, lanes) for lane in range(lanes)]
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        while len(totals) > 1:
            pairs = zip(totals[::2], totals[1::2], strict=True)
            totals = [self._combine(a.shuffle(b, evens), a.shuffle(b, odds)) for a, b in pairs]
        return totals[0]

    @contextmanager
    def outer_loops(
        self, axes: Sequence[int], point: Point, accumulators: Sequence[Variable], step: int = 1
    ) -> Iterator[InnerLoop]:
        """Writes all the loops over `axes` but the innermost, which advances by `step`."""
        with self._batches(axes, point, accumulators, step) as (outer, inner_axes, start, count):
            if len(inner_axes) == 1:
                yield InnerLoop(outer, start, count, is_nested=False)
                return
            first, *middle, last = inner_axes
            with (
                self.writer.loop(start, start + count) as index,
                self.plain_loops(middle, outer.at(first, index)) as inner,
            ):
                yield InnerLoop(inner, 0, self.size(last), is_nested=True)

    @contextmanager
    def _batches(
        self, axes: Sequence[int], point: Point, accumulators: Sequence[Variable], step: int
    ) -> Iterator[tuple[Point, Sequence[int], Integer, Integer]]:
        """Blocked summation, which keeps a long float32 sum accurate: each batch of terms goes to a second sum.

        Gives a point, the `axes` that are left to loop over, and where the first of them starts and how far it goes.
        At the end the accumulators hold the whole sums.
        """
        terms = product(self.nest.sizes[axis] for axis in axes)
        most_terms = LONGEST_BATCH * step
        is_short = isinstance(terms, int) and terms <= most_terms * 3 // 2
        if is_short or (self.kind, self.dtype) != ("add", FLOAT32):
            yield point, axes, 0, self.size(axes[0])
            return
        depth, length = self._batch_loop(axes, step)
        has_few_batches = isinstance(terms, int) and terms <= most_terms * _MOST_NARROW_BATCHES
        dtype = FLOAT32 if has_few_batches else FLOAT64
        writer = self.writer
        lanes = accumulators[0].lanes
        sums = writer.scratch(dtype, len(accumulators) * lanes, in_memory=True)
        end = self.size(axes[depth])

        def if_several() -> AbstractContextManager[None]:
            """A sum of open length is often one batch, as over a short text. The second sum would leave it as it is."""
            return writer.when(end > length) if depth == 0 and isinstance(end, Value) else nullcontext()

        with if_several():
            for number in range(len(accumulators)):
                writer.store(writer.constant(0, dtype).splat(lanes), sums, number * lanes)
        with self.plain_loops(axes[:depth], point) as outer, writer.loop(0, end, length) as start:
            is_even = isinstance(end, int) and end % length == 0
            yield outer, axes[depth:], start, length if is_even else self.at_most(end - start, length)
            with if_several():
                for number, accumulator in enumerate(accumulators):
                    total = writer.load(sums, dtype, number * lanes, lanes) + accumulator.get().cast(dtype)
                    writer.store(total, sums, number * lanes)
                    accumulator.set(0)
        with if_several():
            for number, accumulator in enumerate(accumulators):
                accumulator.set(writer.load(sums, dtype, number * lanes, lanes).cast(self.dtype))

    def _batch_loop(self, axes: Sequence[int], step: int) -> tuple[int, int]:
        """Which of `axes` is split into batches, and its positions in each. A batch takes all of the later axes."""
        most_terms = LONGEST_BATCH * step
        inner_terms = 1
        for depth in reversed(range(len(axes))):
            size = self.nest.sizes[axes[depth]]
            if depth == 0 or not isinstance(size, int) or inner_terms * size > most_terms:
                break
            inner_terms *= size
        length = most_terms // inner_terms
        if isinstance(size, int):
            # Batches of one length, in whole steps.
            unit = step if depth == len(axes) - 1 else 1
            n_batches = max(round(size / length), 1)
            length = -(-size // (n_batches * unit)) * unit
        return depth, length

    def _partial_results(self, result: Point) -> Value:
        """A vector whose lanes, combined, give one result."""
        axis, lanes = self.tiling.reduction_axis, self.tiling.reduction_lanes
        assert axis is not None
        is_unrolled = typical(self.nest.sizes[axis]) >= _ACCUMULATORS * lanes and len(self.nest.body) < _LONG_TERM
        accumulators = [self.new_accumulator(lanes) for _ in range(_ACCUMULATORS if is_unrolled else 1)]
        step = lanes * len(accumulators)
        axes = [*(other for other in self.nest.reduced_axes if other != axis), axis]
        with self.outer_loops(axes, result, accumulators, step) as (outer, start, count, _):
            unrolled, remainder = split(count, step) if is_unrolled else (0, count)
            if is_unrolled:
                with self.writer.loop(start, start + unrolled, step) as index:
                    point = replace(outer, axis=axis, lanes=step, mask=None).in_new_block().at(axis, index)
                    before = concatenate([accumulator.get() for accumulator in accumulators])
                    after = self.evaluator.accumulate(before, point)
                    for number, accumulator in enumerate(accumulators):
                        accumulator.set(after.part(number * lanes, lanes))
            for point, _ in self.vector_loops(outer, axis, start + unrolled, remainder):
                before = accumulators[0].get()
                after = self.evaluator.accumulate(before, point)
                after = after if point.mask is None else point.mask.select(after, before)
                # They take turns as in a whole step, so that zeros of padding after these terms would change no bit.
                rotated = [*(accumulator.get() for accumulator in accumulators[1:]), after]
                for accumulator, value in zip(accumulators, rotated, strict=True):
                    accumulator.set(value)
        totals = [accumulator.get() for accumulator in accumulators]
        # Joining opposite ones gives the same however far they have rotated.
        while (half := len(totals) // 2) > 0:
            totals = [*map(self._combine, totals[:half], totals[half:])]
        return totals[0]

    def _horizontal(self, vector: Value) -> Value:
        while vector.lanes > 1:
            half = vector.lanes // 2
            vector = self._combine(vector.part(0, half), vector.part(half, half))
        return vector

    def _combine(self, a: Value, b: Value) -> Value:
        return OPERATIONS[self.kind](a, b)
