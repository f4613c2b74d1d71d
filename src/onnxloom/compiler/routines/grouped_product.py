"""Products of rows with one of several stored matrices each. Only the matrices that some row picks are read.

A matrix lies in panels of `PANEL_VECTORS` vectors of columns, term after term. A quantized term of a panel is one
vector of words, each with a field for every vector of columns. A lone row widens them in registers. More rows share
a widened chunk on the stack. Both add the same terms in the same order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import FLOAT32, INT32, INT64, Value
from onnxloom.compiler.llvm.writer import Code, Integer, Variable, Writer
from onnxloom.compiler.routines.convention import FAULT, GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.targets.lookups import lookup_lanes, table_lookup
from onnxloom.compiler.targets.target import Target
from onnxloom.executable.arenas import CACHE_LINE
from onnxloom.values import DType

PANEL_VECTORS = 4
# The terms that are widened at a time, and added up before they join the result.
_CHUNK = 128
_PREFETCH_BYTES = 2048


class Format(NamedTuple):
    """Floats have 0 `bits`. Each `block` of terms has a scale, or all have one if that is 0.

    A weight is its field times the scale, plus an offset: a stored one, or that which makes the middle field 0.
    With a codebook, it is the field's entry times the scale.
    """

    bits: int = 0
    block: int = 0
    has_offsets: bool = False
    has_codebook: bool = False

    @property
    def word(self) -> DType:
        return np.dtype(f"u{self.bits * PANEL_VECTORS // 8}") if self.bits else FLOAT32


def panel_width(target: Target) -> int:
    return PANEL_VECTORS * target.vector_bytes // FLOAT32.itemsize


@cache
def grouping_kernel(target: Target) -> Code:
    """Sorts slots by their groups. Gives where each group's start, and each slot with the row that it reads."""
    writer = new_kernel(target)
    n_slots, slots_per_row, n_groups = (argument(writer, position) for position in (1, 2, 3))
    groups, starts, order = (writer.pointer(argument(writer, position)) for position in (4, 5, 6))
    with writer.loop(0, n_groups + 1) as group:
        writer.store(writer.integer(0), starts, group)
    with writer.loop(0, n_slots) as slot:
        group = writer.load(groups, INT64, slot)
        with writer.when((group < 0) | ~(group < n_groups)):
            writer.ret(FAULT)
        writer.store(writer.load(starts, INT64, group) + 1, starts, group)
    with writer.loop(1, n_groups + 1) as group:
        writer.store(writer.load(starts, INT64, group - 1) + writer.load(starts, INT64, group), starts, group)
    # Filling each group from its end turns its end into its start.
    with writer.loop(0, n_slots) as number:
        slot = n_slots - 1 - number
        group = writer.load(groups, INT64, slot)
        place = writer.load(starts, INT64, group) - 1
        writer.store(place, starts, group)
        writer.store(slot, order, place * 2)
        writer.store(slot / slots_per_row, order, place * 2 + 1)
    writer.ret(GO_ON)
    return writer.compile()


@cache
def grouped_product_kernel(target: Target, stored: Format) -> Code:
    """Each task takes some panels of every group, so that tasks are equal however the rows fall."""
    writer = new_kernel(target)
    product = _Product(writer, stored)
    with writer.loop(0, product.n_groups) as group:
        first, end = (writer.load(product.starts, INT64, group + side) for side in (0, 1))
        with (
            writer.when(end > first),
            task_loop(writer, product.n_panels) as panel,
            writer.loop(0, product.depth, _CHUNK) as start,
        ):
            chunk = _Chunk(product.n_panels * group + panel, panel, writer.integer(start), product.depth)
            product.multiply(chunk, first, end)
    writer.ret(GO_ON)
    return writer.compile()


class _Chunk:
    """Some terms of the panel that has this `number` among all, and this `place` in its own matrix."""

    def __init__(self, number: Value, place: Value, start: Value, depth: Value) -> None:
        self.number, self.place = number, place
        self.start, self.stop = start, (start + _CHUNK).intrinsic("smin", depth)


class _Product:
    def __init__(self, writer: Writer, stored: Format) -> None:
        self.writer, self.stored = writer, stored
        self.n_groups, self.n_panels, self.depth = (argument(writer, position) for position in (1, 2, 3))
        self.starts, self.order, self.x, self.result = (writer.pointer(argument(writer, n)) for n in range(4, 8))
        self.weights, self.scales, self.offsets, self.codebook = (
            writer.pointer(argument(writer, position)) for position in range(8, 12)
        )
        self.width = panel_width(writer.target)
        self.lanes = self.width // PANEL_VECTORS
        self.tile_rows = 6 if writer.target.vector_registers >= 32 else 3

    def multiply(self, chunk: _Chunk, first: Value, end: Value) -> None:
        """Adds the chunk's terms to the results of the slots from `first` to `end`."""
        writer = self.writer
        is_alone = (end - first).binary("eq", 1)
        with writer.when(is_alone), self._tile(chunk, first, 1) as (rows, sums), self._terms(chunk) as (term, vectors):
            self._add(rows, sums, term, vectors)
        with writer.when(~is_alone):
            floats = self._as_floats(chunk)
            done = writer.variable(first)
            for height in (self.tile_rows, 2, 1):
                with writer.loop(done.get(), end - (height - 1), height) as slot:
                    if height == self.tile_rows:
                        self._prefetch_rows(chunk, writer.integer(slot + height), end)
                    with self._tile(chunk, slot, height) as (rows, sums), writer.loop(chunk.start, chunk.stop) as term:
                        self._add(rows, sums, term, self._vectors(floats, term * self.width))
                    done.set(writer.integer(slot + height))

    def _vectors(self, base: Value, index: Integer) -> list[Value]:
        starts = range(0, self.width, self.lanes)
        return [self.writer.load(base, FLOAT32, index + start, self.lanes) for start in starts]

    def _store(self, vectors: Sequence[Value], base: Value, index: Integer) -> None:
        for number, vector in enumerate(vectors):
            self.writer.store(vector, base, index + number * self.lanes)

    def _row(self, slot: Integer) -> Value:
        return self.writer.element(self.x, FLOAT32, self.writer.load(self.order, INT64, slot * 2 + 1) * self.depth)

    def _prefetch_rows(self, chunk: _Chunk, first: Value, end: Value) -> None:
        for number in range(self.tile_rows):
            row = self._row((first + number).intrinsic("smin", end - 1))
            for offset in range(0, _CHUNK, CACHE_LINE // FLOAT32.itemsize):
                self.writer.prefetch(row, FLOAT32, chunk.start + offset, level=1)

    @contextmanager
    def _tile(self, chunk: _Chunk, first: Integer, height: int) -> Iterator[tuple[list[Value], list[list[Variable]]]]:
        """The rows of `height` slots, and their sums, which are added to their results in the end."""
        writer = self.writer
        zeros = writer.constant(0, FLOAT32).splat(self.lanes)
        sums = [[writer.variable(zeros) for _ in range(PANEL_VECTORS)] for _ in range(height)]
        yield [self._row(first + number) for number in range(height)], sums
        slots = [writer.load(self.order, INT64, (first + number) * 2) for number in range(height)]
        places = [(slot * self.n_panels + chunk.place) * self.width for slot in slots]
        with writer.when(chunk.start > 0):
            for place, totals in zip(places, sums, strict=True):
                for total, earlier in zip(totals, self._vectors(self.result, place), strict=True):
                    total.set(total.get() + earlier)
        for place, totals in zip(places, sums, strict=True):
            self._store([total.get() for total in totals], self.result, place)

    def _add(self, rows: Sequence[Value], sums: list[list[Variable]], term: Integer, vectors: Sequence[Value]) -> None:
        factors = [self.writer.load(row, FLOAT32, term) for row in rows]
        for column, vector in enumerate(vectors):
            for factor, totals in zip(factors, sums, strict=True):
                totals[column].set(multiply_add(vector, factor, totals[column].get()))

    def _as_floats(self, chunk: _Chunk) -> Value:
        """Where the panel's first term would lie, if all were floats as the chunk's then are."""
        scratch = self.writer.scratch(FLOAT32, _CHUNK * self.width, in_memory=True)
        origin = self.writer.element(scratch, FLOAT32, chunk.start * -self.width)
        with self._terms(chunk) as (term, vectors):
            self._store(vectors, origin, term * self.width)
        return origin

    @contextmanager
    def _terms(self, chunk: _Chunk) -> Iterator[tuple[Integer, list[Value]]]:
        """Loops over the chunk's terms, and gives the weights of each as floats."""
        writer, (bits, block, *_), word = self.writer, self.stored, self.stored.word
        words = self.lanes if bits else self.width
        panel = writer.element(self.weights, word, chunk.number * self.depth * words)
        step = math.gcd(block, _CHUNK)
        with writer.loop(chunk.start, chunk.stop, step) as start:
            first = writer.integer(start)
            widened = self._widening(chunk.number * (self.depth / block) + first / block if block else chunk.number)
            with writer.loop(first, (first + step).intrinsic("smin", chunk.stop)) as term:
                for ahead in range(0, words, CACHE_LINE // word.itemsize):
                    writer.prefetch(panel, word, term * words + (ahead + _PREFETCH_BYTES // word.itemsize))
                if bits:
                    yield term, widened(writer.load(panel, word, term * words, words).cast(INT32))
                else:
                    yield term, self._vectors(panel, term * words)

    def _widening(self, block: Value) -> Callable[[Value], list[Value]]:
        """From a vector of words to their weights, within the block of this number."""
        bits, mask = self.stored.bits, (1 << self.stored.bits) - 1
        if not bits:
            return lambda _: []
        scales = self._vectors(self.scales, block * self.width)
        if self.stored.has_codebook:
            look_up = self._codebook_lookup()
            return lambda words: [look_up((words >> (n * bits)) & mask) * scale for n, scale in enumerate(scales)]
        if self.stored.has_offsets:
            offsets = self._vectors(self.offsets, block * self.width)
        else:
            offsets = [scale * -(1 << bits - 1) for scale in scales]
        # A field stays where it is in its word, and its scale makes up for that. Only one with the sign bit moves.
        shifts = [shift if shift + bits < 32 else 0 for shift in range(0, PANEL_VECTORS * bits, bits)]
        factors = [scale * 2.0**-shift for scale, shift in zip(scales, shifts, strict=True)]

        def widened(words: Value) -> list[Value]:
            fields = [(words >> (n * bits - shift)) & (mask << shift) for n, shift in enumerate(shifts)]
            return [multiply_add(f.cast(FLOAT32), a, b) for f, a, b in zip(fields, factors, offsets, strict=True)]

        return widened

    def _codebook_lookup(self) -> Callable[[Value], Value]:
        size = 1 << self.stored.bits
        if lookup_lanes(self.writer.target, FLOAT32, size) == self.lanes:
            return table_lookup(self.codebook, FLOAT32, size)
        return lambda codes: self.writer.load(self.codebook, FLOAT32, codes, self.lanes)
