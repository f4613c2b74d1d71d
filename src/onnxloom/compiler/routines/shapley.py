"""The kernels of `forests.shapley_plan`: one fills the tables, and one gives the values of rows.

Shares are added in float32, in the leaves' order, and moved to float64 after each few hundred leaves. So a row's
values do not depend on its batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import pairwise

from onnxloom.compiler.llvm.values import FLOAT32, FLOAT64, INT64, Value
from onnxloom.compiler.llvm.writer import Code, Integer
from onnxloom.compiler.routines.convention import GO_ON, new_kernel
from onnxloom.compiler.routines.forest_call import UINT32, Record, unsigned_at
from onnxloom.compiler.routines.shapley_call import LANES, MEMO_BITS, SCAN, ShapleyCall, Walkers
from onnxloom.compiler.targets.target import Target
from onnxloom.forests.shapley_plan import TABLED_SLOTS, VOTE
from onnxloom.values import DType

_LEAVES_IN_A_SUM, _ROWS_IN_A_SUM, _LEAVES_AHEAD = 256, 256, 24
_GOLDEN_RATIO = 0x61C8864680B583EB


@cache
def tables_kernel(target: Target, dtype: DType, pattern: DType) -> Code:
    writer = new_kernel(target)
    call = ShapleyCall(writer, dtype, pattern)
    theirs = Walkers(call, call.background, call.n_background, "their_")
    counts = call.parts["memo"]
    step = writer.variable(writer.integer(0))
    n_rows = call.n_background.cast(FLOAT32)
    with writer.loop(0, call.numbers["n_tabled"]) as number:
        leaf = call.leaf(number)
        theirs.follow(step.get(), leaf["stop_step"])
        step.set(leaf["stop_step"])
        size = writer.integer(1) << leaf["n_slots"]
        patterns = theirs.patterns(leaf["depth"])
        table = writer.element(call.tables, FLOAT32, leaf["entry"] * TABLED_SLOTS)
        with writer.loop(0, size) as entry:
            writer.store(writer.constant(0, UINT32), counts, entry)
            writer.store(writer.constant(0, FLOAT32).splat(TABLED_SLOTS), table, entry * TABLED_SLOTS)
        with writer.loop(0, call.n_background) as row:
            found = writer.load(patterns, pattern, row).cast(INT64)
            writer.store(writer.load(counts, UINT32, found) + 1, counts, found)
        with writer.loop(0, size) as entry:
            count = unsigned_at(counts, entry)
            with writer.when(count > 0):
                _add_to_entries(call, table, writer.integer(entry), (size - 1) ^ entry, count.cast(FLOAT32) / n_rows)
    writer.ret(GO_ON)
    return writer.compile()


def _add_to_entries(call: ShapleyCall, table: Value, theirs: Value, free: Value, weight: Value) -> None:
    """Adds a pattern of the background to the entry of each subset of the `free` bits."""
    writer = call.writer
    own = writer.variable(free)
    left = writer.variable(writer.integer(1) << free.intrinsic("ctpop"))
    gaining = call.bits(theirs, TABLED_SLOTS).select(weight, 0)
    with writer.while_(lambda: left.get() > 0):
        entry = own.get()
        gain, loss = call.shares(entry, theirs)
        change = gaining * gain - call.bits(entry, TABLED_SLOTS).select(weight, 0) * loss
        place = entry * TABLED_SLOTS
        writer.store(writer.load(table, FLOAT32, place, TABLED_SLOTS) + change, table, place)
        own.set((entry - 1) & free)
        left.set(left.get() - 1)


@cache
def values_kernel(target: Target, dtype: DType, pattern: DType) -> Code:
    writer = new_kernel(target)
    call = ShapleyCall(writer, dtype, pattern)
    first = writer.variable(writer.integer(0))
    with writer.while_(lambda: first.get() < call.rows):
        _RowBlock(call, first.get()).explain()
        first.set(first.get() + call.block_rows)
    writer.ret(GO_ON)
    return writer.compile()


class _RowBlock:
    """`sums` and `totals` have a row for each cell of the result, with the block's rows along it."""

    def __init__(self, call: ShapleyCall, first: Value) -> None:
        self.call = call
        self.writer = call.writer
        self.first = first
        x = self.writer.element(call.x, call.dtype, first * call.width)
        self.rows = Walkers(call, x, (call.rows - first).intrinsic("smin", call.block_rows))
        self.sums = call.parts["sums"]
        self.totals = call.parts["totals"]
        self.n_cells = call.numbers["n_cells"]
        self.step = self.writer.variable(self.writer.integer(0))

    def explain(self) -> None:
        call, writer, rows = self.call, self.writer, self.rows
        with writer.loop(0, self.n_cells * rows.stride, LANES) as place:
            writer.store(writer.constant(0, FLOAT32).splat(LANES), self.sums, place)
            writer.store(writer.constant(0, FLOAT64).splat(LANES), self.totals, place)
        n_tabled, n_leaves = call.numbers["n_tabled"], call.numbers["n_leaves"]
        with writer.when(rows.count > 1), self._leaves(writer.integer(0), n_tabled) as number:
            leaf = self._reach(number, rows)
            table = writer.element(call.tables, FLOAT32, leaf["entry"] * TABLED_SLOTS)
            self._add(leaf, table, rows.patterns(leaf["depth"]), TABLED_SLOTS)
        with writer.when(rows.count < 2):
            self._add_tabled_alone(n_tabled)
        with writer.when(n_tabled < n_leaves):
            theirs = Walkers(call, call.background, call.n_background, "their_")
            self.step.set(call.numbers["n_tabled_steps"])
            with self._leaves(n_tabled, n_leaves) as number:
                self._scan(self._reach(number, rows, theirs), theirs)
        with writer.loop(0, rows.count) as row, writer.loop(0, self.n_cells) as cell:
            total = writer.load(self.totals, FLOAT64, rows.stride * cell + row)
            writer.store(total, call.scores, (self.first + row) * self.n_cells + cell)

    @contextmanager
    def _leaves(self, start: Value, stop: Value) -> Iterator[Integer]:
        writer = self.writer
        first = writer.variable(start)
        period = (self.n_cells * 2).intrinsic("smax", _LEAVES_IN_A_SUM)
        with writer.while_(lambda: first.get() < stop):
            with writer.loop(first.get(), (first.get() + period).intrinsic("smin", stop)) as number:
                yield number
            first.set(first.get() + period)
            with writer.loop(0, self.n_cells * self.rows.stride, LANES) as place:
                added = writer.load(self.sums, FLOAT32, place, LANES).cast(FLOAT64)
                writer.store(writer.load(self.totals, FLOAT64, place, LANES) + added, self.totals, place)
                writer.store(writer.constant(0, FLOAT32).splat(LANES), self.sums, place)

    def _reach(self, number: Integer, *walkers: Walkers) -> Record:
        leaf = self.call.leaf(number)
        for rows in walkers:
            rows.follow(self.step.get(), leaf["stop_step"])
        self.step.set(leaf["stop_step"])
        return leaf

    @contextmanager
    def _votes(self, leaf: Record) -> Iterator[tuple[Value, Value]]:
        with self.writer.loop(leaf["first_vote"], leaf["stop_vote"]) as number:
            vote = Record(self.call.votes, VOTE, number)
            yield vote["weight"], vote["cell"]

    def _add(self, leaf: Record, entries: Value, places: Value, width: Integer) -> None:
        """Adds to each row the entry at its place. An entry has `width` slots."""
        writer, stride = self.writer, self.rows.stride
        with self._votes(leaf) as (weight, cell), writer.loop(0, leaf["n_slots"], TABLED_SLOTS) as first:
            pairs = ((leaf["n_slots"] - first + 1) >> 1).intrinsic("smin", TABLED_SLOTS // 2)
            for n_slots in range(2, TABLED_SLOTS + 1, 2):
                with writer.when(pairs.binary("eq", n_slots // 2)):
                    players = (unsigned_at(self.call.players, leaf["players"] + first + n) for n in range(n_slots))
                    sums = [writer.element(self.sums, FLOAT32, (cell + player) * stride) for player in players]
                    self._add_slots(writer.element(entries, FLOAT32, first), places, width, weight.splat(LANES), sums)

    def _add_slots(self, entries: Value, places: Value, width: Integer, weight: Value, sums: list[Value]) -> None:
        writer = self.writer
        with writer.loop(0, self.rows.padded, LANES) as row:
            if isinstance(width, int):
                # The tables lie end to end, so this brings in those of the next leaves.
                writer.prefetch(entries, FLOAT32, (writer.integer(row) + 256) * 2)
            starts = [writer.load(places, self.call.pattern, row + lane).cast(INT64) * width for lane in range(LANES)]
            for first in range(0, len(sums), 4):
                quarters = [writer.load(entries, FLOAT32, start + first, 4) for start in starts]
                for shares, own in zip(_transposed(quarters), sums[first:], strict=False):
                    writer.store(shares.intrinsic("fmuladd", weight, writer.load(own, FLOAT32, row, LANES)), own, row)

    def _add_tabled_alone(self, n_tabled: Value) -> None:
        """A single row reads one entry of each table, so it would wait for memory if it did not prefetch."""
        call = self.call
        writer = self.writer
        reached = self.call.parts["reached"]
        self.rows.follow_alone(call.numbers["n_tabled_steps"], reached)

        def place(number: Integer) -> Value:
            return (call.leaf(number)["entry"] + writer.load(reached, call.pattern, number).cast(INT64)) * TABLED_SLOTS

        with self._leaves(writer.integer(0), n_tabled) as number:
            writer.prefetch(call.tables, FLOAT32, place((n_tabled - 1).intrinsic("smin", number + _LEAVES_AHEAD)), 1)
            leaf = call.leaf(number)
            entry = writer.element(call.tables, FLOAT32, place(number))
            players = writer.element(call.players, UINT32, leaf["players"])
            with self._votes(leaf) as (weight, cell):
                sums = writer.element(self.sums, FLOAT32, cell * LANES)
                for slot in range(TABLED_SLOTS):
                    own = unsigned_at(players, slot) * LANES
                    share = writer.load(entry, FLOAT32, slot)
                    writer.store(share.intrinsic("fmuladd", weight, writer.load(sums, FLOAT32, own)), sums, own)

    def _scan(self, leaf: Record, theirs: Walkers) -> None:
        """Makes an entry for each distinct pattern among the rows, and adds those."""
        call, writer = self.call, self.writer
        n_distinct = self._find_distinct(self.rows.patterns(leaf["depth"]))
        patterns = theirs.patterns(leaf["depth"])
        width = writer.variable(writer.integer(0))
        widths = (16, 24, 32, 64) if call.pattern.itemsize == 8 else (16, 24, 32)
        for narrower, lanes in pairwise((0, *widths)):
            with writer.when((leaf["n_slots"] > narrower) & (leaf["n_slots"] < lanes + 1)):
                width.set(lanes)
                with writer.loop(0, n_distinct) as number:
                    entry = self._entry(writer.load(call.parts["distinct"], call.pattern, number), patterns, lanes)
                    writer.store(entry, call.parts["entries"], number * lanes)
        self._add(leaf, call.parts["entries"], call.parts["places"], width.get())

    def _find_distinct(self, patterns: Value) -> Value:
        """Lists them and each row's place among them, and gives their number. The memo is checked, so never cleared."""
        call, writer = self.call, self.writer
        memo, distinct, places = (call.parts[name] for name in ("memo", "distinct", "places"))
        count = writer.variable(writer.integer(0))
        writer.store(writer.constant(0, call.pattern).splat(LANES), places, self.rows.padded - LANES)
        with writer.loop(0, self.rows.count) as row:
            own = writer.load(patterns, call.pattern, row)
            hashed = ((own.cast(INT64) * _GOLDEN_RATIO) >> (64 - MEMO_BITS)) & ((1 << MEMO_BITS) - 1)
            writer.store(own, distinct, count.get())
            guess = unsigned_at(memo, hashed).intrinsic("smin", count.get())
            place = writer.load(distinct, call.pattern, guess).binary("eq", own).select(guess, count.get())
            writer.store(place.cast(UINT32), memo, hashed)
            writer.store(place.cast(call.pattern), places, row)
            count.set(count.get() + place.binary("eq", count.get()).cast(INT64))
        return count.get()

    def _entry(self, own: Value, patterns: Value, lanes: int) -> Value:
        call, writer = self.call, self.writer
        zero = writer.constant(0, FLOAT32)
        n_rows = call.n_background
        entry = writer.variable(zero.splat(lanes))
        splatted = own.splat(SCAN // 2)
        with writer.loop(0, n_rows, _ROWS_IN_A_SUM) as start:
            gains = writer.variable(zero.splat(lanes))
            losses = writer.variable(zero)
            with writer.loop(start, n_rows.intrinsic("smin", start + _ROWS_IN_A_SUM), SCAN) as first:
                low, high = (
                    (writer.load(patterns, call.pattern, first + half, SCAN // 2) & splatted)
                    .binary("eq", 0)
                    .lane_bits()
                    for half in (0, SCAN // 2)
                )
                beyond = writer.integer(-2) << (n_rows - first - 1).intrinsic("smin", SCAN - 1)
                hits = writer.variable((low | (high << (SCAN // 2))) & ~beyond)
                with writer.while_(lambda: hits.get().binary("ne", 0)):
                    row = ((hits.get() - 1) & ~hits.get()).intrinsic("ctpop") + first
                    theirs = writer.load(patterns, call.pattern, row)
                    gain, loss = call.shares(own, theirs)
                    gains.set(gains.get() + call.bits(theirs, lanes).select(gain, 0))
                    losses.set(losses.get() + loss)
                    hits.set(hits.get() & (hits.get() - 1))
            entry.set(entry.get() + call.bits(own, lanes).select(-losses.get(), gains.get()))
        return entry.get() * (1 / n_rows.cast(FLOAT32))


def _transposed(quarters: list[Value]) -> list[Value]:
    """Eight vectors of four lanes as four of eight. No shuffle crosses the middle of a vector, which is slow."""
    a, b, c, d = (quarters[row].shuffle(quarters[row + 4], range(8)) for row in range(4))
    found = []
    for lane in (0, 2):
        interleave = [half + side + lane + step for half in (0, 4) for step in (0, 1) for side in (0, 8)]
        near = a.shuffle(b, interleave)
        far = c.shuffle(d, interleave)
        for pair in (0, 2):
            order = [half + side + pair + n for half in (0, 4) for side in (0, 8) for n in (0, 1)]
            found.append(near.shuffle(far, order))
    return found
