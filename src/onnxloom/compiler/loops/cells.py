"""Writes the sums of one tile of rows and columns, which stay in registers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce
from itertools import product as product_of
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.formulas import product, typical
from onnxloom.compiler.llvm.values import BOOL, INT64, Value
from onnxloom.compiler.llvm.writer import Integer, Variable
from onnxloom.compiler.loops.evaluate import ROW, Place
from onnxloom.compiler.loops.sums import Sums
from onnxloom.compiler.targets.instructions import pinned
from onnxloom.dims import exact_quotient

_UNSIGNED = np.dtype(np.uint64)


class Ahead(NamedTuple):
    """Memory to fetch while a tile is summed, `step` bytes further for each term."""

    start: Value
    step: Value


class Cells(Sums):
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

    def fill_panel(self, corner: Place, columns: Integer, panel: Value) -> None:
        """Computes what all the rows share of each term, for one tile of columns."""
        assert self.tiling.staged is not None
        vectors = self._columns(corner, columns)
        with self.plain_loops(self.nest.reduced_axes, corner) as step:
            for _, column in vectors:
                place = self._cell(step, column)
                value = self.evaluator.value(self.tiling.staged, place).splat(self.tiling.lanes)
                self.writer.store(value, panel, self.evaluator.place_in_panel(place))

    def _cell(self, step: Place, column: Place) -> Place:
        reduced = {axis: step.position[axis] for axis in self.nest.reduced_axes}
        return replace(column, position={**column.position, **reduced}, known=step.known, counts=step.counts)

    def n_rows(self) -> Integer:
        return product(map(self.size, self.tiling.row_axes))  # type: ignore[arg-type, return-value]

    def row_at(self, number: Integer) -> dict[int, Integer]:
        """The position of a row on each of the axes that rows run along."""
        position = {ROW: number} if self.tiling.joined else {}
        for axis in reversed(self.tiling.row_axes[1:]):
            whole, size = (
                self.writer.integer(number).cast(_UNSIGNED),
                self.writer.integer(self.size(axis)).cast(_UNSIGNED),
            )
            number, position[axis] = (whole / size).cast(INT64), whole.binary("rem", size).cast(INT64)
        return {**dict.fromkeys(self.tiling.row_axes[:1], number), **position}

    def row_after(self, row: Mapping[int, Integer], step: Integer = 1) -> dict[int, Integer]:
        """`step` is 0 or 1."""
        position = {ROW: row[ROW] + step} if self.tiling.joined else {}
        for axis in reversed(self.tiling.row_axes[1:]):
            wraps = (moved := self.writer.integer(row[axis]) + step).binary("eq", self.size(axis))
            step, position[axis] = wraps.cast(INT64), wraps.select(0, moved)
        return {**{axis: row[axis] + step for axis in self.tiling.row_axes[:1]}, **position}

    def _rows_from(self, corner: Place, rows: int, real_rows: Value | None = None) -> list[dict[int, Integer]]:
        found = [{axis: corner.position[axis] for axis in (*self.tiling.row_axes, ROW) if axis in corner.position}]
        for number in range(1, rows):
            found.append(self.row_after(found[-1], 1 if real_rows is None else (real_rows > number).cast(INT64)))
        return found

    def is_risky(self, corner: Place, rows: int, columns: Integer) -> Value:
        """Whether the nest's `risk` holds for any cell of this tile."""
        assert self.nest.risk is not None
        cells = product_of(self._columns(corner.in_new_block(), columns), self._rows_from(corner, rows))
        risks = {self.evaluator.value(self.nest.risk, at.at_all(row)): None for (_, at), row in cells}
        return reduce(Value.__or__, risks).cast(BOOL).any()

    def tile(
        self, corner: Place, rows: int, columns: Integer, target: Value, ahead: Ahead | None, real_rows: Value | None
    ) -> None:
        """Sums `rows` by `columns` results at once, in registers, and stores them as rows of a whole tile's width.

        If there are only `real_rows`, the last stands in for the others.
        """
        row_indices = self._rows_from(corner, rows, real_rows)
        if self.tiling.sliding is not None and real_rows is None:
            self._sum_sliding(corner, row_indices, columns, target)
        else:
            self._sum_cells(corner, row_indices, columns, target, ahead)

    def _sum_cells(
        self, corner: Place, row_indices: list[dict[int, Integer]], columns: Integer, target: Value, ahead: Ahead | None
    ) -> None:
        tiling, writer, vectors, rows = self.tiling, self.writer, self._columns(corner, columns), len(row_indices)
        totals = [[self.new_total(tiling.lanes) for _ in vectors] for _ in row_indices]
        fetched = writer.variable(writer.integer(0))

        def add_terms(step: Place) -> None:
            for row, row_totals in zip(row_indices, totals, strict=True):
                for (_, column), total in zip(vectors, row_totals, strict=True):
                    total.set(self.evaluator.joined(total.get(), self._cell(step, column).at_all(row)))
            if rows == 1 and tiling.streamed is not None:
                for _, column in vectors[:: tiling.panel_width // tiling.lanes]:
                    self.evaluator.fetch_ahead(tiling.streamed, self._cell(step, column))

        every, last = [total for own in totals for total in own], self.nest.reduced_axes[-1]
        with self.batches(self.nest.reduced_axes, corner, every) as (outer, axes, start, count), ExitStack() as stack:
            if len(axes) > 1:
                outer = outer.at(axes[0], stack.enter_context(writer.loop(start, start + count)))
                outer, start, count = stack.enter_context(self.plain_loops(axes[1:-1], outer)), 0, self.size(last)
                outer = stack.enter_context(self._if_counted(outer))
            is_even = rows == tiling.rows and isinstance(count, int) and count % tiling.unrolled == 0
            is_common = columns == tiling.lanes * tiling.vectors and (corner.is_safe or self.nest.risk is None)
            together = tiling.unrolled if is_even and is_common else 1
            with writer.loop(start, start + count, together) as index:
                if ahead is not None:
                    writer.prefetch(ahead.start, BOOL, fetched.get())
                    fetched.set(fetched.get() + ahead.step * together)
                for offset in range(together):
                    add_terms(outer.at(last, index + offset).in_new_block())
                    if together > 1 and self.dtype.kind == "i":
                        for total in every:
                            total.set(pinned(total.get()))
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
        totals = [[self.new_total(self.tiling.lanes) for _ in vectors] for _ in row_indices]
        cells = product_of(range(len(row_indices)), range(typical(nest.sizes[last])), range(len(vectors)))
        with self.plain_loops(axes, corner) as outer, self._if_counted(outer) as step:
            loaded: dict[tuple[int, int], Value] = {}
            for row, tap, vector in sorted(cells, key=lambda cell: cell[0] * stride + cell[1]):
                place = self._cell(step.at(last, tap), vectors[vector][1]).at_all(row_indices[row])
                if (key := (row * stride + tap, vector)) not in loaded:
                    loaded[key] = self.evaluator.value(number, place)
                self.evaluator.assume(number, place, loaded[key])
                totals[row][vector].set(self.evaluator.joined(totals[row][vector].get(), place))
        self._spill(totals, target)

    @contextmanager
    def _if_counted(self, place: Place) -> Iterator[Place]:
        """Around the innermost loop, which is skipped if none of its terms counts for any cell."""
        nest, varying = self.nest, {self.tiling.vector_axis, *self.tiling.row_axes, self.nest.reduced_axes[-1]}
        if nest.condition is None or not varying.isdisjoint(nest.moving_axes[nest.condition]):
            yield place
            return
        with self.writer.when(self.evaluator.value(nest.condition, Place(place.position))):
            yield replace(place, counts=True).in_new_block()

    def _spill(self, totals: list[list[Variable]], target: Value) -> None:
        for row, row_totals in enumerate(totals):
            for vector, total in enumerate(row_totals):
                self.writer.store(total.get(), target, (row * self.tiling.vectors + vector) * self.tiling.lanes)
