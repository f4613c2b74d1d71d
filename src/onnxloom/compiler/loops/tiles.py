"""Writes the loops of a reduction that is summed a tile of rows and columns at a time, as a matrix product is."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

from onnxloom.compiler.formulas import product, typical
from onnxloom.compiler.llvm.values import BOOL, INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.loops.cells import Ahead, Cells
from onnxloom.compiler.loops.evaluate import Evaluator, Place
from onnxloom.compiler.loops.shares import Shares, pieces
from onnxloom.compiler.loops.sums import divided
from onnxloom.compiler.loops.tiling import chain_length, sharing_axes
from onnxloom.compiler.routines.convention import GO_ON
from onnxloom.dims import Dim

# A larger tile gets a function of its own. Otherwise the epilogue's constants would push its sums out of registers.
_LARGEST_INLINE_TILE = 8
# It takes this many sums side by side to keep the multipliers busy, so a smaller tile would be no quicker.
_BUSY_SUMS = 8
# Each of the first tiles of rows fetches a part of the next panel.
_FETCHING_TILES = 8
# A long epilogue takes this many vectors side by side.
_EPILOGUE_VECTORS = 4


class Tiles:
    """Rows are the innermost loop, so that the panel of the operand that they share stays in cache."""

    def __init__(self, evaluator: Evaluator, shares: Shares) -> None:
        self.sums, self.shares, self.tiling, self.nest = Cells(evaluator), shares, evaluator.tiling, evaluator.nest
        self.evaluator, self.writer = evaluator, evaluator.writer
        self.width = self.tiling.lanes * self.tiling.vectors
        self.functions: list[Writer] = []
        self._panel: Value | None = None
        if (staged := self.tiling.staged) is not None:
            terms = typical(product(self.nest.sizes[self.nest.n_outer :]))
            self._panel = self.writer.scratch(self.nest.ops[staged].dtype, terms * self.width)
        self._is_staged = self.writer.variable(self.writer.constant(0, BOOL))
        self._tiles_done, self._fetchers = self.writer.variable(self.writer.integer(0)), self.writer.integer(1)

    def write(self, others: list[int]) -> None:
        sums, tiling, axis = self.sums, self.tiling, self.tiling.vector_axis
        inner = [other for other in others if other in sharing_axes(self.nest, tiling) and not tiling.keeps_all_panels]
        (whole, rest), n_rows = divided(sums.size(axis), self.width), sums.n_rows()
        n_tiles = pieces(whole, self.width) + pieces(rest, self.width if isinstance(rest, int) else tiling.lanes)
        self.shares.divide([*map(sums.size, others), n_tiles, pieces(n_rows, tiling.rows)])
        with sums.plain_loops((other for other in others if other not in inner), Place()) as outer:
            for first, stop in self._row_chunks(n_rows, 0 if inner else tiling.chunk):
                row_tiles = [pieces(stop - first, tiling.rows), *map(sums.size, inner)]
                self._fetchers = self.writer.integer(_FETCHING_TILES if inner else row_tiles[0])
                with self.shares.units(n_tiles, *row_tiles):
                    for start, count in self._column_tiles(whole, rest):
                        corner = replace(outer, tile_start=start).at(axis, start)
                        self._is_staged.set(0)
                        self._tiles_done.set(0)
                        is_one = tiling.keeps_all_panels
                        with (
                            nullcontext() if is_one else self.shares.units(*row_tiles),
                            sums.plain_loops(inner, corner) as place,
                        ):
                            self._write_rows(place, count, first, stop)

    def _row_chunks(self, n_rows: Integer, chunk: int) -> Iterator[tuple[Integer, Integer]]:
        if not chunk or (isinstance(n_rows, int) and n_rows <= chunk):
            yield 0, n_rows
            return
        with self.writer.loop(0, n_rows, chunk) as first:
            yield first, self.writer.integer(first + chunk).intrinsic("smin", n_rows)

    def _column_tiles(self, whole: Integer, rest: Integer) -> Iterator[tuple[Integer, Integer]]:
        """Where each tile starts, and its width. A width known only at run time is one vector at most."""
        if whole != 0:
            with self.writer.loop(0, whole, self.width) as start:
                yield start, self.width
        if isinstance(rest, Value):
            with self.writer.loop(whole, size := whole + rest, self.tiling.lanes) as start:
                yield start, self.writer.integer(size - start).intrinsic("smin", self.tiling.lanes)
        elif rest:
            yield whole, rest

    def _write_rows(self, place: Place, columns: Integer, first_row: Integer, stop: Integer) -> None:
        writer, tiling, dtype = self.writer, self.tiling, self.sums.dtype
        spilled = writer.scratch(dtype, (2 * tiling.rows + _BUSY_SUMS) * self.width)
        with writer.loop(first_row, stop, tiling.rows) as first, self.shares.units():
            if self._panel is not None:
                with writer.when(~self._is_staged.get()):
                    self.sums.fill_panel(place, columns, self._panel)
                    self._is_staged.set(1)
            corner = self.sums.row_at(first)
            sum_rows = self._sum_rows if self.nest.risk is None else self._sum_guarded_rows
            rows = sum_rows(place.at_all(corner), first, columns, spilled)
            self._finish_rows(place, corner, rows, columns, spilled)

    def _finish_rows(
        self, place: Place, corner: dict[int, Integer], rows: Integer, columns: Integer, spilled: Value
    ) -> None:
        """Writes the epilogue. Where it takes several rows at a time, the last stands in for those that are missing."""
        writer, tiling, start = self.writer, self.tiling, place.tile_start
        vectors = tiling.vectors if columns == self.width and tiling.vectors in (2, 4) else 1
        is_hidden = columns != self.width or tiling.rows == 1 or chain_length(self.nest.epilogue) == 1
        together = 1 if is_hidden else max(_EPILOGUE_VECTORS // vectors, 1)
        position = {axis: writer.variable(writer.integer(index)) for axis, index in corner.items()}
        with writer.loop(0, rows, together) as first:
            numbers, own = [first], [dict[int, Integer]((axis, index.get()) for axis, index in position.items())]
            for _ in range(1, together):
                step = (writer.integer(numbers[-1] + 1) < rows).cast(INT64)
                numbers, own = [*numbers, numbers[-1] + step], [*own, self.sums.row_after(own[-1], step)]
            for vector, _ in self.sums.vectors(place, tiling.vector_axis, start, columns, vectors):
                column = 0 if vector.axis is None else vector.position[vector.axis] - start
                totals = [writer.load(spilled, self.sums.dtype, n * self.width + column, vector.lanes) for n in numbers]
                self.evaluator.store([vector.at_all(row).in_new_block() for row in own], totals)
            for axis, index in self.sums.row_after(own[-1]).items():
                position[axis].set(index)

    def _sum_rows(self, corner: Place, first: Integer, columns: Integer, spilled: Value) -> Integer:
        """Sums the tile of rows from `first` on into `spilled`, and gives how many they are."""
        writer, tiling, size = self.writer, self.tiling, self.sums.n_rows()
        if tiling.rows == 1 or (isinstance(size, int) and size % tiling.rows == 0):
            self._sum_tile(corner, tiling.rows, columns, spilled)
            return tiling.rows
        rows, few = writer.integer(size - first).intrinsic("smin", tiling.rows), tiling.fewest_rows(_BUSY_SUMS)
        if isinstance(size, Value) and (bits := _rests_better_merged(tiling.rows, few)):
            # The last whole tile then takes the rest too, in small tiles.
            left, rest = size - first, size.binary("rem", tiling.rows)
            is_merged = ((writer.integer(bits) >> rest) & 1).cast(BOOL) & (size > tiling.rows)
            is_merged &= left < 2 * tiling.rows
            rows = is_merged.select((left > tiling.rows).select(left, 0), rows)
        with writer.when(rows.binary("eq", tiling.rows)):
            self._sum_tile(corner, tiling.rows, columns, spilled)
        with writer.when(rows.binary("ne", tiling.rows)):
            if isinstance(size, int):
                self._sum_tile(corner, size % tiling.rows, columns, spilled)
                return rows
            # A table's single row is common, and has no kernel of its own where the weights are few.
            formula = product(self.nest.sizes[axis] for axis in tiling.row_axes)
            takes_one = tiling.streamed is None and isinstance(formula, Dim) and formula.name is not None
            if takes_one:
                with writer.when(rows.binary("eq", 1)):
                    self._sum_tile(corner, 1, columns, spilled)
            with writer.when(rows > int(takes_one)), writer.loop(0, rows, few) as row:
                target = writer.element(spilled, self.sums.dtype, row * self.width)
                self._sum_tile(corner.at_all(self.sums.row_at(first + row)), few, columns, target, rows - row)
        return rows

    def _sum_guarded_rows(self, corner: Place, first: Integer, columns: Integer, spilled: Value) -> Integer:
        """Sums of integers have no latency to hide, so the rows that fill no tile go one by one."""
        writer, whole = self.writer, self.tiling.rows
        rows = writer.integer(self.sums.n_rows() - first).intrinsic("smin", whole)
        with writer.when(is_whole := rows.binary("eq", whole)):
            self._sum_guarded_tile(corner, whole, columns, spilled)
        if whole > 1:
            with writer.when(~is_whole), writer.loop(0, rows) as number:
                target = writer.element(spilled, self.sums.dtype, number * self.width)
                self._sum_guarded_tile(corner.at_all(self.sums.row_at(first + number)), 1, columns, target)
        return rows

    def _sum_guarded_tile(self, corner: Place, rows: int, columns: Integer, target: Value) -> None:
        is_risky = self.sums.is_risky(corner, rows, columns)
        for is_safe, condition in ((True, ~is_risky), (False, is_risky)):
            with self.writer.when(condition):
                self._sum_tile(replace(corner, is_safe=is_safe), rows, columns, target)

    def _sum_tile(
        self, corner: Place, rows: int, columns: Integer, target: Value, real_rows: Value | None = None
    ) -> None:
        ahead = self._ahead(corner)
        if rows * self.tiling.vectors <= _LARGEST_INLINE_TILE:
            self.sums.tile(replace(corner, panel=self._panel), rows, columns, target, ahead, real_rows)
            return
        pointers = [self.writer.parameters[0], target, self._panel or target, ahead.start if ahead else target]
        numbers = [ahead.step if ahead else 0, real_rows or 0, columns, corner.tile_start, *corner.position.values()]
        types = [POINTER] * len(pointers) + [INT64] * len(numbers)
        function = Writer(self.nest.target, f"tile{len(self.functions)}", types)
        evaluator = Evaluator(self.nest, function, self.tiling)
        _, own_target, panel, start, step, own_rows, own_columns, tile_start, *position = function.parameters
        places = dict(zip(corner.position, position, strict=True))
        Cells(evaluator).tile(
            Place(places, is_safe=corner.is_safe, tile_start=tile_start, panel=self._panel and panel),
            rows,
            columns if isinstance(columns, int) else own_columns,
            own_target,
            ahead and Ahead(start, step),
            real_rows and own_rows,
        )
        evaluator.finish()
        function.attributes += " noinline"
        self.functions.append(function)
        status = self.writer.call(function.name, [*pointers, *map(self.writer.integer, numbers)])
        self.evaluator.note_fault(status.binary("ne", GO_ON))

    def _ahead(self, corner: Place) -> Ahead | None:
        """Weights that no cache holds would stall the first tile of rows that reads each panel."""
        if self.tiling.streamed is None or self.tiling.keeps_all_panels or self.tiling.rows == 1:
            return None
        start, size = self.evaluator.panel_of(self.tiling.streamed, corner)
        terms, done = typical(product(self.nest.sizes[self.nest.n_outer :])), self._tiles_done.get()
        halvings = sum(((self._fetchers > count).cast(INT64) for count in (1, 3)), (self._fetchers > 7).cast(INT64))
        step = self.writer.integer(size // terms).binary("shr", halvings).intrinsic("smax", 1)
        self._tiles_done.set(done + 1)
        offset = (done * step * terms).intrinsic("smin", size - step * terms) + size
        return Ahead(self.writer.element(start, BOOL, offset), step)


def _rests_better_merged(rows: int, few: int) -> int:
    """A bit for each number of rows left over that, with a whole tile's, small tiles cover with less waste."""
    return sum(1 << rest for rest in range(1, rows) if pieces(rows + rest, few) * few < rows + pieces(rest, few) * few)
