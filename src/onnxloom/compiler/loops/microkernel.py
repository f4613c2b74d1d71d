"""Writes the microkernel: the reduction of one tile of rows and columns, whose accumulators stay in registers."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import reduce
from typing import NamedTuple, TypeAlias

from onnxloom.compiler.formulas import product, typical
from onnxloom.compiler.llvm.values import BOOL, FLOAT32, INT32, INT64, UINT64, Value
from onnxloom.compiler.llvm.writer import Integer, Variable
from onnxloom.compiler.loops.evaluate import ROW, Point
from onnxloom.compiler.loops.reduction import ReductionWriter
from onnxloom.compiler.loops.transpose import transposed
from onnxloom.compiler.targets.instructions import pinned
from onnxloom.dims import exact_quotient
from onnxloom.executable.arenas import CACHE_LINE

# A row's position on each of the axes that rows run along.
RowPosition: TypeAlias = dict[int, Integer]


class Prefetch(NamedTuple):
    """Memory to fetch while a tile is summed, `step` bytes further for each term."""

    start: Value
    step: Value


class _RegisterTile(NamedTuple):
    """It has an accumulator for each row and vector."""

    corner: Point
    rows: list[RowPosition]
    vectors: list[Point]
    accumulators: list[list[Variable]]


class Microkernel(ReductionWriter):
    """A `corner` is the point of a tile's first row and column."""

    def n_rows(self) -> Integer:
        return product(map(self.size, self.tiling.row_axes))  # type: ignore[arg-type, return-value]

    def row_at(self, number: Integer) -> RowPosition:
        """Delinearizes the number of a row."""
        row_axes = self.tiling.row_axes
        position = {ROW: number} if self.tiling.collapsed_axes else {}
        for axis in reversed(row_axes[1:]):
            dividend = self.writer.integer(number).cast(UINT64)
            size = self.writer.integer(self.size(axis)).cast(UINT64)
            number = (dividend / size).cast(INT64)
            position[axis] = dividend.binary("rem", size).cast(INT64)
        return {row_axes[0]: number, **position} if row_axes else position

    def row_after(self, row: Mapping[int, Integer], step: Integer = 1) -> RowPosition:
        """Advances a row by 0 or 1, carrying from axis to axis."""
        row_axes = self.tiling.row_axes
        position = {ROW: row[ROW] + step} if self.tiling.collapsed_axes else {}
        for axis in reversed(row_axes[1:]):
            advanced = self.writer.integer(row[axis]) + step
            wraps = advanced.binary("eq", self.size(axis))
            step = wraps.cast(INT64)
            position[axis] = wraps.select(0, advanced)
        return {row_axes[0]: row[row_axes[0]] + step, **position} if row_axes else position

    def precompute_panel(self, corner: Point, columns: Integer, panel: Value) -> None:
        """Stores the tiling's `precomputed_op` for each term of one tile of columns."""
        assert self.tiling.precomputed_op is not None
        vectors = self._vectors(corner, columns)
        if self.tiling.fed_load is not None and self.fed_strides()[0] != 1:
            self._precompute_transposing(vectors, columns, panel)
            return
        with self.plain_loops(self.nest.reduced_axes, corner) as term:
            for vector in vectors:
                point = self._at_term(vector, term)
                value = self.evaluator.value(self.tiling.precomputed_op, point).splat(self.tiling.lanes)
                self.writer.store(value, panel, self.evaluator.index_in_panel(point))

    def fed_strides(self) -> tuple[int, int]:
        """Those of the `fed_load`, from column to column and from term to term."""
        assert self.tiling.fed_load is not None and self.tiling.vector_axis is not None
        address = self.nest.ops[self.tiling.fed_load].address
        assert address is not None
        return typical(address.strides[self.tiling.vector_axis]), typical(address.strides[-1])

    def _precompute_transposing(self, vectors: list[Point], columns: Integer, panel: Value) -> None:
        """Reads along the terms, a square at a time. The last square may overlap the one before it."""
        number, axis, lanes = self.tiling.precomputed_op, self.tiling.vector_axis, self.tiling.lanes
        assert number is not None and axis is not None and isinstance(columns, int)
        along, terms = self.nest.n_outer, typical(self.nest.sizes[-1])
        with self.writer.loop(0, terms, lanes) as index:
            first = self.at_most(index, terms - lanes)
            for place, vector in enumerate(vectors):
                start = replace(vector, axis=along, mask=None).at(along, first)
                # The last column is repeated for those beyond it.
                offsets = (min(lane, columns - 1 - place * lanes) for lane in range(lanes))
                sources = (start.at(axis, vector.position[axis] + offset).in_new_block() for offset in offsets)
                square = transposed([self.evaluator.value(number, source) for source in sources])
                for term, value in enumerate(square):
                    self.writer.store(value, panel, self.evaluator.index_in_panel(vector.at(along, first + term)))

    def prefetch_epilogue(self, corner: Point, columns: int) -> None:
        """Asks for the lines that a tile's epilogue will read and write. No hardware follows them from row to row."""
        nest, axis = self.nest, self.tiling.vector_axis
        assert axis is not None
        with self._each_row(corner, self.tiling.rows) as (_, row):
            for op in nest.epilogue:
                is_by_row = nest.varies_along(op, self.tiling.row_axis)
                if op.address is None or op.name == "index" or op.address.indirect or op.address.panel:
                    continue
                if is_by_row and op.address.strides[axis] == 1:
                    start = self.evaluator.pointer_to(nest.ops.index(op), row)
                    for column in range(0, columns, CACHE_LINE // op.dtype.itemsize):
                        self.writer.prefetch(start, op.dtype, column)

    def may_saturate(self, corner: Point, rows: int, columns: Integer) -> Value:
        """Whether the nest's `saturation_flag` is set for any result of this tile."""
        flag = self.nest.saturation_flag
        assert flag is not None
        cells = itertools.product(self._vectors(corner.in_new_block(), columns), self._rows(corner, rows))
        flags = dict.fromkeys(self.evaluator.value(flag, vector.at_all(row)) for vector, row in cells)
        return reduce(Value.__or__, flags).cast(BOOL).any()

    def write(
        self,
        corner: Point,
        rows: int,
        columns: Integer,
        target: Value,
        prefetch: Prefetch | None,
        active_rows: Value | None,
    ) -> None:
        """Reduces `rows` by `columns` results, and stores them in `target` as rows of a full tile's width.

        If there are only `active_rows`, the last is repeated for the others.
        """
        positions = self._rows(corner, rows, active_rows)
        vectors = self._vectors(corner, columns)
        accumulators = [[self.new_accumulator(self.tiling.lanes) for _ in vectors] for _ in positions]
        tile = _RegisterTile(corner, positions, vectors, accumulators)
        if self.nest.has_looped_blocks:
            self._sum_looped_blocks(tile, columns, prefetch, target)
            return
        if self.nest.block_sum is not None:
            self._accumulate_blocks(tile, prefetch)
        elif self.tiling.sliding_load is not None and active_rows is None:
            self._accumulate_sliding(tile, self.tiling.sliding_load)
        else:
            self._accumulate(tile, columns, prefetch)
        for row, row_accumulators in enumerate(accumulators):
            for vector, accumulator in enumerate(row_accumulators):
                self.writer.store(accumulator.get(), target, (row * self.tiling.vectors + vector) * self.tiling.lanes)

    def needs_fallback(self, point: Point, first_row: Integer, stop: Integer) -> Value:
        """Whether the nest's `fallback` counts for any of these rows."""
        assert self.nest.fallback is not None
        found = self.writer.variable(self.writer.constant(0, BOOL))
        with self._each_row(point.at_all(self.row_at(first_row)), stop - first_row) as (_, row):
            found.set(found.get() | self.evaluator.value(self.nest.fallback.args[1], row))
        return found.get()

    @contextmanager
    def _each_row(self, corner: Point, rows: Integer) -> Iterator[tuple[Integer, Point]]:
        """A loop over so many rows from the corner's on. It gives each one's number and point."""
        writer = self.writer
        next_row = {axis: writer.variable(writer.integer(index)) for axis, index in self._rows(corner, 1)[0].items()}
        with writer.loop(0, rows) as number:
            position: RowPosition = {axis: index.get() for axis, index in next_row.items()}
            yield number, corner.at_all(position).in_new_block()
            for axis, index in self.row_after(position).items():
                next_row[axis].set(index)

    def write_fallback(self, corner: Point, rows: Integer, columns: Integer, target: Value) -> None:
        """Replaces what `write` left in `target`, in the rows for which the nest's `fallback` counts."""
        assert self.nest.fallback is not None
        _, condition, term, *picks = self.nest.fallback.args
        writer, tiling = self.writer, self.tiling
        with (
            self._each_row(corner, rows) as (number, row),
            writer.when(self.evaluator.value(condition, row)),
            writer.loop(0, columns, tiling.lanes) as offset,
        ):
            column = writer.integer(offset + corner.tile_start)
            in_panel = column.binary("rem", tiling.panel_width)
            vector = replace(
                row.at(tiling.vector_axis, column),
                axis=tiling.vector_axis,
                lanes=tiling.lanes,
                mask=self.lane_mask(columns - offset, tiling.lanes),
                tile_start=column - in_panel,
                panel_offset=in_panel,
            )
            sums = writer.variable(writer.constant(0, FLOAT32).splat(tiling.lanes))
            with self.plain_loops(self.nest.reduced_axes, vector) as point:
                sums.set(sums.get() + self.evaluator.value(term, point))
            index = number * (tiling.lanes * tiling.vectors) + offset
            total = sums.get()
            for pick in picks:
                is_picked = self.evaluator.value(pick, vector.in_new_block())
                total = is_picked.select(total, writer.load(target, self.dtype, index, tiling.lanes))
            writer.store(total, target, index)

    def _rows(self, corner: Point, rows: int, active_rows: Value | None = None) -> list[RowPosition]:
        found = [{axis: corner.position[axis] for axis in (*self.tiling.row_axes, ROW) if axis in corner.position}]
        for number in range(1, rows):
            step = 1 if active_rows is None else (active_rows > number).cast(INT64)
            found.append(self.row_after(found[-1], step))
        return found

    def _vectors(self, corner: Point, columns: Integer) -> list[Point]:
        """The point of each vector in a tile's row. A number of columns that is not constant fits one vector."""
        axis = self.tiling.vector_axis
        lanes = self.tiling.lanes
        width = self.tiling.panel_width
        stop = columns if isinstance(columns, int) else 1
        panel_starts = [corner.tile_start + offset for offset in range(0, stop, width)]
        vectors = []
        for offset in range(0, stop, lanes):
            is_partial = not isinstance(columns, int) or offset + lanes > columns
            vector = replace(
                corner,
                axis=axis,
                lanes=lanes,
                mask=self.lane_mask(columns - offset, lanes) if is_partial else None,
                tile_start=panel_starts[offset // width],
                panel_offset=offset % width,
            )
            vectors.append(vector.at(axis, corner.tile_start + offset))
        return vectors

    def _at_term(self, vector: Point, term: Point) -> Point:
        """`vector`, at the position of `term` on the reduced axes and in its basic block."""
        position = {**vector.position, **{axis: term.position[axis] for axis in self.nest.reduced_axes}}
        return replace(vector, position=position, known=term.known, condition_holds=term.condition_holds)

    def _accumulate(self, tile: _RegisterTile, columns: Integer, prefetch: Prefetch | None) -> None:
        writer, axes = self.writer, self.nest.reduced_axes
        accumulators = [accumulator for row in tile.accumulators for accumulator in row]
        prefetched_bytes = writer.variable(writer.integer(0))
        with (
            self.outer_loops(axes, tile.corner, accumulators) as inner,
            self._if_condition_holds(inner.point) if inner.is_nested else nullcontext(inner.point) as outer,
        ):
            unroll = self._unroll_factor(tile, columns, inner.length)
            with writer.loop(inner.start, inner.start + inner.length, unroll) as index:
                if prefetch is not None:
                    writer.prefetch(prefetch.start, BOOL, prefetched_bytes.get())
                    prefetched_bytes.set(prefetched_bytes.get() + prefetch.step * unroll)
                for offset in range(unroll):
                    self._add_term(tile, outer.at(axes[-1], index + offset).in_new_block())
                    if unroll > 1 and self.dtype.kind == "i":
                        for accumulator in accumulators:
                            accumulator.set(pinned(accumulator.get()))

    def _unroll_factor(self, tile: _RegisterTile, columns: Integer, terms: Integer) -> int:
        """Only the common case is unrolled: a full tile, on the quick path, with no terms left over."""
        tiling = self.tiling
        is_full = len(tile.rows) == tiling.rows and columns == tiling.lanes * tiling.vectors
        is_quick = tile.corner.cannot_saturate or self.nest.saturation_flag is None
        is_even = isinstance(terms, int) and terms % tiling.unroll == 0
        return tiling.unroll if is_full and is_quick and is_even else 1

    def _add_term(self, tile: _RegisterTile, term: Point) -> None:
        for row, accumulators in zip(tile.rows, tile.accumulators, strict=True):
            for vector, accumulator in zip(tile.vectors, accumulators, strict=True):
                point = self._at_term(vector, term).at_all(row)
                accumulator.set(self.evaluator.accumulate(accumulator.get(), point))
        self._prefetch_for_one_row(tile, self.tiling.prefetched_load, term)

    def _prefetch_for_one_row(self, tile: _RegisterTile, load: int | None, term: Point) -> None:
        tiling = self.tiling
        if len(tile.rows) == 1 and load is not None:
            for vector in tile.vectors[:: tiling.panel_width // tiling.lanes]:
                self.evaluator.prefetch(load, self._at_term(vector, term))

    def _accumulate_blocks(self, tile: _RegisterTile, prefetch: Prefetch | None) -> None:
        """Each block is unrolled. Its integer sums take the registers, and then join totals that lie in memory."""
        nest, writer, evaluator = self.nest, self.writer, self.evaluator
        axes = nest.block_axes
        cells = list(itertools.product(tile.rows, tile.vectors))
        accumulators = [accumulator for row in tile.accumulators for accumulator in row]
        lanes = self.tiling.lanes
        totals = writer.scratch(self.dtype, len(cells) * lanes, in_memory=len(tile.rows) > 1)
        for cell, accumulator in enumerate(accumulators):
            writer.store(accumulator.get(), totals, cell * lanes)
        prefetched_bytes = writer.variable(writer.integer(0))
        sizes = [typical(nest.sizes[axis]) for axis in axes]
        packed = (number for number, op in enumerate(nest.ops) if op.address and op.address.panel)
        per_block = [number for number in packed if self.tiling.prefetched_load not in (None, number)]
        with self.plain_loops((axis for axis in nest.reduced_axes if axis not in axes), tile.corner) as block:
            for load in per_block:
                self._prefetch_for_one_row(tile, load, block.at_all(dict.fromkeys(axes, 0)))
            sums: list[Value | None] = [None] * len(cells)
            for position in itertools.product(*map(range, sizes)):
                term = block.at_all(dict(zip(axes, position, strict=True)))
                # The later axes pick fields of the same words.
                if not any(position[1:]):
                    self._prefetch_for_one_row(tile, self.tiling.prefetched_load, term)
                    if prefetch is not None:
                        writer.prefetch(prefetch.start, BOOL, prefetched_bytes.get())
                        prefetched_bytes.set(prefetched_bytes.get() + prefetch.step * math.prod(sizes[1:]))
                points = [self._at_term(vector, term).at_all(row) for row, vector in cells]
                for cell, point in enumerate(points):
                    sums[cell] = pinned(evaluator.add_to_block(sums[cell], point), in_order=True)
            for cell, (own, point) in enumerate(zip(sums, points, strict=True)):
                assert own is not None
                total = writer.load(totals, self.dtype, cell * lanes, lanes)
                writer.store(evaluator.add_block(total, own, point), totals, cell * lanes)
        for cell, accumulator in enumerate(accumulators):
            accumulator.set(writer.load(totals, self.dtype, cell * lanes, lanes))

    def _sum_looped_blocks(
        self, tile: _RegisterTile, columns: Integer, prefetch: Prefetch | None, totals: Value
    ) -> None:
        """A block's integer sums take the registers, and then join the `totals` in memory."""
        nest, writer, evaluator = self.nest, self.writer, self.evaluator
        (word_axis,) = nest.block_axes
        outer_axes = [axis for axis in nest.reduced_axes if axis != word_axis]
        lanes = self.tiling.lanes
        zeros = writer.constant(0, self.dtype).splat(lanes)
        cells = [
            ((number * self.tiling.vectors + place) * lanes, row, vector)
            for (number, row), (place, vector) in itertools.product(enumerate(tile.rows), enumerate(tile.vectors))
        ]
        for index, _, _ in cells if outer_axes else ():
            writer.store(zeros, totals, index)
        prefetched_bytes = writer.variable(writer.integer(0))
        n_words = self.size(word_axis)
        unroll = self._unroll_factor(tile, columns, n_words)
        with self.plain_loops(outer_axes, tile.corner) as block:
            sums = [writer.variable(writer.constant(0, INT32).splat(lanes)) for _ in cells]
            with writer.loop(0, n_words, unroll) as word:
                if prefetch is not None:
                    writer.prefetch(prefetch.start, BOOL, prefetched_bytes.get())
                    prefetched_bytes.set(prefetched_bytes.get() + prefetch.step * unroll)
                for offset in range(unroll):
                    term = block.at(word_axis, word + offset).in_new_block()
                    self._add_int16_products(
                        sums, [self._at_term(vector, term).at_all(row) for _, row, vector in cells]
                    )
                    self._prefetch_for_one_row(tile, self.tiling.prefetched_load, term)
            end = block.at(word_axis, 0).in_new_block()
            for own, (index, row, vector) in zip(sums, cells, strict=True):
                total = writer.load(totals, self.dtype, index, lanes) if outer_axes else zeros
                writer.store(
                    evaluator.add_block(total, own.get(), self._at_term(vector, end).at_all(row)), totals, index
                )

    def _add_int16_products(self, sums: Sequence[Variable], points: Sequence[Point]) -> None:
        """The order is pinned, since a full tile leaves no register to spare.

        Where multiplying and adding are two instructions, taking two of each in a row keeps more ports busy.
        """
        instruction = self.nest.target.abilities.int16_dot_product
        if instruction is None or instruction.accumulates:
            for own, point in zip(sums, points, strict=True):
                own.set(pinned(self.evaluator.add_to_block(own.get(), point), in_order=True))
            return
        count = 1 if self.tiling.vectors % 2 else 2
        for first in range(0, len(sums), count):
            group = points[first : first + count]
            products = [pinned(self.evaluator.add_to_block(None, point), in_order=True) for point in group]
            for own, term in zip(sums[first:], products, strict=False):
                own.set(pinned(own.get() + term, in_order=True))

    def _accumulate_sliding(self, tile: _RegisterTile, load: int) -> None:
        """Loads each vector once for all the rows that need it. Each row still adds its terms in order."""
        nest, evaluator = self.nest, self.evaluator
        *outer_axes, tap_axis = nest.reduced_axes
        address = nest.ops[load].address
        assert address is not None and self.tiling.row_axis is not None
        stride = typical(exact_quotient(address.strides[self.tiling.row_axis], address.strides[tap_axis]))
        cells = itertools.product(range(len(tile.rows)), range(typical(nest.sizes[tap_axis])), range(len(tile.vectors)))
        in_order_of_pixels = sorted(cells, key=lambda cell: cell[0] * stride + cell[1])
        with self.plain_loops(outer_axes, tile.corner) as outer, self._if_condition_holds(outer) as term:
            loaded: dict[tuple[int, int], Value] = {}
            for row, tap, vector in in_order_of_pixels:
                point = self._at_term(tile.vectors[vector], term.at(tap_axis, tap)).at_all(tile.rows[row])
                pixel = row * stride + tap
                if (pixel, vector) not in loaded:
                    loaded[pixel, vector] = evaluator.value(load, point)
                evaluator.assume(load, point, loaded[pixel, vector])
                accumulator = tile.accumulators[row][vector]
                accumulator.set(evaluator.accumulate(accumulator.get(), point))

    @contextmanager
    def _if_condition_holds(self, point: Point) -> Iterator[Point]:
        """Hoists the nest's condition out of the innermost loop, if it is the same for all of that and of the tile."""
        nest = self.nest
        inner_axes = {self.tiling.vector_axis, *self.tiling.row_axes, nest.reduced_axes[-1]}
        if nest.condition is None or not inner_axes.isdisjoint(nest.varying_axes[nest.condition]):
            yield point
            return
        with self.writer.when(self.evaluator.value(nest.condition, Point(point.position))):
            yield replace(point, condition_holds=True).in_new_block()
