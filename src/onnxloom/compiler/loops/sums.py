"""Writes the loops of a reduction: along one row at a time, or across a tile of rows and columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import reduce
from itertools import product as product_of
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.formulas import neutral, product, typical
from onnxloom.compiler.llvm.values import BOOL, FLOAT32, FLOAT64, INT32, INT64, Value, chained
from onnxloom.compiler.llvm.writer import Integer, Variable
from onnxloom.compiler.loops.evaluate import Evaluator, Place
from onnxloom.compiler.loops.operations import OPERATIONS
from onnxloom.compiler.loops.tiling import LONGEST_BATCH
from onnxloom.dims import exact_quotient

_UNSIGNED = np.dtype(np.uint64)
# Sums of one row that run side by side, to hide latency, where a term has fewer operations than the second number.
_CHAINS, _MOST_CHAINED = 4, 16
# The totals of more batches than this are added in float64.
_MOST_NARROW_BATCHES = 64


class Ahead(NamedTuple):
    """Memory to fetch while a tile is summed, `step` bytes further for each term."""

    start: Value
    step: Value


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
                last = replace(place, mask=self.first_lanes(rest, lanes), real_lanes=rest if isinstance(rest, int) else None)
                yield last.at(axis, start + whole).in_new_block(), rest

    def first_lanes(self, count: Integer, lanes: int) -> Value:
        return self.writer.vector(range(lanes), INT32) < self.writer.integer(count).cast(INT32)

    def _new_total(self, lanes: int) -> Variable:
        return self.writer.variable(self.writer.constant(neutral(self.kind, self.dtype), self.dtype).spread(lanes))

    def _join(self, a: Value, b: Value) -> Value:
        return OPERATIONS[self.kind](a, b)

    def row_totals(self, place: Place, count: Integer) -> Value:
        """Sums each of `count` neighbours as a vector, then folds those vectors into one with a lane for each."""
        writer, lanes = self.writer, self.tiling.along_lanes
        if place.axis is None:
            total = self._partial_sums(place)
            while total.lanes > 1:
                half = total.lanes // 2
                total = self._join(total.shuffle(total, range(half)), total.shuffle(total, range(half, 2 * half)))
            return total
        partials = writer.scratch(self.dtype, lanes * lanes)
        if place.mask is not None:
            writer.store(writer.constant(0, self.dtype).spread(lanes * lanes), partials)
        with writer.loop(0, count) as lane:
            row = place.at(place.axis, place.position[place.axis] + lane)
            writer.store(self._partial_sums(row), partials, lane * lanes)
        totals = [writer.load(partials, self.dtype, lane * lanes, lanes) for lane in range(lanes)]
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        while len(totals) > 1:
            pairs = zip(totals[::2], totals[1::2], strict=True)
            totals = [self._join(a.shuffle(b, evens), a.shuffle(b, odds)) for a, b in pairs]
        return totals[0]

    @contextmanager
    def _batches(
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
            writer.store(writer.constant(0, wide).spread(lanes), sums, number * lanes)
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
        totals = [self._new_total(lanes) for _ in range(_CHAINS if unrolled else 1)]
        order, step = [*(axis for axis in self.nest.reduced_axes if axis != along), along], lanes * len(totals)
        with self._batches(order, row, totals, step) as (outer, axes, start, count), ExitStack() as stack:
            if len(axes) > 1:
                outer = outer.at(axes[0], stack.enter_context(self.writer.loop(start, start + count)))
                outer, start, count = stack.enter_context(self.plain_loops(axes[1:-1], outer)), 0, self.size(along)
            whole, rest = divided(count, step) if unrolled else (0, count)
            if unrolled:
                with self.writer.loop(start, start + whole, step) as index:
                    place = replace(outer, axis=along, lanes=step, mask=None).in_new_block().at(along, index)
                    joined = self.evaluator.joined(chained([total.get() for total in totals]), place)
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

    def _columns(self, corner: Place, columns: Integer) -> list[tuple[int, Place]]:
        """The offset of each vector of a tile's row, and its place but for the rows and the terms."""
        lanes, axis, width, made = self.tiling.lanes, self.tiling.vector_axis, self.tiling.panel_width, []
        offsets, corner = range(0, columns if isinstance(columns, int) else 1, lanes), replace(corner, axis=axis)
        starts = [corner.tile_start + offset for offset in range(0, offsets.stop, width)]
        for offset in offsets:
            is_ragged = offset == offsets[-1] and (not isinstance(columns, int) or columns % lanes)
            mask = self.first_lanes(columns - offset, lanes) if is_ragged else None
            place = replace(corner, lanes=lanes, mask=mask, tile_start=starts[offset // width], in_panel=offset % width)
            made.append((offset, place.at(axis, corner.tile_start + offset)))
        return made

    def stage(self, corner: Place, columns: Integer, panel: Value) -> None:
        """Computes what all the rows share of each term, for one tile of columns."""
        assert self.tiling.staged is not None
        vectors = self._columns(corner, columns)
        with self.plain_loops(self.nest.reduced_axes, corner) as step:
            for _, column in vectors:
                place = self._cell(step, column)
                value = self.evaluator.value(self.tiling.staged, place).spread(self.tiling.lanes)
                self.writer.store(value, panel, self.evaluator.place_in_panel(place))

    def _cell(self, step: Place, column: Place) -> Place:
        reduced = {axis: step.position[axis] for axis in self.nest.reduced_axes}
        return replace(column, position={**column.position, **reduced}, known=step.known)

    def n_rows(self) -> Integer:
        return product(map(self.size, self.tiling.row_axes))  # type: ignore[arg-type, return-value]

    def row_at(self, number: Integer) -> dict[int, Integer]:
        """The position of a row on each of the axes that rows run along."""
        position = {}
        for axis in reversed(self.tiling.row_axes[1:]):
            whole, size = (
                self.writer.integer(number).cast(_UNSIGNED),
                self.writer.integer(self.size(axis)).cast(_UNSIGNED),
            )
            number, position[axis] = (whole / size).cast(INT64), whole.binary("rem", size).cast(INT64)
        return {**dict.fromkeys(self.tiling.row_axes[:1], number), **position}

    def row_after(self, row: Mapping[int, Integer], step: Integer = 1) -> dict[int, Integer]:
        """`step` is 0 or 1."""
        position = {}
        for axis in reversed(self.tiling.row_axes[1:]):
            wraps = (moved := self.writer.integer(row[axis]) + step).binary("eq", self.size(axis))
            step, position[axis] = wraps.cast(INT64), wraps.select(0, moved)
        return {**{axis: row[axis] + step for axis in self.tiling.row_axes[:1]}, **position}

    def tile(
        self, corner: Place, rows: int, columns: Integer, target: Value, ahead: Ahead | None, real_rows: Value | None
    ) -> None:
        """Sums `rows` by `columns` results at once, in registers, and stores them as rows of a whole tile's width.

        If there are only `real_rows`, the last stands in for the others.
        """
        row_indices = [{axis: corner.position[axis] for axis in self.tiling.row_axes}]
        for number in range(1, rows):
            row_indices.append(
                self.row_after(row_indices[-1], 1 if real_rows is None else (real_rows > number).cast(INT64))
            )
        if self.tiling.sliding is not None and real_rows is None:
            self._sum_sliding(corner, row_indices, columns, target)
            return
        if self.nest.risk is None:
            self._sum_cells(corner, row_indices, columns, target, ahead)
            return
        vectors = self._columns(corner.in_new_block(), columns)
        risks = {self.evaluator.value(self.nest.risk, at.at_all(row)): None for _, at in vectors for row in row_indices}
        is_risky = reduce(Value.__or__, risks).cast(BOOL).any()
        for is_safe, condition in ((True, ~is_risky), (False, is_risky)):
            with self.writer.when(condition):
                self._sum_cells(replace(corner, is_safe=is_safe), row_indices, columns, target, ahead)

    def _sum_cells(
        self, corner: Place, row_indices: list[dict[int, Integer]], columns: Integer, target: Value, ahead: Ahead | None
    ) -> None:
        tiling, writer, vectors, rows = self.tiling, self.writer, self._columns(corner, columns), len(row_indices)
        totals = [[self._new_total(tiling.lanes) for _ in vectors] for _ in row_indices]
        fetched = writer.variable(writer.integer(0))

        def add_terms(step: Place) -> None:
            for row, row_totals in zip(row_indices, totals, strict=True):
                for (_, column), total in zip(vectors, row_totals, strict=True):
                    total.set(self.evaluator.joined(total.get(), self._cell(step, column).at_all(row)))
            if rows == 1 and tiling.streamed is not None:
                for _, column in vectors[:: tiling.panel_width // tiling.lanes]:
                    self.evaluator.fetch_ahead(tiling.streamed, self._cell(step, column))

        every, last = [total for own in totals for total in own], self.nest.reduced_axes[-1]
        with self._batches(self.nest.reduced_axes, corner, every) as (outer, axes, start, count), ExitStack() as stack:
            if len(axes) > 1:
                outer = outer.at(axes[0], stack.enter_context(writer.loop(start, start + count)))
                outer, start, count = stack.enter_context(self.plain_loops(axes[1:-1], outer)), 0, self.size(last)
            is_even = rows == tiling.rows and isinstance(count, int) and count % tiling.unrolled == 0
            is_common = columns == tiling.lanes * tiling.vectors and (corner.is_safe or self.nest.risk is None)
            together = tiling.unrolled if is_even and is_common else 1
            with writer.loop(start, start + count, together) as index:
                if ahead is not None:
                    writer.prefetch(ahead.start, BOOL, fetched.get())
                    fetched.set(fetched.get() + ahead.step * together)
                for offset in range(together):
                    add_terms(outer.at(last, index + offset).in_new_block())
        self._spill(totals, target)

    def _sum_sliding(
        self, corner: Place, row_indices: list[dict[int, Integer]], columns: Integer, target: Value
    ) -> None:
        """Loads each vector once for all the rows that need it. Each row still adds its terms in order."""
        nest, number, vectors = self.nest, self.tiling.sliding, self._columns(corner, columns)
        assert number is not None and self.tiling.row_axis is not None
        (*axes, last), address = nest.reduced_axes, nest.ops[number].address
        assert address is not None
        stride = typical(exact_quotient(address.strides[self.tiling.row_axis], address.strides[last]))
        totals = [[self._new_total(self.tiling.lanes) for _ in vectors] for _ in row_indices]
        cells = product_of(range(len(row_indices)), range(typical(nest.sizes[last])), range(len(vectors)))
        with self.plain_loops(axes, corner) as step:
            loaded: dict[tuple[int, int], Value] = {}
            for row, tap, vector in sorted(cells, key=lambda cell: cell[0] * stride + cell[1]):
                place = self._cell(step.at(last, tap), vectors[vector][1]).at_all(row_indices[row])
                if (key := (row * stride + tap, vector)) not in loaded:
                    loaded[key] = self.evaluator.value(number, place)
                self.evaluator.assume(number, place, loaded[key])
                totals[row][vector].set(self.evaluator.joined(totals[row][vector].get(), place))
        self._spill(totals, target)

    def _spill(self, totals: list[list[Variable]], target: Value) -> None:
        for row, row_totals in enumerate(totals):
            for vector, total in enumerate(row_totals):
                self.writer.store(total.get(), target, (row * self.tiling.vectors + vector) * self.tiling.lanes)
