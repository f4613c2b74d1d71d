"""Walks trees with no branch on the data, several walkers at a time so that their loads overlap.

An item is one row in one tree. Many rows take one tree at a time, which then stays in cache; one row takes all trees.
`forests.walk_table` describes the slots.
"""

import math
from typing import NamedTuple

from onnxloom.compiler.llvm.values import FLOAT32, FLOAT64, INT32, INT64, Value
from onnxloom.compiler.llvm.writer import Integer, Variable
from onnxloom.compiler.routines.forest_call import BYTE, UINT32, ForestCall, Record, shifted, unsigned_at
from onnxloom.forests.records import VOTE
from onnxloom.forests.votes import Tally

WALKERS = 8
_LATER_STEPS = 4
_PREFETCHED_PER_ROW = 256
_LARGEST_PREFETCH = 512 << 10
_CACHE_LINE = 64
# Looking for NaN reads whole rows, which does not pay if the trees use only a few of their cells.
_MOST_CELLS_PER_COLUMN = 8


class WalkKind(NamedTuple):
    """What the kernel is specialised to. `has_twins` says that some feature has two columns of keys."""

    tally: Tally
    shift: int
    has_twins: bool


def walk_scratch_bytes(rows: int, row_bytes: int, items: int) -> int:
    return rows * row_bytes + 3 * UINT32.itemsize * (items + 2 * WALKERS)


class ForestWalk:
    def __init__(self, call: ForestCall, kind: WalkKind, first: Value) -> None:
        """For the rows from `first` on."""
        self.call = call
        self.writer = call.writer
        self.first = first
        self.tally = kind.tally
        self.shift = kind.shift
        numbers = call.numbers
        self.slots = call.table("slots")
        self.most_rows = numbers["walk_rows"]
        self.n_columns = numbers["n_columns"]
        self.column_mask: Integer = (1 << kind.shift) - 1
        if kind.has_twins:
            is_plain = self._lacks_nan()
            self.most_rows = is_plain.select(numbers["plain_walk_rows"], self.most_rows)
            self.n_columns = is_plain.select(numbers["n_plain_columns"], self.n_columns)
            self.column_mask = is_plain.select(numbers["plain_column_mask"], self.column_mask)
        self.row_bytes = (self.n_columns + 1) * call.dtype.itemsize
        # The items that have not arrived; and for each item, its slot and the place of its row's keys.
        self.walking = shifted(call.scratch, self.most_rows * self.row_bytes)
        list_bytes = (numbers["walk_items"] + 2 * WALKERS) * UINT32.itemsize
        self.at = shifted(self.walking, list_bytes)
        self.row_of = shifted(self.walking, 2 * list_bytes)

    def score(self) -> None:
        call, writer, numbers = self.call, self.writer, self.call.numbers
        done = writer.variable(self.first)
        picks = self.tally in (Tally.MIN, Tally.MAX)
        with writer.while_(lambda: done.get() < call.rows):
            rows = self.most_rows.intrinsic("smin", call.rows - done.get())
            n_targets = numbers["n_targets"]
            scores = writer.element(call.scores, FLOAT64, done.get() * n_targets)
            self._fill_keys(done.get(), rows)
            # For a minimum or maximum, NaN marks a target with no vote so far.
            with writer.loop(0, rows * n_targets) as cell:
                writer.store(writer.constant(math.nan if picks else 0, FLOAT64), scores, cell)
            self._add_trees(rows, scores)
            if picks:
                with writer.loop(0, rows * n_targets) as cell:
                    score = writer.load(scores, FLOAT64, cell)
                    writer.store(score.is_nan().select(0, score), scores, cell)
            done.set(done.get() + rows)

    def _lacks_nan(self) -> Value:
        call, writer = self.call, self.writer
        lacks = writer.variable(writer.integer(0))
        with writer.when(call.width < self.n_columns * _MOST_CELLS_PER_COLUMN):
            start, stop = self.first * call.width, call.rows * call.width
            rest = stop - ((stop - start) & (WALKERS - 1))
            gaps = writer.variable(writer.constant(0, call.signed_dtype).splat(WALKERS))
            with writer.loop(start, rest, WALKERS) as cell:
                gaps.set(gaps.get() | -writer.load(call.x, call.dtype, cell, WALKERS).is_nan().cast(call.signed_dtype))
            lacks.set((~(gaps.get() < 0).any()).cast(INT64))
            with writer.loop(rest, stop) as cell:
                lacks.set(writer.load(call.x, call.dtype, cell).is_nan().select(0, lacks.get()))
        return lacks.get() > 0

    def _fill_keys(self, first: Value, rows: Value) -> None:
        call, writer = self.call, self.writer
        columns = call.table("columns")
        with writer.loop(0, rows) as row:
            source = writer.element(call.x, call.dtype, (first + row) * call.width)
            keys = shifted(call.scratch, self.row_bytes * row)
            writer.store(writer.constant(0, call.key_dtype), keys)
            # A vector's worth may spill over, into the next row or into lists that are not yet in use.
            with writer.loop(0, self.n_columns, WALKERS) as number:
                column = writer.load(columns, UINT32, number, WALKERS)
                writer.store(call.keys(writer.load(source, call.dtype, column >> 1, WALKERS), column), keys, number + 1)

    def _add_trees(self, rows: Value, scores: Value) -> None:
        writer, numbers = self.writer, self.call.numbers
        done = writer.variable(writer.integer(0))
        together = numbers["walk_items"] / rows
        with writer.while_(lambda: done.get() < numbers["n_trees"]):
            first = done.get()
            n_trees = together.intrinsic("smin", numbers["n_trees"] - first)
            self._start(first, n_trees, rows)
            with writer.when(n_trees.binary("eq", 1) & (first + 1 < numbers["n_trees"])):
                self._prefetch(first, rows)
            self._descend(n_trees * rows, rows)
            if self.tally == Tally.ONE_WEIGHT:
                self._add_weights(n_trees, rows, scores)
            else:
                self._count_votes(n_trees, rows, scores)
            done.set(first + n_trees)

    def _start(self, first_tree: Value, n_trees: Value, rows: Value) -> None:
        """Items go by tree, and then by row. They are so few that a product of floats divides them exactly."""
        writer = self.writer
        reciprocal = 1 / rows.cast(FLOAT32)
        with writer.loop(0, n_trees * rows, WALKERS) as first:
            items = writer.vector(range(WALKERS), INT32) + writer.integer(first).cast(INT32)
            tree = ((items.cast(FLOAT32) + 0.5) * reciprocal).cast(INT32)
            writer.store(items, self.walking, first)
            writer.store(tree + (first_tree + 1).cast(INT32), self.at, first)
            writer.store((items - tree * rows.cast(INT32)) * self.row_bytes.cast(INT32), self.row_of, first)

    def _prefetch(self, tree: Value, rows: Value) -> None:
        """Many rows touch most of a tree, and reading it in order beats missing the cache on each line in turn."""
        writer = self.writer
        slot_bytes = 2 * self.call.dtype.itemsize
        start, stop = ((self._link(tree + root) >> self.shift) * slot_bytes for root in (1, 2))
        pays = stop - start < (rows * _PREFETCHED_PER_ROW).intrinsic("smin", _LARGEST_PREFETCH)
        with writer.when(pays), writer.loop(start, stop, _CACHE_LINE) as line:
            writer.prefetch(self.slots, BYTE, line)

    def _descend(self, n_items: Value, rows: Value) -> None:
        """Moves each item to a leaf. The item after the last is a spare, which fills a last group of walkers."""
        call, writer = self.call, self.writer
        zero = writer.constant(0, UINT32)
        count = writer.variable(n_items)
        steps = writer.variable(call.numbers["first_steps"])
        writer.store(zero, self.at, n_items)
        writer.store(zero, self.row_of, n_items)
        with writer.while_(lambda: count.get() > 0):
            writer.store(n_items.cast(UINT32).splat(WALKERS), self.walking, count.get())
            kept = writer.variable(writer.integer(0))
            with writer.loop(0, count.get(), WALKERS) as first:
                group = writer.element(self.walking, UINT32, first)
                items = [unsigned_at(group, walker) for walker in range(WALKERS)]
                slots = [writer.variable(unsigned_at(self.at, item)) for item in items]
                # The walkers of one row share its keys, and then all fit the registers.
                with writer.when(rows.binary("eq", 1)):
                    self._step(steps.get(), slots, [call.scratch] * WALKERS)
                with writer.when(rows.binary("ne", 1)):
                    row_keys = [shifted(call.scratch, unsigned_at(self.row_of, item)) for item in items]
                    self._step(steps.get(), slots, row_keys)
                n_kept = kept.get()
                for slot, item in zip(slots, items, strict=True):
                    here = slot.get()
                    writer.store(here.cast(UINT32), self.at, item)
                    writer.store(item.cast(UINT32), self.walking, n_kept)
                    n_kept += self._column(self._link(here)).binary("ne", 0).cast(INT64)
                kept.set(n_kept)
            count.set(kept.get())
            steps.set(_LATER_STEPS)

    def _step(self, count: Value, slots: list[Variable], row_keys: list[Value]) -> None:
        with self.writer.loop(0, count):
            for slot, keys in zip(slots, row_keys, strict=True):
                here = slot.get()
                link = self._link(here)
                is_above = self.writer.load(keys, self.call.key_dtype, self._column(link)) > self._first_word(here)
                slot.set((link >> self.shift) + is_above.cast(INT64))

    def _column(self, link: Value) -> Value:
        return link & self.column_mask

    def _add_weights(self, n_trees: Value, rows: Value, scores: Value) -> None:
        writer = self.writer
        with writer.loop(0, rows) as row:
            total = writer.variable(writer.load(scores, FLOAT64, row))
            with writer.loop(0, n_trees) as tree:
                total.set(total.get() + self._payload(rows * tree + row).bits_as(self.call.dtype).cast(FLOAT64))
            writer.store(total.get(), scores, row)

    def _count_votes(self, n_trees: Value, rows: Value, scores: Value) -> None:
        writer = self.writer
        votes = self.call.table("votes")
        n_targets = self.call.numbers["n_targets"]
        with writer.loop(0, n_trees) as tree, writer.loop(0, rows) as row:
            item = rows * tree + row
            number = writer.variable(self._payload(item).cast(INT64))
            ended = writer.variable(writer.integer(0))
            with writer.while_(lambda: ended.get().binary("eq", 0)):
                vote = Record(votes, VOTE, number.get())
                cell = n_targets * row + vote["target"]
                ended.set(vote["is_last"])
                writer.store(self._combine(writer.load(scores, FLOAT64, cell), vote["weight"]), scores, cell)
                number.set(number.get() + 1)

    def _combine(self, score: Value, weight: Value) -> Value:
        if self.tally == Tally.SUM:
            return score + weight
        return (weight.is_nan() | score.binary("ge" if self.tally == Tally.MAX else "le", weight)).select(score, weight)

    def _payload(self, item: Integer) -> Value:
        return self._first_word(unsigned_at(self.at, item))

    def _first_word(self, slot: Value) -> Value:
        return self.writer.load(self.slots, self.call.key_dtype, slot * 2)

    def _link(self, slot: Value) -> Value:
        return self.writer.load(self.slots, self.call.key_dtype, slot * 2 + 1).cast(INT64)
