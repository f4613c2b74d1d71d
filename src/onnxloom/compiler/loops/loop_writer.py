"""Writes plain and vectorized loops over a nest's axes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from onnxloom.compiler.llvm.values import INT32, Value
from onnxloom.compiler.llvm.writer import Integer
from onnxloom.compiler.loops.evaluate import Evaluator, Point
from onnxloom.compiler.loops.splitting import split


class LoopWriter:
    """A method that yields several times has the caller write a body for each: for a main loop and its remainder."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator
        self.nest = evaluator.nest
        self.tiling = evaluator.tiling
        self.writer = evaluator.writer

    def size(self, axis: int | None) -> Integer:
        return 1 if axis is None else self.evaluator.size(self.nest.sizes[axis])

    @contextmanager
    def plain_loops(self, axes: Iterable[int], point: Point) -> Iterator[Point]:
        with ExitStack() as stack:
            for axis in axes:
                index = stack.enter_context(self.writer.loop(0, self.size(axis)))
                point = point.at(axis, index)
            yield point.in_new_block()

    def vector_loops(
        self, point: Point, axis: int | None, start: Integer, count: Integer, interleave: int = 1
    ) -> Iterator[tuple[Point, Integer]]:
        """Loops over `count` positions from `start` on, `interleave` vectors at a time.

        It yields for the full vectors and for the masked remainder, each time with the number of active lanes.
        """
        is_reduced = axis is not None and axis == self.tiling.reduction_axis
        lanes = interleave * (self.tiling.reduction_lanes if is_reduced else self.tiling.lanes)
        point = replace(point, axis=axis, lanes=lanes, mask=None, active_lanes=None)
        full, remainder = split(count, lanes)
        if full != 0:
            loop = nullcontext(start) if full == lanes else self.writer.loop(start, start + full, lanes)
            with loop as index:
                yield point.at(axis, index).in_new_block(), lanes
        if remainder != 0:
            with self.writer.when(self.writer.integer(remainder) > 0):
                active_lanes = remainder if isinstance(remainder, int) else None
                last = replace(point, mask=self.lane_mask(remainder, lanes), active_lanes=active_lanes)
                yield last.at(axis, start + full).in_new_block(), remainder

    def ranges(self, size: Integer, length: int) -> Iterator[tuple[Integer, Integer]]:
        """Loops over `size` in ranges, and gives where each starts and its length. The last may be shorter."""
        if isinstance(size, Value) and length > 1:
            with self.writer.loop(0, size, length) as first:
                yield first, self.at_most(size - first, length)
            return
        full, remainder = split(size, length)
        if full != 0:
            with self.writer.loop(0, full, length) as first:
                yield first, length
        if remainder != 0:
            yield full, remainder

    def at_most(self, count: Integer, limit: Integer) -> Value:
        return self.writer.integer(count).intrinsic("smin", limit)

    def lane_mask(self, count: Integer, lanes: int) -> Value:
        """Holds for the first `count` lanes."""
        return self.writer.vector(range(lanes), INT32) < self.writer.integer(count).cast(INT32)
