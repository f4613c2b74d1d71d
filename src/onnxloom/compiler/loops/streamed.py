"""Products of a few rows with a matrix that no cache holds, as one query's with a decoder's keys and values.

Each line of the matrix is read once for all the rows, such as the heads that share it. The lines are cut into
parts that are read side by side, since a core reads four streams about 1.4 times as fast as one.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxloom.compiler.formulas import Buffer, typical
from onnxloom.compiler.llvm.values import FLOAT32, FLOAT64, Value
from onnxloom.compiler.llvm.writer import Integer
from onnxloom.compiler.loops.evaluate import Evaluator, Point
from onnxloom.compiler.loops.nest import Address, Nest
from onnxloom.compiler.loops.reduction import ReductionWriter
from onnxloom.compiler.loops.splitting import ceil_div, least_factor
from onnxloom.compiler.loops.tasks import ParallelTasks
from onnxloom.compiler.loops.tiling import Tiling
from onnxloom.executable.arenas import CACHE_LINE

_STREAMS = 4
# The sums of a block of rows lie on the stack, each as long as a line.
_MOST_BLOCK_ROWS = 16
_LONGEST_LINE = 512
# Left for the operands of a tile.
_SPARE_REGISTERS = 4
_MOST_TILE_VECTORS = 8
# A tile takes so many lines of each stream in a step. The sums of a batch of steps are then added in float64.
_STEP_LINES = 2
_BATCH_LINES = 128


def streamed_tiling(nest: Nest, buffers: Sequence[Buffer], tiling: Tiling) -> Tiling | None:
    """In place of a register-tiled one, if the nest is such a product."""
    axis, term = tiling.vector_axis, nest.ops[nest.term]
    is_product = term.name == "mul" and term.dtype == FLOAT32 and len(nest.reduced_axes) == 1
    if axis is None or tiling.row_axis is None or not is_product or nest.fallback is not None:
        return None
    matrices = [op for op in nest.body if op.address and nest.varies_along(op, axis)]
    if len(matrices) != 1 or matrices[0].name != "load":
        return None
    (matrix,), (reduced,) = matrices, nest.reduced_axes
    address = matrix.address
    assert address is not None and nest.reduction is not None
    if address.indirect or buffers[address.buffer].array is not None or nest.ops[nest.reduction].detail != "add":
        return None
    line_axis = next((along for along in (reduced, axis) if _is_line(nest, address, along)), None)
    if line_axis is None:
        return None
    sharing = (outer for outer in nest.outer_axes if address.strides[outer] == 0)
    row_axis = max(sharing, key=lambda outer: least_factor(nest.sizes[outer]))
    factor = least_factor(nest.sizes[row_axis])
    block = max(count for count in range(1, _MOST_BLOCK_ROWS + 1) if factor % count == 0)
    accumulators = nest.target.vector_registers - _SPARE_REGISTERS
    rows = _even_part(block, accumulators // _STREAMS)
    streamed = Tiling(
        axis,
        tiling.lanes,
        row_axis=row_axis,
        rows=rows,
        row_block=block,
        streams=_STREAMS,
        prefetched_load=nest.ops.index(matrix),
        cycles=tiling.cycles,
    )
    if line_axis == reduced:
        return replace(streamed, reduction_axis=reduced, reduction_lanes=tiling.lanes)
    vectors = -(-typical(nest.sizes[axis]) // tiling.lanes)
    return replace(streamed, vectors=_even_part(vectors, min(accumulators // rows, _MOST_TILE_VECTORS)))


def _is_line(nest: Nest, address: Address, axis: int) -> bool:
    size = nest.sizes[axis]
    return address.strides[axis] == 1 and isinstance(size, int) and size <= _LONGEST_LINE


def _even_part(count: int, most: int) -> int:
    """The size of the fewest parts of at most `most`, as nearly equal as can be."""
    return -(-count // -(-count // most))


class StreamedProduct(ReductionWriter):
    """With a `reduction_axis`, each line of the matrix gives one result for each row. Otherwise lines are added up."""

    def __init__(self, evaluator: Evaluator, tasks: ParallelTasks) -> None:
        super().__init__(evaluator)
        tiling = self.tiling
        assert tiling.row_axis is not None and tiling.vector_axis is not None and tiling.prefetched_load is not None
        self._tasks, self._matrix = tasks, tiling.prefetched_load
        self._row_axis, self._column_axis = tiling.row_axis, tiling.vector_axis
        (self._term_axis,) = self.nest.reduced_axes

    def write(self, batch_axes: list[int]) -> None:
        tiling = self.tiling
        n_rows, takes_dots = self.size(self._row_axis), tiling.reduction_axis is not None
        n_steps = ceil_div(self.size(self._column_axis), tiling.streams * tiling.lanes) if takes_dots else 1
        self._tasks.divide([*map(self.size, batch_axes), ceil_div(n_rows, tiling.row_block), n_steps])
        with (
            self.plain_loops(batch_axes, Point()) as outer,
            self.writer.loop(0, n_rows, tiling.row_block) as first_row,
            self.writer.loop(0, n_steps) as step,
            self._tasks.units(),
        ):
            corner = outer.at(self._row_axis, first_row)
            if takes_dots:
                self._write_dots(corner, step * tiling.lanes, n_steps * tiling.lanes)
            else:
                self._write_weighted_sums(corner)

    def _write_dots(self, corner: Point, first: Integer, part: Integer) -> None:
        """For a vector of lines from each stream, `first` lines into its `part`. Past the end, the last repeats."""
        writer, lanes, streams = self.writer, self.tiling.lanes, self.tiling.streams
        n_lines = self.size(self._column_axis)
        for offset, n_rows in self._row_tiles():
            first_row = corner.position[self._row_axis] + offset
            partials = writer.scratch(FLOAT32, streams * n_rows * lanes * lanes)
            with writer.loop(0, lanes) as lane:
                lines = [self.at_most(stream * part + first + lane, n_lines - 1) for stream in range(streams)]
                rows = [first_row + row for row in range(n_rows)]
                for cell, sums in enumerate(self._partial_dots(corner, lines, rows)):
                    writer.store(sums, partials, (cell * lanes + lane) * lanes)
            with writer.loop(0, streams) as stream:
                start = writer.integer(stream * part + first)
                with writer.when(start < n_lines), writer.loop(0, n_rows) as row:
                    totals = self.folded(writer.element(partials, FLOAT32, (stream * n_rows + row) * lanes * lanes))
                    result, count = corner.at(self._row_axis, first_row + row), self.at_most(n_lines - start, lanes)
                    for point, _ in self.vector_loops(result, self._column_axis, start, count):
                        self.evaluator.store([point], [totals])

    def _partial_dots(self, corner: Point, lines: Sequence[Integer], rows: Sequence[Integer]) -> list[Value]:
        """For each line and row, a vector whose lanes add up to their dot product."""
        cells = [{self._column_axis: line, self._row_axis: row} for line, row in itertools.product(lines, rows)]
        accumulators = [self.new_accumulator(self.tiling.lanes) for _ in cells]
        for term, _ in self.vector_loops(corner, self._term_axis, 0, self.size(self._term_axis)):
            for line in lines:
                self.evaluator.prefetch(self._matrix, term.at(self._column_axis, line))
            for cell, accumulator in zip(cells, accumulators, strict=True):
                before = accumulator.get()
                after = self.evaluator.accumulate(before, term.at_all(cell))
                accumulator.set(after if term.mask is None else term.mask.select(after, before))
        return [accumulator.get() for accumulator in accumulators]

    def _write_weighted_sums(self, corner: Point) -> None:
        writer, tiling = self.writer, self.tiling
        lanes, n_lines = tiling.lanes, writer.integer(self.size(self._term_axis))
        size = tiling.row_block * self._padded_columns
        batch_sums, sums = writer.scratch(FLOAT32, size), writer.scratch(FLOAT64, size)
        with writer.loop(0, size, lanes) as index:
            writer.store(writer.constant(0, FLOAT32).splat(lanes), batch_sums, index)
            writer.store(writer.constant(0, FLOAT64).splat(lanes), sums, index)
        part = n_lines / tiling.streams
        with writer.loop(0, part, _BATCH_LINES) as batch:
            stop = self.at_most(batch + _BATCH_LINES, part)
            with writer.loop(batch, stop, _STEP_LINES) as first:
                starts = [stream * part + first for stream in range(tiling.streams)]
                self._add_lines(corner, starts, self.at_most(stop - first, _STEP_LINES), batch_sums)
            with writer.loop(0, size, lanes) as index:
                own = writer.load(batch_sums, FLOAT32, index, lanes)
                writer.store(writer.load(sums, FLOAT64, index, lanes) + own.cast(FLOAT64), sums, index)
                writer.store(own.like(0).splat(lanes), batch_sums, index)
        done = part * tiling.streams
        self._add_lines(corner, [done], n_lines - done, batch_sums)
        with writer.loop(0, tiling.row_block) as row:
            result = corner.at(self._row_axis, corner.position[self._row_axis] + row)
            for point, _ in self.vector_loops(result, self._column_axis, 0, self.size(self._column_axis)):
                index = row * self._padded_columns + point.position[self._column_axis]
                rest = writer.load(batch_sums, FLOAT32, index, lanes).cast(FLOAT64)
                self.evaluator.store([point], [(writer.load(sums, FLOAT64, index, lanes) + rest).cast(FLOAT32)])

    def _add_lines(self, corner: Point, starts: Sequence[Integer], count: Integer, sums: Value) -> None:
        """Adds the terms of `count` lines from each of the `starts` to the `sums` of a block of rows."""
        writer, lanes = self.writer, self.tiling.lanes
        lanes_per_line = CACHE_LINE // self.nest.ops[self._matrix].dtype.itemsize
        for first_row, n_rows in self._row_tiles():
            for first_column, width in self.ranges(self.size(self._column_axis), lanes * self.tiling.vectors):
                assert isinstance(width, int)
                cells = list(itertools.product(range(0, width, lanes), range(n_rows)))
                accumulators = [self.new_accumulator(lanes) for _ in cells]
                with writer.loop(0, count) as line:
                    for start in starts:
                        term = replace(corner, axis=self._column_axis, lanes=lanes).at(self._term_axis, start + line)
                        term = term.in_new_block()
                        for (column, row), accumulator in zip(cells, accumulators, strict=True):
                            mask = self.lane_mask(width - column, lanes) if column + lanes > width else None
                            point = replace(term, mask=mask).at(self._column_axis, first_column + column)
                            point = point.at(self._row_axis, corner.position[self._row_axis] + first_row + row)
                            if row == 0 and column % lanes_per_line == 0:
                                self.evaluator.prefetch(self._matrix, point)
                            accumulator.set(self.evaluator.accumulate(accumulator.get(), point))
                for (column, row), accumulator in zip(cells, accumulators, strict=True):
                    index = (first_row + row) * self._padded_columns + first_column + column
                    writer.store(writer.load(sums, FLOAT32, index, lanes) + accumulator.get(), sums, index)

    @property
    def _padded_columns(self) -> int:
        lanes = self.tiling.lanes
        return -(-typical(self.nest.sizes[self._column_axis]) // lanes) * lanes

    def _row_tiles(self) -> Iterator[tuple[Integer, int]]:
        """Where each starts in its block, and its rows."""
        for first, count in self.ranges(self.tiling.row_block, self.tiling.rows):
            assert isinstance(count, int)
            yield first, count
