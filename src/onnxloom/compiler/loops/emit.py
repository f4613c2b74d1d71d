"""Writes the loops of a nest, as its tiling asks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

from onnxloom.compiler.formulas import product, typical
from onnxloom.compiler.llvm.values import INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Code, Integer, Writer
from onnxloom.compiler.loops.evaluate import Evaluator, Place
from onnxloom.compiler.loops.nest import Nest
from onnxloom.compiler.loops.sums import Sums, divided
from onnxloom.compiler.loops.tiling import Tiling
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel, number_argument
from onnxloom.dims import Dim

# A larger tile gets a function of its own. Otherwise the epilogue's constants would push its sums out of registers.
_LARGEST_INLINE_TILE = 8
# The elements of a row that one thread takes at least.
_LONGEST_UNIT = 4096


@lru_cache(maxsize=4096)
def compile_nest(nest: Nest, tiling: Tiling, divisible: bool) -> tuple[Code, tuple[Dim, ...]]:
    """The kernel, and the sizes that it takes after its buffers."""
    loops = _Loops(nest, tiling, divisible)
    loops.write()
    kernel, evaluator = new_kernel(nest.target), loops.evaluator
    arguments = [argument(kernel, position) for position in range(evaluator.first_scalar)]
    arguments += (number_argument(kernel, position) for position in range(len(arguments), len(evaluator.common)))
    arguments[: evaluator.n_buffers] = map(kernel.pointer, arguments[: evaluator.n_buffers])
    kernel.give(kernel.call(loops.writer.name, [*arguments, *kernel.parameters[2:]]))
    return kernel.compile(loops.writer, *loops.tile_functions), evaluator.sizes


class _Loops:
    def __init__(self, nest: Nest, tiling: Tiling, divisible: bool) -> None:
        self.nest, self.tiling, self.divisible = nest, tiling, divisible
        self.evaluator = Evaluator(nest, "loops", [INT64, INT64])
        self.sums, self.writer = Sums(self.evaluator, tiling), self.evaluator.writer
        self.tile_functions: list[Writer] = []
        self._unit = self.writer.variable(self.writer.integer(0))
        self._share: tuple[Value, Value] | None = None

    def write(self) -> None:
        nest, tiling = self.nest, self.tiling
        others = [axis for axis in nest.outer_axes if axis not in (tiling.vector_axis, tiling.row_axis)]
        target = nest.ops[-1].address
        assert target is not None
        others.sort(key=lambda axis: -abs(typical(target.strides[axis])))
        if nest.reduction is not None and tiling.along is None:
            self._write_tiles(others)
        else:
            self._write_vectors(others)
        self.evaluator.finish()

    def _divide(self, counts: Sequence[Integer]) -> None:
        """Gives this call a stretch of the units of work, of which there are as many as the product of `counts`."""
        if self.divisible:
            share, shares = self.evaluator.extra
            units = self.writer.integer(product(counts))  # type: ignore[arg-type]
            first, stop = self.writer.variable(self.writer.integer(0)), self.writer.variable(units)
            # Dividing takes as long as a small kernel.
            with self.writer.when(shares > 1):
                first.set(units * share / shares)
                stop.set(units * (share + 1) / shares)
            self._share = first.get(), stop.get()

    @contextmanager
    def _unit_of_work(self) -> Iterator[None]:
        if self._share is None:
            yield
            return
        unit = self._unit.get()
        self._unit.set(unit + 1)
        with self.writer.when(unit.binary("ge", self._share[0]) & (unit < self._share[1])):
            yield

    def _write_vectors(self, others: list[int]) -> None:
        sums, axis, along = self.sums, self.tiling.vector_axis, self.tiling.along
        counts = [sums.size(other) for other in others]
        size, piece = sums.size(axis), _LONGEST_UNIT if along is None else self.tiling.lanes
        self._divide([*counts, _pieces(size, piece)])
        with sums.plain_loops(others, Place()) as outer:
            if along is None:
                is_cut = self.divisible and not (isinstance(size, int) and size <= piece)
                with self.writer.loop(0, size if is_cut else 1, piece) as start, self._unit_of_work():
                    count = self.writer.integer(size - start).intrinsic("smin", piece) if is_cut else size
                    for place, _ in sums.vectors(outer, axis, start, count):
                        self.evaluator.store(place)
                return
            for place, count in sums.vectors(outer, axis, 0, sums.size(axis)):
                with self._unit_of_work():
                    self.evaluator.store(place, sums.row_totals(place, count))

    def _write_tiles(self, others: list[int]) -> None:
        """Rows are the innermost loop, so that the operand that they share stays in cache."""
        sums, tiling, axis = self.sums, self.tiling, self.tiling.vector_axis
        shared = [op.address for op in self.nest.body if op.address and axis is not None and op.address.strides[axis]]
        inner = [] if tiling.row_axis is None else [a for a in others if all(s.strides[a] == 0 for s in shared)]
        size, width = sums.size(axis), tiling.lanes * tiling.vectors
        whole, rest = divided(size, width)
        n_tiles = _pieces(whole, width) + _pieces(rest, width if isinstance(rest, int) else tiling.lanes)
        self._divide([*map(sums.size, others), n_tiles, _pieces(sums.size(tiling.row_axis), tiling.rows)])
        with sums.plain_loops((other for other in others if other not in inner), Place()) as outer:
            for start, count in self._column_tiles(whole, rest, width):
                with sums.plain_loops(inner, replace(outer, tile_start=start).at(axis, start)) as place:
                    self._write_rows(place, count)

    def _column_tiles(self, whole: Integer, rest: Integer, width: int) -> Iterator[tuple[Integer, Integer]]:
        """Where each tile starts, and its width. A width known only at run time is one vector at most."""
        if whole != 0:
            with self.writer.loop(0, whole, width) as start:
                yield start, width
        if isinstance(rest, Value):
            with self.writer.loop(whole, size := whole + rest, self.tiling.lanes) as start:
                yield start, self.writer.integer(size - start).intrinsic("smin", self.tiling.lanes)
        elif rest:
            yield whole, rest

    def _write_rows(self, place: Place, columns: Integer) -> None:
        writer, tiling, dtype, start = self.writer, self.tiling, self.sums.dtype, place.tile_start
        size, width = self.sums.size(tiling.row_axis), tiling.lanes * tiling.vectors
        spilled = writer.scratch(dtype, tiling.rows * width)
        with writer.loop(0, size, tiling.rows) as first, self._unit_of_work():
            rows = self._sum_rows(place, first, columns, spilled)
            with writer.loop(0, rows) as row:
                in_row = place.at(tiling.row_axis, first + row)
                for vector, _ in self.sums.vectors(in_row, tiling.vector_axis, start, columns):
                    column = 0 if vector.axis is None else vector.position[vector.axis] - start
                    self.evaluator.store(vector, writer.load(spilled, dtype, row * width + column, tiling.lanes))

    def _sum_rows(self, place: Place, first: Integer, columns: Integer, spilled: Value) -> Integer:
        """Sums the tile of rows from `first` on into `spilled`, and gives how many they are."""
        writer, tiling, size = self.writer, self.tiling, self.sums.size(self.tiling.row_axis)
        corner = place.at(tiling.row_axis, first)
        if tiling.rows == 1 or (isinstance(size, int) and size % tiling.rows == 0):
            self._sum_tile(corner, tiling.rows, columns, spilled)
            return tiling.rows
        rows = writer.integer(size - first).intrinsic("smin", tiling.rows)
        with writer.when(rows.binary("eq", tiling.rows)):
            self._sum_tile(corner, tiling.rows, columns, spilled)
        with writer.when(rows < tiling.rows):
            if isinstance(size, int):
                self._sum_tile(corner, size % tiling.rows, columns, spilled)
            else:
                # Pairs read the shared operand half as often as single rows.
                done: Integer = 0
                for count in (2, 1) if tiling.rows > 2 else (1,):
                    with writer.loop(done, done := divided(rows, count)[0], count) as row:
                        target = writer.element(spilled, self.sums.dtype, row * (tiling.lanes * tiling.vectors))
                        self._sum_tile(place.at(tiling.row_axis, first + row), count, columns, target)
        return rows

    def _sum_tile(self, corner: Place, rows: int, columns: Integer, target: Value) -> None:
        if rows * self.tiling.vectors <= _LARGEST_INLINE_TILE:
            self.sums.tile(corner, rows, columns, target)
            return
        numbers = [columns, corner.tile_start, *corner.position.values()]
        evaluator = Evaluator(self.nest, f"tile{len(self.tile_functions)}", [POINTER, *[INT64] * len(numbers)])
        own_target, own_columns, tile_start, *position = evaluator.extra
        own_corner = Place(dict(zip(corner.position, position, strict=True)), tile_start=tile_start)
        Sums(evaluator, self.tiling).tile(
            own_corner, rows, columns if isinstance(columns, int) else own_columns, own_target
        )
        evaluator.finish()
        evaluator.writer.attributes += " noinline"
        self.tile_functions.append(evaluator.writer)
        arguments = [*self.evaluator.common, target, *map(self.writer.integer, numbers)]
        self.evaluator.note_fault(self.writer.call(evaluator.writer.name, arguments).binary("ne", GO_ON))


def _pieces(size: Integer, piece: int) -> Integer:
    return -(-size // piece) if isinstance(size, int) else (size + (piece - 1)) / piece
