"""Fills the masks of a block of rows, as `forests.mask_table` describes them.

Row r is bit r // mask_bytes of byte r % mask_bytes. So transposing eight masks gives a byte for each row, in order.
"""

import numpy as np

from onnxloom.compiler.llvm.values import Value
from onnxloom.compiler.llvm.writer import Integer
from onnxloom.compiler.routines.forest_call import BYTE, UINT32, ForestCall, Record, shifted, unsigned_at
from onnxloom.forests.block_table import BlockKind
from onnxloom.forests.mask_table import FAN_OUT, LEVEL_BITS
from onnxloom.forests.records import SEARCH, TERM

WORD = np.dtype(np.uint64)
# So many vectors of keys are compared in the time that one key takes for a level of a search, or for its mark.
_COMPARED_VECTORS = 3
_ROOT_VECTORS = 4


class Masks:
    """An array of masks, each a vector of words. Places in it are in bytes."""

    def __init__(self, start: Value, mask_bytes: int) -> None:
        self.start = start
        self.writer = start.writer
        self.mask_bytes = mask_bytes
        self.empty = self.writer.constant(0, WORD).splat(mask_bytes // WORD.itemsize)

    def __getitem__(self, place: Integer) -> Value:
        return self.writer.load(shifted(self.start, place), WORD, 0, self.empty.lanes)

    def __setitem__(self, place: Integer, mask: Value) -> None:
        self.writer.store(mask, shifted(self.start, place))

    def after(self, count: Integer) -> "Masks":
        return Masks(shifted(self.start, count * self.mask_bytes), self.mask_bytes)


def fill_masks(call: ForestCall, kind: BlockKind, masks: Masks, first: Value, rows: Value, keys: Value) -> None:
    """At `keys` is room for a key and a rank of each row."""
    writer = call.writer
    ranks = writer.element(keys, call.dtype, 8 * kind.mask_bytes)
    n_terms = writer.variable(call.numbers["n_plain_terms"])
    with writer.loop(0, call.numbers["n_searches"]) as number:
        search = Record(call.table("searches"), SEARCH, number)
        has_nan = _fill_keys(call, search["column"], first, rows, keys)
        n_terms.set(has_nan.select(call.numbers["n_terms"], n_terms.get()))
        compared_bytes = search["n_bounds"] * (rows + kind.mask_bytes) * call.dtype.itemsize
        are_few = compared_bytes < rows * (search["n_levels"] + 1) * (_COMPARED_VECTORS * writer.target.vector_bytes)
        with writer.when(are_few):
            _compare(call, search, rows, keys, masks.after(search["first_mask"]))
        with writer.when(~are_few):
            _rank(call, search, rows, keys, ranks)
            _mark(masks.after(search["first_mask"] - 1), search["n_bounds"], rows, ranks)
    masks[0] = masks.empty
    if kind.has_terms:
        terms = call.table("terms")
        mixed = writer.variable(masks.empty)
        with writer.loop(0, n_terms.get()) as number:
            term = Record(terms, TERM, number)
            mixed.set((mixed.get() & (term["is_first"] - 1).cast(WORD)) ^ masks[term["source"]])
            masks[term["out"]] = mixed.get()


def _fill_keys(call: ForestCall, column: Value, first: Value, rows: Value, keys: Value) -> Value:
    """Gives whether a cell may be NaN. The spare lanes of the last vector can only make that true without need."""
    writer = call.writer
    lanes = call.writer.target.vector_bytes // call.dtype.itemsize
    source = writer.element(call.x, call.dtype, first * call.width + (column >> 1))
    with writer.loop(0, rows) as row:
        writer.store(writer.load(source, call.dtype, call.width * row), keys, row)
    gaps = writer.variable(writer.constant(0, call.signed_dtype).splat(lanes))
    with writer.loop(0, rows, lanes) as row:
        cells = writer.load(keys, call.dtype, row, lanes)
        gaps.set(gaps.get() | -cells.is_nan().cast(call.signed_dtype))
        writer.store(call.signed_keys(cells, column), keys, row)
    return (gaps.get() < 0).any()


def _compare(call: ForestCall, search: Record, rows: Value, keys: Value, masks: Masks) -> None:
    """Compares each bound with all the keys. The last rows go first, as their bit is shifted furthest."""
    writer, signed, size = call.writer, call.signed_dtype, masks.mask_bytes
    bounds = writer.element(call.table("bounds"), signed, search["last_level"])
    last = (rows - 1) & -size
    with writer.loop(0, search["n_bounds"]) as number:
        bound = writer.load(bounds, signed, number)
        bits = writer.variable(writer.constant(0, signed).splat(size))
        with writer.loop(0, rows, size) as passed:
            is_above = writer.load(keys, signed, last - passed, size) > bound
            bits.set(bits.get() + bits.get() + is_above.cast(signed))
        masks[number * size] = bits.get().cast(BYTE)


def _rank(call: ForestCall, search: Record, rows: Value, keys: Value, ranks: Value) -> None:
    """Counts the bounds below each key, a level of the search for all rows at a time."""
    writer = call.writer
    signed = call.signed_dtype
    bounds = call.table("bounds")
    n_levels = search["n_levels"]
    n_bounds = search["n_bounds"]
    root = writer.element(bounds, signed, search["first_bound"])
    # All rows meet the same bounds at the root, so there the lanes are rows.
    lanes = _ROOT_VECTORS * writer.target.vector_bytes // signed.itemsize
    with writer.loop(0, rows, lanes) as row:
        own = writer.load(keys, signed, row, lanes)
        below = writer.variable(writer.constant(0, signed).splat(lanes))
        with writer.loop(0, n_bounds >> ((n_levels - 1) * LEVEL_BITS)) as number:
            below.set(below.get() + (own > writer.load(root, signed, number)).cast(signed))
        writer.store(below.get().cast(UINT32), ranks, row)
    start = writer.variable(search["first_bound"] + FAN_OUT)
    with writer.loop(1, n_levels) as depth:
        level = writer.element(bounds, signed, start.get())
        with writer.loop(0, rows) as row:
            passed = unsigned_at(ranks, row) * FAN_OUT
            is_below = writer.load(level, signed, passed, FAN_OUT) < writer.load(keys, signed, row)
            writer.store((passed + is_below.count()).cast(UINT32), ranks, row)
        start.set(start.get() + ((n_bounds >> ((n_levels - depth) * LEVEL_BITS)) + 1) * FAN_OUT)


def _mark(by_rank: Masks, n_bounds: Value, rows: Value, ranks: Value) -> None:
    """Sets each row's bit in the mask of its rank, and then in all those before it."""
    writer, size = by_rank.writer, by_rank.mask_bytes
    with writer.loop(size, n_bounds * size + 1, size) as place:
        by_rank[place] = by_rank.empty
    with writer.loop(0, rows, size) as first:
        bit = (writer.integer(1) << (writer.integer(first) >> (size.bit_length() - 1))).cast(BYTE)
        own = writer.element(ranks, UINT32, first)
        with writer.loop(0, (rows - first).intrinsic("smin", size)) as byte:
            place = unsigned_at(own, byte) * size + byte
            writer.store(writer.load(by_rank.start, BYTE, place) | bit, by_rank.start, place)
    above = writer.variable(by_rank.empty)
    with writer.loop(0, n_bounds) as passed:
        place = (n_bounds - passed) * size
        above.set(above.get() | by_rank[place])
        by_rank[place] = above.get()
