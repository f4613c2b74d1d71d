"""Writes the loops of a reduction that is summed a tile of rows and columns at a time, as a matrix product is."""

from collections.abc import Iterator
from dataclasses import replace

from onnxloom.compiler.formulas import product, typical
from onnxloom.compiler.llvm.values import BOOL, INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.loops.evaluate import Evaluator, Place
from onnxloom.compiler.loops.shares import Shares, pieces
from onnxloom.compiler.loops.sums import Ahead, Sums, divided
from onnxloom.compiler.loops.tiling import Tiling, shared_addresses
from onnxloom.compiler.routines.convention import GO_ON

# A larger tile gets a function of its own. Otherwise the epilogue's constants would push its sums out of registers.
_LARGEST_INLINE_TILE = 8
# It takes this many sums side by side to keep the multipliers busy, so a smaller tile would be no quicker.
_BUSY_SUMS = 8
# Each of the first tiles of rows fetches a part of the next panel.
_FETCHING_TILES = 8


class Tiles:
    """Rows are the innermost loop, so that the panel of the operand that they share stays in cache."""

    def __init__(self, sums: Sums, shares: Shares) -> None:
        self.sums, self.shares, self.tiling, self.nest = sums, shares, sums.tiling, sums.nest
        self.evaluator, self.writer = sums.evaluator, sums.writer
        self.width = self.tiling.lanes * self.tiling.vectors
        self.functions: list[Writer] = []
        self._panel: Value | None = None
        if (staged := self.tiling.staged) is not None:
            terms = typical(product(self.nest.sizes[self.nest.n_outer :]))
            self._panel = self.writer.scratch(self.nest.ops[staged].dtype, terms * self.width)
        self._is_staged = self.writer.variable(self.writer.constant(0, BOOL))
        self._tiles_done = self.writer.variable(self.writer.integer(0))

    def write(self, others: list[int]) -> None:
        sums, tiling, axis, shared = (
            self.sums,
            self.tiling,
            self.tiling.vector_axis,
            shared_addresses(self.nest, self.tiling),
        )
        inner = [a for a in others if tiling.row_axis is not None and all(s.strides[a] == 0 for s in shared)]
        inner = [] if tiling.keeps_all_panels else inner
        (whole, rest), n_rows = divided(sums.size(axis), self.width), sums.size(tiling.row_axis)
        n_tiles = pieces(whole, self.width) + pieces(rest, self.width if isinstance(rest, int) else tiling.lanes)
        self.shares.divide([*map(sums.size, others), n_tiles, pieces(n_rows, tiling.rows)])
        with sums.plain_loops((other for other in others if other not in inner), Place()) as outer:
            for first, stop in self._row_chunks(n_rows, 0 if inner else tiling.chunk):
                for start, count in self._column_tiles(whole, rest):
                    self._is_staged.set(0)
                    self._tiles_done.set(0)
                    with sums.plain_loops(inner, replace(outer, tile_start=start).at(axis, start)) as place:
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
        writer, tiling, dtype, start = self.writer, self.tiling, self.sums.dtype, place.tile_start
        spilled = writer.scratch(dtype, (tiling.rows + _BUSY_SUMS) * self.width)
        with writer.loop(first_row, stop, tiling.rows) as first, self.shares.unit():
            if self._panel is not None:
                with writer.when(~self._is_staged.get()):
                    self.sums.stage(place, columns, self._panel)
                    self._is_staged.set(1)
            rows = self._sum_rows(place, first, columns, spilled)
            with writer.loop(0, rows) as row:
                in_row = place.at(tiling.row_axis, first + row)
                for vector, _ in self.sums.vectors(in_row, tiling.vector_axis, start, columns):
                    column = 0 if vector.axis is None else vector.position[vector.axis] - start
                    self.evaluator.store(vector, writer.load(spilled, dtype, row * self.width + column, tiling.lanes))

    def _sum_rows(self, place: Place, first: Integer, columns: Integer, spilled: Value) -> Integer:
        """Sums the tile of rows from `first` on into `spilled`, and gives how many they are."""
        writer, tiling, size = self.writer, self.tiling, self.sums.size(self.tiling.row_axis)
        corner = place.at(tiling.row_axis, first)
        if tiling.rows == 1 or (isinstance(size, int) and size % tiling.rows == 0):
            self._sum_tile(corner, tiling.rows, columns, spilled)
            return tiling.rows
        rows, few = writer.integer(size - first).intrinsic("smin", tiling.rows), tiling.fewest_rows(_BUSY_SUMS)
        with writer.when(rows.binary("eq", tiling.rows)):
            self._sum_tile(corner, tiling.rows, columns, spilled)
        with writer.when(rows < tiling.rows):
            if isinstance(size, int):
                self._sum_tile(corner, size % tiling.rows, columns, spilled)
            else:
                with writer.loop(0, rows, few) as row:
                    target = writer.element(spilled, self.sums.dtype, row * self.width)
                    self._sum_tile(place.at(tiling.row_axis, first + row), few, columns, target, may_overhang=True)
        return rows

    def _sum_tile(
        self, corner: Place, rows: int, columns: Integer, target: Value, *, may_overhang: bool = False
    ) -> None:
        ahead = self._ahead(corner)
        if rows * self.tiling.vectors <= _LARGEST_INLINE_TILE:
            self.sums.tile(replace(corner, panel=self._panel), rows, columns, target, ahead, may_overhang)
            return
        numbers = [columns, corner.tile_start, *corner.position.values()]
        pointers = [target, self._panel or target, ahead.start if ahead else target]
        evaluator = Evaluator(
            self.nest, f"tile{len(self.functions)}", [POINTER] * 3 + [INT64] * len(numbers), self.tiling
        )
        own_target, panel, start, own_columns, tile_start, *position = evaluator.extra
        places = dict(zip(corner.position, position, strict=True))
        Sums(evaluator).tile(
            Place(places, tile_start=tile_start, panel=self._panel and panel),
            rows,
            columns if isinstance(columns, int) else own_columns,
            own_target,
            ahead and Ahead(start, ahead.step),
            may_overhang,
        )
        evaluator.finish()
        evaluator.writer.attributes += " noinline"
        self.functions.append(evaluator.writer)
        arguments = [*self.evaluator.common, *pointers, *map(self.writer.integer, numbers)]
        self.evaluator.note_fault(self.writer.call(evaluator.writer.name, arguments).binary("ne", GO_ON))

    def _ahead(self, corner: Place) -> Ahead | None:
        """Weights that no cache holds would stall the first tile of rows that reads each panel."""
        tiling: Tiling = self.tiling
        if tiling.streamed is None or tiling.rows == 1:
            return None
        start, size = self.evaluator.panel_of(tiling.streamed, corner)
        step = max(size // typical(product(self.nest.sizes[self.nest.n_outer :])) // _FETCHING_TILES, 1)
        done = self._tiles_done.get()
        self._tiles_done.set(done + 1)
        offset = done.intrinsic("smin", _FETCHING_TILES - 1) * (size // _FETCHING_TILES) + size
        return Ahead(self.writer.element(start, BOOL, offset), step)
