"""Writes the loops of a reduction: those that all kinds share, and those along one row at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from onnxloom.compiler.formulas import neutral, product, typical
from onnxloom.compiler.llvm.values import FLOAT32, FLOAT64, INT32, Value, concatenate
from onnxloom.compiler.llvm.writer import Integer, Variable
from onnxloom.compiler.loops.evaluate import Evaluator, Place
from onnxloom.compiler.loops.operations import OPERATIONS
from onnxloom.compiler.loops.tiling import LONGEST_BATCH

# Sums of one row that run side by side, to hide latency, where a term has fewer operations than the second number.
_CHAINS, _MOST_CHAINED = 4, 16
# The totals of more batches than this are added in float64.
_MOST_NARROW_BATCHES = 64


def divided(size: Integer, piece: int) -> tuple[Integer, Integer]:
    """How much of `size` whole pieces cover, and the rest."""
    if piece == 1:
        return size, 0
    rest = size % piece if isinstance(size, int) else size.binary("rem", piece)
    return size - rest, rest


class Sums:
    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator, self.tiling = evaluator, evaluator.tiling
        self.nest, self.writer = evaluator.nest, evaluator.writer
        reduction = self.nest.ops[-1 if self.nest.reduction is None else self.nest.reduction]
        self.kind, self.dtype = reduction.detail, reduction.dtype

    def size(self, axis: int | None) -> Integer:
        return 1 if axis is None else self.evaluator.size(self.nest.sizes[axis])

    @contextmanager
    def plain_loops(self, axes: Iterable[int], place: Place) -> Iterator[Place]:
        with ExitStack() as stack:
            for axis in axes:
                place = place.at(axis, stack.enter_context(self.writer.loop(0, self.size(axis))))
            yield place.in_new_block()

    def vectors(
        self, place: Place, axis: int | None, start: Integer, count: Integer, together: int = 1
    ) -> Iterator[tuple[Place, Integer]]:
        """Writes loops over `count` positions from `start` on, around what the caller writes for each place.

        It yields once for the whole vectors and once for the masked rest, each time with the number of real lanes.
        Several vectors taken `together` hide one another's latency.
        """
        lanes = self.tiling.along_lanes if axis is not None and axis == self.tiling.along else self.tiling.lanes
        lanes *= together
        place, (whole, rest) = replace(place, axis=axis, lanes=lanes, mask=None, real_lanes=None), divided(count, lanes)
        if whole != 0:
            with nullcontext(start) if whole == lanes else self.writer.loop(start, start + whole, lanes) as index:
                yield place.at(axis, index).in_new_block(), lanes
        if rest != 0:
            with self.writer.when(self.writer.integer(rest) > 0):
                known = rest if isinstance(rest, int) else None
                last = replace(place, mask=self.first_lanes(rest, lanes), real_lanes=known)
                yield last.at(axis, start + whole).in_new_block(), rest

    def stretches(self, size: Integer, piece: int) -> Iterator[tuple[Integer, Integer]]:
        """Writes loops over `size` in pieces, and gives where each starts and its length. The last may be shorter."""
        whole, rest = divided(size, piece) if isinstance(size, int) or piece == 1 else (size, None)
        if whole != 0:
            with self.writer.loop(0, whole, piece) as first:
                yield first, piece if rest is not None else self.writer.integer(size - first).intrinsic("smin", piece)
        if rest:
            yield whole, rest

    def first_lanes(self, count: Integer, lanes: int) -> Value:
        return self.writer.vector(range(lanes), INT32) < self.writer.integer(count).cast(INT32)

    def new_total(self, lanes: int) -> Variable:
        return self.writer.variable(self.writer.constant(neutral(self.kind, self.dtype), self.dtype).splat(lanes))

    def _join(self, a: Value, b: Value) -> Value:
        return OPERATIONS[self.kind](a, b)

    def row_totals(self, place: Place, count: Integer) -> Value:
        """Sums each of `count` neighbours as a vector, then folds those vectors into one with a lane for each."""
        writer, lanes = self.writer, self.tiling.along_lanes
        if (axis := self.tiling.vector_axis) is None:
            total = self._partial_sums(place)
            while total.lanes > 1:
                half = total.lanes // 2
                total = self._join(total.shuffle(total, range(half)), total.shuffle(total, range(half, 2 * half)))
            return total
        partials = writer.scratch(self.dtype, lanes * lanes)
        if count != lanes:
            with writer.when(writer.integer(count) < lanes):
                writer.store(writer.constant(0, self.dtype).splat(lanes * lanes), partials)
        with writer.loop(0, count) as lane:
            row = place.at(axis, place.position[axis] + lane)
            writer.store(self._partial_sums(row), partials, lane * lanes)
        totals = [writer.load(partials, self.dtype, lane * lanes, lanes) for lane in range(lanes)]
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        while len(totals) > 1:
            pairs = zip(totals[::2], totals[1::2], strict=True)
            totals = [self._join(a.shuffle(b, evens), a.shuffle(b, odds)) for a, b in pairs]
        return totals[0]

    @contextmanager
    def batches(
        self, axes: Sequence[int], place: Place, totals: Sequence[Variable], step: int = 1
    ) -> Iterator[tuple[Place, Sequence[int], Integer, Integer]]:
        """Keeps a long float32 sum accurate. Each total takes a batch of terms, and is then moved to a second sum.

        Gives a place, the `axes` that are left to loop over, and where the first of them starts and how far it goes.
        The last axis advances by `step`. At the end the totals hold the whole sums.
        """
        sizes = [self.nest.sizes[axis] for axis in axes]
        terms, most = product(sizes), LONGEST_BATCH * step
        if (self.kind, self.dtype) != ("add", FLOAT32) or (isinstance(terms, int) and terms <= most * 3 // 2):
            yield place, axes, 0, self.size(axes[0])
            return
        cut, inner = len(axes) - 1, 1
        while isinstance(size := sizes[cut], int) and cut and inner * size <= most:
            cut, inner = cut - 1, inner * size
        piece = most // inner
        if isinstance(size, int):
            unit = step if cut == len(axes) - 1 else 1
            piece = -(-size // (max(round(size / piece), 1) * unit)) * unit
        wide = FLOAT32 if isinstance(terms, int) and terms <= most * _MOST_NARROW_BATCHES else FLOAT64
        writer, lanes = self.writer, totals[0].lanes
        sums = writer.scratch(wide, len(totals) * lanes, in_memory=True)
        for number in range(len(totals)):
            writer.store(writer.constant(0, wide).splat(lanes), sums, number * lanes)
        with self.plain_loops(axes[:cut], place) as outer, writer.loop(0, end := self.size(axes[cut]), piece) as start:
            is_even = isinstance(end, int) and end % piece == 0
            yield outer, axes[cut:], start, piece if is_even else writer.integer(end - start).intrinsic("smin", piece)
            for number, total in enumerate(totals):
                writer.store(
                    writer.load(sums, wide, number * lanes, lanes) + total.get().cast(wide), sums, number * lanes
                )
                total.set(0)
        for number, total in enumerate(totals):
            total.set(writer.load(sums, wide, number * lanes, lanes).cast(self.dtype))

    def _partial_sums(self, row: Place) -> Value:
        along, lanes = self.tiling.along, self.tiling.along_lanes
        assert along is not None
        unrolled = typical(self.nest.sizes[along]) >= _CHAINS * lanes and len(self.nest.body) < _MOST_CHAINED
        totals = [self.new_total(lanes) for _ in range(_CHAINS if unrolled else 1)]
        order, step = [*(axis for axis in self.nest.reduced_axes if axis != along), along], lanes * len(totals)
        with self.batches(order, row, totals, step) as (outer, axes, start, count), ExitStack() as stack:
            if len(axes) > 1:
                outer = outer.at(axes[0], stack.enter_context(self.writer.loop(start, start + count)))
                outer, start, count = stack.enter_context(self.plain_loops(axes[1:-1], outer)), 0, self.size(along)
            whole, rest = divided(count, step) if unrolled else (0, count)
            if unrolled:
                with self.writer.loop(start, start + whole, step) as index:
                    place = replace(outer, axis=along, lanes=step, mask=None).in_new_block().at(along, index)
                    joined = self.evaluator.joined(concatenate([total.get() for total in totals]), place)
                    for chain, total in enumerate(totals):
                        total.set(joined.part(chain * lanes, lanes))
            for place, _ in self.vectors(outer, along, start + whole, rest):
                before = totals[0].get()
                after = self.evaluator.joined(before, place)
                totals[0].set(after if place.mask is None else place.mask.select(after, before))
        result = totals[0].get()
        for total in totals[1:]:
            result = self._join(result, total.get())
        return result
