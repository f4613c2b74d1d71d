"""Writes the loops of a nest, as its tiling asks."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache

from onnxloom.compiled.formulas import typical
from onnxloom.compiled.loops.evaluate import Evaluator, Place
from onnxloom.compiled.loops.nest import Nest
from onnxloom.compiled.loops.operations import OPERATIONS, neutral
from onnxloom.compiled.loops.tiling import Tiling
from onnxloom.compiled.native.interpreter import argument
from onnxloom.compiled.native.values import INT32, POINTER, Value
from onnxloom.compiled.native.writer import Integer, Variable, Writer
from onnxloom.dims import Dim

# Sums of one row that run side by side, to hide the latency of an addition.
_CHAINS = 4


@lru_cache(maxsize=4096)
def compile_nest(nest: Nest, tiling: Tiling) -> tuple[int, tuple[Dim, ...]]:
    """The kernel's address, and the sizes that it takes after its buffers."""
    loops = _Loops(nest, tiling)
    loops.write()
    kernel = Writer("kernel", [POINTER, POINTER])
    arguments = [argument(kernel, position) for position in range(len(loops.writer.parameters))]
    arguments[: loops.evaluator.n_buffers] = map(kernel.pointer, arguments[: loops.evaluator.n_buffers])
    kernel.give(kernel.call(loops.writer.name, arguments))
    return kernel.compile(loops.writer), loops.evaluator.sizes


class _Loops:
    """A method that yields places writes a loop around what its caller writes for each, so it may yield more than
    once: for the whole vectors and for the masked rest."""

    def __init__(self, nest: Nest, tiling: Tiling) -> None:
        self.nest, self.tiling = nest, tiling
        self.evaluator = Evaluator(nest)
        self.writer = self.evaluator.writer
        self.reduction = nest.ops[-1 if nest.reduction is None else nest.reduction]

    def write(self) -> None:
        nest, tiling = self.nest, self.tiling
        others = [axis for axis in nest.outer_axes if axis not in (tiling.vector_axis, tiling.row_axis)]
        target = nest.ops[-1].address
        assert target is not None
        others.sort(key=lambda axis: -abs(typical(target.strides[axis])))
        if nest.reduction is not None and tiling.along is None:
            self._write_tiles(others)
        else:
            with self._plain_loops(others, Place()) as outer:
                for place, count in self._vectors(outer, tiling.vector_axis, 0, self._size(tiling.vector_axis)):
                    self.evaluator.store(place, None if tiling.along is None else self._row_totals(place, count))
        self.evaluator.finish()

    def _size(self, axis: int | None) -> Integer:
        return 1 if axis is None else self.evaluator.size(self.nest.sizes[axis])

    @contextmanager
    def _plain_loops(self, axes: Iterable[int], place: Place) -> Iterator[Place]:
        with ExitStack() as stack:
            for axis in axes:
                place = place.at(axis, stack.enter_context(self.writer.loop(0, self._size(axis))))
            yield place.in_new_block()

    def _vectors(
        self, place: Place, axis: int | None, start: Integer, count: Integer
    ) -> Iterator[tuple[Place, Integer]]:
        """`count` positions from `start` on, as vectors, each with the number of its real lanes."""
        lanes = self.tiling.along_lanes if axis is not None and axis == self.tiling.along else self.tiling.lanes
        place, (whole, rest) = replace(place, axis=axis, lanes=lanes, mask=None), _divided(count, lanes)
        if whole != 0:
            with self.writer.loop(start, start + whole, lanes) as index:
                yield place.at(axis, index).in_new_block(), lanes
        if rest != 0:
            with self.writer.when(self.writer.integer(rest) > 0):
                last = replace(place, mask=self._first_lanes(rest, lanes))
                yield last.at(axis, start + whole).in_new_block(), rest

    def _first_lanes(self, count: Integer, lanes: int) -> Value:
        return self.writer.vector(range(lanes), INT32) < self.writer.integer(count).cast(INT32)

    def _new_total(self, lanes: int) -> Variable:
        start = self.writer.constant(neutral(self.reduction.detail, self.reduction.dtype), self.reduction.dtype)
        return self.writer.variable(start.spread(lanes))

    def _join(self, a: Value, b: Value) -> Value:
        return OPERATIONS[self.reduction.detail](a, b)

    def _row_totals(self, place: Place, count: Integer) -> Value:
        """Sums each of `count` neighbours as a vector, then folds those vectors into one with a lane for each."""
        writer, lanes, dtype = self.writer, self.tiling.along_lanes, self.reduction.dtype
        if place.axis is None:
            total = self._partial_sums(place)
            while total.lanes > 1:
                half = total.lanes // 2
                total = self._join(total.shuffle(total, range(half)), total.shuffle(total, range(half, 2 * half)))
            return total
        partials = writer.scratch(dtype, lanes * lanes)
        if place.mask is not None:
            writer.store(writer.constant(0, dtype).spread(lanes * lanes), partials)
        with writer.loop(0, count) as lane:
            row = place.at(place.axis, place.position[place.axis] + lane)
            writer.store(self._partial_sums(row), partials, lane * lanes)
        totals = [writer.load(partials, dtype, lane * lanes, lanes) for lane in range(lanes)]
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        while len(totals) > 1:
            pairs = zip(totals[::2], totals[1::2], strict=True)
            totals = [self._join(a.shuffle(b, evens), a.shuffle(b, odds)) for a, b in pairs]
        return totals[0]

    def _partial_sums(self, row: Place) -> Value:
        along, lanes = self.tiling.along, self.tiling.along_lanes
        assert along is not None
        size = self._size(along)
        unrolled = typical(self.nest.sizes[along]) >= _CHAINS * lanes and len(self.nest.body) < 8
        totals = [self._new_total(lanes) for _ in range(_CHAINS if unrolled else 1)]
        with self._plain_loops((axis for axis in self.nest.reduced_axes if axis != along), row) as outer:
            whole, rest = _divided(size, _CHAINS * lanes) if unrolled else (0, size)
            if unrolled:
                with self.writer.loop(0, whole, _CHAINS * lanes) as index:
                    place = replace(outer, axis=along, lanes=lanes, mask=None).in_new_block()
                    for chain, total in enumerate(totals):
                        total.set(self.evaluator.joined(total.get(), place.at(along, index + chain * lanes)))
            for place, _ in self._vectors(outer, along, whole, rest):
                before = totals[0].get()
                after = self.evaluator.joined(before, place)
                totals[0].set(after if place.mask is None else place.mask.select(after, before))
        result = totals[0].get()
        for total in totals[1:]:
            result = self._join(result, total.get())
        return result

    def _write_tiles(self, others: list[int]) -> None:
        """Rows are the innermost loop, so that the operand that they share stays in cache."""
        tiling, axis = self.tiling, self.tiling.vector_axis
        shared = [op.address for op in self.nest.body if op.address and axis is not None and op.address.strides[axis]]
        inner = [] if tiling.row_axis is None else [a for a in others if all(s.strides[a] == 0 for s in shared)]
        width = tiling.lanes * tiling.vectors
        with self._plain_loops((other for other in others if other not in inner), Place()) as outer:
            for start, count in self._column_tiles(self._size(axis), width):
                with self._plain_loops(inner, replace(outer, tile_start=start)) as place:
                    self._write_rows(place, start, count)

    def _column_tiles(self, size: Integer, width: int) -> Iterator[tuple[Integer, Integer]]:
        """Where each tile starts, and its width. A width known only at run time is one vector at most."""
        whole, rest = _divided(size, width)
        if whole != 0:
            with self.writer.loop(0, whole, width) as start:
                yield start, width
        if isinstance(rest, Value):
            with self.writer.loop(whole, size, self.tiling.lanes) as start:
                yield start, self.writer.integer(size - start).intrinsic("smin", self.tiling.lanes)
        elif rest:
            yield whole, rest

    def _write_rows(self, place: Place, start: Integer, columns: Integer) -> None:
        writer, tiling, dtype = self.writer, self.tiling, self.reduction.dtype
        size, width = self._size(tiling.row_axis), tiling.lanes * tiling.vectors
        spilled = writer.scratch(dtype, tiling.rows * width)

        def sum_tile(first: Integer, rows: int, first_spilled: Integer) -> None:
            for row, totals in enumerate(self._tile_totals(place, first, rows, start, columns)):
                for vector, total in enumerate(totals):
                    writer.store(total.get(), spilled, (first_spilled + row) * width + vector * tiling.lanes)

        with writer.loop(0, size, tiling.rows) as first:
            rows: Integer = tiling.rows
            if tiling.rows == 1 or (isinstance(size, int) and size % tiling.rows == 0):
                sum_tile(first, tiling.rows, 0)
            else:
                rows = writer.integer(size - first).intrinsic("smin", tiling.rows)
                with writer.when(rows.binary("eq", tiling.rows)):
                    sum_tile(first, tiling.rows, 0)
                with writer.when(rows < tiling.rows):
                    if isinstance(size, int):
                        sum_tile(first, size % tiling.rows, 0)
                    else:
                        with writer.loop(0, rows) as row:
                            sum_tile(first + row, 1, row)
            with writer.loop(0, rows) as row:
                for vector, _ in self._vectors(
                    place.at(tiling.row_axis, first + row), tiling.vector_axis, start, columns
                ):
                    column = 0 if vector.axis is None else vector.position[vector.axis] - start
                    self.evaluator.store(vector, writer.load(spilled, dtype, row * width + column, tiling.lanes))

    def _tile_totals(
        self, place: Place, first: Integer, rows: int, start: Integer, columns: Integer
    ) -> list[list[Variable]]:
        tiling, lanes = self.tiling, self.tiling.lanes
        offsets = range(0, columns if isinstance(columns, int) else 1, lanes)
        ragged = not isinstance(columns, int) or columns % lanes
        masks = [self._first_lanes(columns - o, lanes) if ragged and o == offsets[-1] else None for o in offsets]
        row_indices, column_indices = [first + row for row in range(rows)], [start + offset for offset in offsets]
        totals = [[self._new_total(lanes) for _ in offsets] for _ in row_indices]
        with self._plain_loops(self.nest.reduced_axes, replace(place, axis=tiling.vector_axis, lanes=lanes)) as step:
            for row, row_totals in zip(row_indices, totals, strict=True):
                for column, mask, total in zip(column_indices, masks, row_totals, strict=True):
                    cell = replace(step, mask=mask).at(tiling.row_axis, row).at(tiling.vector_axis, column)
                    total.set(self.evaluator.joined(total.get(), cell))
        return totals


def _divided(size: Integer, piece: int) -> tuple[Integer, Integer]:
    """How much of `size` whole pieces cover, and the rest."""
    if piece == 1:
        return size, 0
    rest = size % piece if isinstance(size, int) else size.binary("rem", piece)
    return size - rest, rest
