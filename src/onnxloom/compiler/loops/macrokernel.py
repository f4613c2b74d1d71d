"""Writes the loops around the microkernel, as of a matrix product: over blocks of rows, panels and tiles of rows."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

from onnxloom.compiler.formulas import product, typical
from onnxloom.compiler.llvm.values import BOOL, INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.loops.cost_model import interleave_count
from onnxloom.compiler.loops.evaluate import Evaluator, Point
from onnxloom.compiler.loops.loop_writer import LoopWriter
from onnxloom.compiler.loops.microkernel import Microkernel, Prefetch, RowPosition
from onnxloom.compiler.loops.splitting import ceil_div, split
from onnxloom.compiler.loops.tasks import ParallelTasks
from onnxloom.compiler.loops.tiling import reuse_axes
from onnxloom.compiler.routines.convention import GO_ON
from onnxloom.dims import Dim
from onnxloom.executable.arenas import CACHE_LINE

# A larger tile is outlined, and any with a fallback. Otherwise the constants of the code around it would push its
# accumulators out of registers.
_LARGEST_INLINE_TILE = 8
# It takes this many accumulators to keep the multipliers busy, so a smaller tile would be no quicker.
_BUSY_ACCUMULATORS = 8
# Each of the first tiles of rows prefetches a part of the next panel.
_PREFETCHING_TILES = 8
# A long epilogue interleaves this many vectors.
_EPILOGUE_VECTORS = 4


class Macrokernel(LoopWriter):
    """Rows are the innermost loop, so that the panel which they share stays in cache.

    The microkernel leaves a tile's results in a buffer on the stack, where the epilogue reads them.
    `functions` has the microkernels that were outlined.
    """

    def __init__(self, evaluator: Evaluator, tasks: ParallelTasks) -> None:
        super().__init__(evaluator)
        writer, tiling = self.writer, self.tiling
        self.functions: list[Writer] = []
        self._microkernel = Microkernel(evaluator)
        self._tasks = tasks
        self._dtype = self._microkernel.dtype
        self._width = tiling.lanes * tiling.vectors
        self._terms = typical(product(self.nest.reduced_sizes))
        self._panel: Value | None = None
        if tiling.precomputed_op is not None:
            self._panel = writer.scratch(self.nest.ops[tiling.precomputed_op].dtype, self._terms * self._width)
        self._is_panel_ready = writer.variable(writer.constant(0, BOOL))
        self._tiles_done = writer.variable(writer.integer(0))
        self._tiles_per_panel = writer.integer(1)
        # Looking at a block's rows once spares doing so for each panel.
        self._may_fall_back = writer.constant(1, BOOL)

    def write(self, batch_axes: list[int]) -> None:
        """`batch_axes` are the outer axes that give neither a tile's rows nor its columns."""
        tiling, tasks = self.tiling, self._tasks
        reusing = [] if tiling.weights_fit_cache else reuse_axes(self.nest, tiling)
        inner_axes = [axis for axis in batch_axes if axis in reusing]
        outer_axes = [axis for axis in batch_axes if axis not in reusing]
        full, remainder = split(self.size(tiling.vector_axis), self._width)
        n_rows = self._microkernel.n_rows()
        remainder_width = self._width if isinstance(remainder, int) else tiling.lanes
        n_panels = ceil_div(full, self._width) + ceil_div(remainder, remainder_width)
        tasks.divide([*map(self.size, batch_axes), n_panels, ceil_div(n_rows, tiling.rows)])
        with self.plain_loops(outer_axes, Point()) as outer:
            for first_row, stop in self._row_blocks(n_rows, 0 if inner_axes else tiling.row_block):
                n_row_tiles = ceil_div(stop - first_row, tiling.rows)
                units_per_panel = [n_row_tiles, *map(self.size, inner_axes)]
                self._tiles_per_panel = self.writer.integer(_PREFETCHING_TILES if inner_axes else n_row_tiles)
                with tasks.units(n_panels, *units_per_panel):
                    if self.nest.fallback is not None and not inner_axes:
                        self._may_fall_back = self._microkernel.needs_fallback(outer, first_row, stop)
                    for start, columns in self._column_tiles(full, remainder):
                        corner = replace(outer, tile_start=start).at(tiling.vector_axis, start)
                        self._is_panel_ready.set(0)
                        self._tiles_done.set(0)
                        # A block of one tile has nothing to skip but that tile.
                        if_own = nullcontext() if tiling.weights_fit_cache else tasks.units(*units_per_panel)
                        with if_own, self.plain_loops(inner_axes, corner) as point:
                            self._write_row_tiles(point, columns, first_row, stop)

    def _row_blocks(self, n_rows: Integer, block: int) -> Iterator[tuple[Integer, Integer]]:
        """Where each block starts and stops."""
        if not block or (isinstance(n_rows, int) and n_rows <= block):
            yield 0, n_rows
            return
        with self.writer.loop(0, n_rows, block) as first:
            yield first, self.at_most(first + block, n_rows)

    def _column_tiles(self, full: Integer, remainder: Integer) -> Iterator[tuple[Integer, Integer]]:
        """Where each tile starts, and its width. A width known only at run time is one vector at most."""
        if full != 0:
            with self.writer.loop(0, full, self._width) as start:
                yield start, self._width
        if isinstance(remainder, Value):
            size = full + remainder
            with self.writer.loop(full, size, self.tiling.lanes) as start:
                yield start, self.at_most(size - start, self.tiling.lanes)
        elif remainder:
            yield full, remainder

    def _write_row_tiles(self, point: Point, columns: Integer, first_row: Integer, stop: Integer) -> None:
        writer, tiling = self.writer, self.tiling
        results = writer.scratch(self._dtype, (2 * tiling.rows + _BUSY_ACCUMULATORS) * self._width)
        with writer.loop(first_row, stop, tiling.rows) as first, self._tasks.units():
            if self._panel is not None:
                with writer.when(~self._is_panel_ready.get()):
                    self._microkernel.precompute_panel(point, columns, self._panel)
                    self._is_panel_ready.set(1)
            row = self._microkernel.row_at(first)
            if tiling.fed_load is not None and isinstance(columns, int):
                self._microkernel.prefetch_epilogue(point.at_all(row), columns)
            if self.nest.saturation_flag is None:
                rows = self._reduce_rows(point.at_all(row), first, columns, results)
            else:
                rows = self._reduce_checked_rows(point.at_all(row), first, columns, results)
            if self.nest.fallback is not None:
                with writer.when(self._may_fall_back):
                    self._microkernel.write_fallback(point.at_all(row), rows, columns, results)
            self._write_epilogue(point, row, rows, columns, results)

    def _write_epilogue(
        self, point: Point, first_row: RowPosition, rows: Integer, columns: Integer, results: Value
    ) -> None:
        """Where it takes several rows at a time, the last is repeated for those that are missing."""
        writer, tiling, start = self.writer, self.tiling, point.tile_start
        is_full = columns == self._width
        n_vectors = tiling.vectors if is_full and tiling.vectors in (2, 4) else 1
        interleaves_rows = is_full and tiling.rows > 1 and interleave_count(self.nest.epilogue) > 1
        n_rows = max(_EPILOGUE_VECTORS // n_vectors, 1) if interleaves_rows else 1
        next_row = {axis: writer.variable(writer.integer(index)) for axis, index in first_row.items()}
        with writer.loop(0, rows, n_rows) as first:
            numbers = [first]
            positions: list[RowPosition] = [{axis: index.get() for axis, index in next_row.items()}]
            for _ in range(1, n_rows):
                step = (writer.integer(numbers[-1] + 1) < rows).cast(INT64)
                numbers.append(numbers[-1] + step)
                positions.append(self._microkernel.row_after(positions[-1], step))
            for vector, _ in self.vector_loops(point, tiling.vector_axis, start, columns, n_vectors):
                column = 0 if vector.axis is None else vector.position[vector.axis] - start
                totals = [
                    writer.load(results, self._dtype, row * self._width + column, vector.lanes) for row in numbers
                ]
                self.evaluator.store([vector.at_all(position).in_new_block() for position in positions], totals)
            for axis, index in self._microkernel.row_after(positions[-1]).items():
                next_row[axis].set(index)

    def _reduce_rows(self, corner: Point, first: Integer, columns: Integer, results: Value) -> Integer:
        """Reduces the tile of rows from `first` on into `results`, and gives how many they are."""
        writer, tiling = self.writer, self.tiling
        n_rows = self._microkernel.n_rows()
        if tiling.rows == 1 or (isinstance(n_rows, int) and n_rows % tiling.rows == 0):
            self._reduce_tile(corner, tiling.rows, columns, results)
            return tiling.rows
        rows = self.at_most(n_rows - first, tiling.rows)
        if isinstance(n_rows, Value):
            rows = self._with_remainder_merged(rows, first, n_rows)
        with writer.when(rows.binary("eq", tiling.rows)):
            self._reduce_tile(corner, tiling.rows, columns, results)
        with writer.when(rows.binary("ne", tiling.rows)):
            if isinstance(n_rows, int):
                self._reduce_tile(corner, n_rows % tiling.rows, columns, results)
            else:
                self._reduce_in_small_tiles(corner, first, rows, columns, results)
        return rows

    def _small_tile_rows(self) -> int:
        """Enough to keep the multipliers busy, and at most two thirds of a full tile's."""
        return min(-(-_BUSY_ACCUMULATORS // self.tiling.vectors), -(-self.tiling.rows * 2 // 3))

    def _with_remainder_merged(self, rows: Value, first: Integer, n_rows: Value) -> Value:
        """Where small tiles then waste fewer rows, the last full tile takes the remainder too, and that gets none."""
        full = self.tiling.rows
        small = self._small_tile_rows()

        def padded(count: int) -> int:
            return -(-count // small) * small

        merged_remainders = sum(1 << rest for rest in range(1, full) if padded(full + rest) < full + padded(rest))
        if not merged_remainders:
            return rows
        left = n_rows - first
        remainder = n_rows.binary("rem", full)
        is_merged = ((self.writer.integer(merged_remainders) >> remainder) & 1).cast(BOOL) & (n_rows > full)
        is_merged &= left < 2 * full
        return is_merged.select((left > full).select(left, 0), rows)

    def _reduce_in_small_tiles(
        self, corner: Point, first: Integer, rows: Value, columns: Integer, results: Value
    ) -> None:
        writer, tiling = self.writer, self.tiling
        small = self._small_tile_rows()
        # A table's single row is common, and has no kernel of its own where the weights are few.
        all_rows = product(self.nest.sizes[axis] for axis in tiling.row_axes)
        has_tile_of_one = tiling.prefetched_load is None and isinstance(all_rows, Dim) and all_rows.name is not None
        if has_tile_of_one:
            with writer.when(rows.binary("eq", 1)):
                self._reduce_tile(corner, 1, columns, results)
        with writer.when(rows > (1 if has_tile_of_one else 0)), writer.loop(0, rows, small) as row:
            target = writer.element(results, self._dtype, row * self._width)
            small_corner = corner.at_all(self._microkernel.row_at(first + row))
            self._reduce_tile(small_corner, small, columns, target, active_rows=rows - row)

    def _reduce_checked_rows(self, corner: Point, first: Integer, columns: Integer, results: Value) -> Integer:
        """For byte products that may saturate. They have no latency to hide, so a partial tile goes row by row."""
        writer, full = self.writer, self.tiling.rows
        rows = self.at_most(self._microkernel.n_rows() - first, full)
        is_full = rows.binary("eq", full)
        with writer.when(is_full):
            self._reduce_checked_tile(corner, full, columns, results)
        if full > 1:
            with writer.when(~is_full), writer.loop(0, rows) as row:
                target = writer.element(results, self._dtype, row * self._width)
                self._reduce_checked_tile(corner.at_all(self._microkernel.row_at(first + row)), 1, columns, target)
        return rows

    def _reduce_checked_tile(self, corner: Point, rows: int, columns: Integer, target: Value) -> None:
        may_saturate = self._microkernel.may_saturate(corner, rows, columns)
        with self.writer.when(~may_saturate):
            self._reduce_tile(replace(corner, cannot_saturate=True), rows, columns, target)
        with self.writer.when(may_saturate):
            self._reduce_tile(corner, rows, columns, target)

    def _reduce_tile(
        self, corner: Point, rows: int, columns: Integer, target: Value, active_rows: Value | None = None
    ) -> None:
        prefetch = self._prefetch_of_next_panel(corner)
        if rows * self.tiling.vectors <= _LARGEST_INLINE_TILE and self.nest.fallback is None:
            self._microkernel.write(replace(corner, panel=self._panel), rows, columns, target, prefetch, active_rows)
        else:
            self._call_outlined(corner, rows, columns, target, prefetch, active_rows)

    def _call_outlined(
        self,
        corner: Point,
        rows: int,
        columns: Integer,
        target: Value,
        prefetch: Prefetch | None,
        active_rows: Value | None,
    ) -> None:
        """Writes the microkernel as a function, and calls it. A parameter that it does not need gets any value."""
        passed_prefetch = prefetch or Prefetch(target, self.writer.integer(0))
        pointers = [self.writer.parameters[0], target, self._panel or target, passed_prefetch.start]
        numbers = [passed_prefetch.step, active_rows or 0, columns, corner.tile_start, *corner.position.values()]
        types = [POINTER] * len(pointers) + [INT64] * len(numbers)
        function = Writer(self.nest.target, f"tile{len(self.functions)}", types)
        function.attributes += " noinline"
        _, own_target, panel, start, step, own_rows, own_columns, tile_start, *position = function.parameters
        own_corner = Point(
            dict(zip(corner.position, position, strict=True)),
            cannot_saturate=corner.cannot_saturate,
            tile_start=tile_start,
            panel=None if self._panel is None else panel,
        )
        evaluator = Evaluator(self.nest, function, self.tiling)
        Microkernel(evaluator).write(
            own_corner,
            rows,
            columns if isinstance(columns, int) else own_columns,
            own_target,
            None if prefetch is None else Prefetch(start, step),
            None if active_rows is None else own_rows,
        )
        evaluator.finish()
        self.functions.append(function)
        status = self.writer.call(function.name, [*pointers, *map(self.writer.integer, numbers)])
        self.evaluator.note_fault(status.binary("ne", GO_ON))

    def _prefetch_of_next_panel(self, corner: Point) -> Prefetch | None:
        """Weights that no cache holds would stall the first tile of rows that reads each panel."""
        tiling = self.tiling
        if tiling.fed_load is not None:
            return self._prefetch_of_fed(tiling.fed_load, corner)
        if tiling.prefetched_load is None or tiling.weights_fit_cache or tiling.rows == 1:
            return None
        return self._prefetch_after(*self.evaluator.panel_of(tiling.prefetched_load, corner))

    def _prefetch_of_fed(self, load: int, corner: Point) -> Prefetch:
        itemsize = self.nest.ops[load].dtype.itemsize
        column_bytes, term_bytes = (stride * itemsize for stride in self._microkernel.fed_strides())
        start = self.evaluator.pointer_to(load, corner.at(self.nest.n_outer, 0))
        if column_bytes != itemsize:
            return self._prefetch_after(start, self._width * column_bytes)
        # A tile asks for one line in each of its turns, which take several terms. Later tiles fill the gaps.
        done, unroll, row_bytes = self._tiles_done.get(), self.tiling.unroll, self._width * itemsize
        self._tiles_done.set(done + 1)
        line = done / unroll
        offset = done.binary("rem", unroll) * term_bytes + 2 * row_bytes - 1 - line * CACHE_LINE
        step = (line < ceil_div(row_bytes, CACHE_LINE)).select(self.writer.integer(term_bytes), 0)
        return Prefetch(self.writer.element(start, BOOL, offset), step)

    def _prefetch_after(self, start: Value, panel_bytes: int) -> Prefetch:
        done, terms = self._tiles_done.get(), self._terms
        # The panel is fetched by 1, 2, 4 or 8 tiles.
        halvings = (self._tiles_per_panel > 7).cast(INT64)
        for count in (1, 3):
            halvings += (self._tiles_per_panel > count).cast(INT64)
        step = (self.writer.integer(panel_bytes // terms) >> halvings).intrinsic("smax", 1)
        self._tiles_done.set(done + 1)
        offset = self.at_most(done * step * terms, panel_bytes - step * terms) + panel_bytes
        return Prefetch(self.writer.element(start, BOOL, offset), step)
