"""Products of rounded rows with one of several block-quantized matrices each, on integers.

A matrix lies in panels of `PANEL_VECTORS` vectors of columns. For each chunk of terms a panel has a few vectors of
words, and shifting a word by a field brings its next terms into place. A row's result does not depend on the others.
"""

import itertools
from functools import cache
from typing import NamedTuple

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import FLOAT32, INT32, INT64, UINT8, Value
from onnxloom.compiler.llvm.writer import Code, Integer, Variable, Writer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.targets.instructions import (
    add_dot_products,
    add_halves,
    add_int16_products,
    add_pair_sums,
    pinned,
)
from onnxloom.compiler.targets.target import Target
from onnxloom.executable.arenas import CACHE_LINE
from onnxloom.values import DType

PANEL_VECTORS = 2
_TILE_ROWS = (4, 2, 1)
_PREFETCH_BYTES = 1024


class BlockFormat(NamedTuple):
    """A row's `chunk` of terms fills `row_words` words, which `dot` multiplies. `n_chunks` of them share a scale.

    Unless it has zero points of `zero_dtype`, one zero point serves all, and the rows' sums have been multiplied by it.
    """

    bits: int
    dot: str
    chunk: int
    row_words: int
    n_chunks: int
    zero_dtype: DType | None

    @property
    def weight_words(self) -> int:
        return self.chunk * self.bits // 32

    @property
    def field_mask(self) -> int:
        """The lowest field in each part of a word."""
        part_bits = 32 * self.row_words // self.chunk
        return sum(((1 << self.bits) - 1) << shift for shift in range(0, 32, part_bits))


def rounded_panel_width(target: Target) -> int:
    return PANEL_VECTORS * target.vector_bytes // INT32.itemsize


@cache
def rounded_experts_kernel(target: Target, stored: BlockFormat) -> Code:
    """Each task takes some panels of every group, so that tasks are equal however the rows fall."""
    writer = new_kernel(target)
    product = _Product(writer, stored)
    with writer.loop(0, product.n_groups) as group:
        first, end = (writer.load(product.starts, INT64, group + side) for side in (0, 1))
        with writer.when(end > first), task_loop(writer, product.n_panels) as panel:
            done = writer.variable(first)
            for height in _TILE_ROWS:
                with writer.loop(done.get(), end - (height - 1), height) as slot:
                    product.write_tile(group, panel, slot, height)
                    done.set(writer.integer(slot + height))
    writer.ret(GO_ON)
    return writer.compile()


class _Product:
    def __init__(self, writer: Writer, stored: BlockFormat) -> None:
        self.writer, self.stored = writer, stored
        self.n_groups, self.n_panels, self.n_blocks = (argument(writer, position) for position in (1, 2, 3))
        pointers = (writer.pointer(argument(writer, position)) for position in itertools.count(4))
        self.starts, self.order, self.result = itertools.islice(pointers, 3)
        self.parts, self.steps, self.sums = itertools.islice(pointers, 3)
        self.weights, self.scales, self.zeros = itertools.islice(pointers, 3)
        self.width = rounded_panel_width(writer.target)
        self.lanes = self.width // PANEL_VECTORS
        self.columns = range(0, self.width, self.lanes)

    def write_tile(self, group: Integer, panel: Value, first: Integer, height: int) -> None:
        """Gives the `height` slots from `first` on their results in one panel."""
        writer, n_chunks = self.writer, self.stored.n_chunks
        slots = [writer.load(self.order, INT64, (first + number) * 2) for number in range(height)]
        rows = [writer.load(self.order, INT64, (first + number) * 2 + 1) for number in range(height)]
        zeros = writer.constant(0, FLOAT32).splat(self.lanes)
        totals = [[writer.variable(zeros) for _ in self.columns] for _ in rows]
        with writer.loop(0, self.n_blocks) as block, writer.loop(0, n_chunks) as chunk:
            own_block = (self.n_panels * group + panel) * self.n_blocks + block
            row_blocks = [row * self.n_blocks + block for row in rows]
            sums = self._chunk_sums(own_block * n_chunks + chunk, [own * n_chunks + chunk for own in row_blocks])
            writer.prefetch(self.scales, FLOAT32, own_block * self.width + _PREFETCH_BYTES // FLOAT32.itemsize, level=1)
            for row_block, row_sums, row_totals in zip(row_blocks, sums, totals, strict=True):
                self._add_chunk(own_block, row_block, chunk, row_sums, row_totals)
        for slot, row_totals in zip(slots, totals, strict=True):
            for column, total in zip(self.columns, row_totals, strict=True):
                writer.store(total.get(), self.result, (slot * self.n_panels + panel) * self.width + column)

    def _chunk_sums(self, chunk: Value, row_chunks: list[Value]) -> list[list[Value]]:
        """The integer products of a panel's chunk with each row's, by the row and the vector of columns."""
        writer, stored = self.writer, self.stored
        n_fields = stored.row_words // stored.weight_words
        words = writer.element(self.weights, INT32, chunk * (stored.weight_words * self.width))
        for offset in range(0, stored.weight_words * self.width * INT32.itemsize, CACHE_LINE):
            writer.prefetch(words, UINT8, offset + _PREFETCH_BYTES, level=1)
        rows = [writer.element(self.parts, INT32, own * stored.row_words) for own in row_chunks]
        sums: dict[tuple[int, int], Value] = {}
        for word in range(stored.weight_words):
            vectors = [writer.load(words, INT32, word * self.width + column, self.lanes) for column in self.columns]
            for field in range(n_fields):
                weights = [(own >> field * stored.bits) & stored.field_mask if n_fields > 1 else own for own in vectors]
                for row, start in enumerate(rows):
                    data = writer.load(start, INT32, word * n_fields + field)
                    for vector, own in enumerate(weights):
                        sums[row, vector] = pinned(self._added(sums.get((row, vector)), own, data), in_order=True)
        return [[sums[row, vector] for vector in range(PANEL_VECTORS)] for row in range(len(rows))]

    def _added(self, total: Value | None, weights: Value, data: Value) -> Value:
        if self.stored.dot == "narrow_dot":
            return add_pair_sums(total, weights, data)
        add = add_dot_products if self.stored.dot == "dot" else add_int16_products
        return add(0 if total is None else total, weights, data)

    def _add_chunk(
        self, block: Value, row_block: Value, chunk: Integer, sums: list[Value], totals: list[Variable]
    ) -> None:
        writer, stored = self.writer, self.stored
        step = writer.load(self.steps, FLOAT32, row_block)
        row_sum = writer.load(self.sums, FLOAT32, row_block * stored.n_chunks + chunk)
        for column, own, total in zip(self.columns, sums, totals, strict=True):
            place = block * self.width + column
            product = (add_halves(0, own) if stored.dot == "narrow_dot" else own).cast(FLOAT32)
            if stored.zero_dtype is not None:
                zeros = writer.load(self.zeros, stored.zero_dtype, place, self.lanes).cast(INT32).cast(FLOAT32)
                product = multiply_add(zeros, row_sum, product)
            else:
                product += row_sum
            total.set(multiply_add(product, writer.load(self.scales, FLOAT32, place, self.lanes) * step, total.get()))
