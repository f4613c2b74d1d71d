"""Scores a block of rows with a row in each bit of a vector. `forests.block_table` explains the method."""

from functools import partial, reduce
from operator import or_, xor

import numpy as np

from onnxloom.compiler.llvm.values import BOOL, FLOAT64, INT64, Value
from onnxloom.compiler.llvm.writer import Integer, Variable
from onnxloom.compiler.routines.forest_call import BYTE, UINT32, ForestCall, Record, shifted, unsigned_at
from onnxloom.compiler.routines.forest_masks import Masks, fill_masks
from onnxloom.compiler.targets.lookups import LookUp, lookup_lanes, table_lookup
from onnxloom.forests.block_table import ALL_ROWS, FIRST_CUT, LOW_BITS, NO_ROWS, BlockKind
from onnxloom.forests.records import CUT_UNIT, GROUP, STEP
from onnxloom.values import DType

# For each distance between the bits that a transposition swaps, the lower ones of a word.
_SWAPPED_BITS = {4: 0x0F0F0F0F0F0F0F0F, 2: 0x3333333333333333, 1: 0x5555555555555555}
_STEPS_AT_ONCE = 2
# Twelve bytes for each row hold its key and rank, and later its leaves. On the stack they would need Windows' probes.
_SPARE_MASKS = 8 * 12


def block_scratch_bytes(kind: BlockKind, n_masks: int, n_slabs: int) -> int:
    mask_bytes = (_SPARE_MASKS + n_masks + _most_cuts(kind)) * kind.mask_bytes
    block_rows = 8 * kind.mask_bytes
    return mask_bytes + block_rows * n_slabs * kind.slab_targets * FLOAT64.itemsize


def _most_cuts(kind: BlockKind) -> int:
    return 0 if kind.symmetric else FIRST_CUT + (kind.group_trees << (max(kind.leaf_bits, LOW_BITS) - kind.twig_height))


class Blocks:
    """Scratch memory holds spare bytes, cuts, the tests' masks, and float64 totals [slabs, rows, slab's targets]."""

    def __init__(self, call: ForestCall, kind: BlockKind, weight_dtype: DType) -> None:
        self.call = call
        self.writer = call.writer
        self.kind = kind
        self.weight_dtype = weight_dtype
        self.block_rows = 8 * kind.mask_bytes
        self.leaf_dtype = BYTE if kind.leaf_bits <= 8 else np.dtype(np.uint16)
        self.cuts = Masks(call.scratch, kind.mask_bytes).after(_SPARE_MASKS)
        self.tests = self.cuts.after(_most_cuts(kind))
        self.totals = self.tests.after(call.numbers["n_masks"]).start
        self.leaves = call.scratch

    def score(self) -> Value:
        """Gives how many rows are done. Those left are too few for a block to pay."""
        call, writer = self.call, self.writer
        done = writer.variable(writer.integer(0))
        with writer.while_(lambda: (call.rows - done.get()).binary("ge", call.numbers["least_block_rows"])):
            first = done.get()
            rows = (call.rows - first).intrinsic("smin", self.block_rows)
            fill_masks(call, self.kind, self.tests, first, rows, call.scratch)
            self._clear_totals(rows)
            self._add_groups(rows)
            self._copy_totals(first, rows)
            done.set(first + rows)
        return done.get()

    def _slab_totals(self, slab: Integer) -> Value:
        return self.writer.element(self.totals, FLOAT64, slab * (self.block_rows * self.kind.slab_targets))

    def _clear_totals(self, rows: Value) -> None:
        writer = self.writer
        lanes = 16
        with writer.loop(0, self.call.numbers["n_slabs"]) as slab:
            totals = self._slab_totals(slab)
            with writer.loop(0, rows * self.kind.slab_targets, lanes) as cell:
                writer.store(writer.constant(0, FLOAT64).splat(lanes), totals, cell)

    def _copy_totals(self, first: Value, rows: Value) -> None:
        writer = self.writer
        n_targets = self.call.numbers["n_targets"]
        width = self.kind.slab_targets
        with writer.loop(0, n_targets) as number:
            target = writer.integer(number)
            totals = writer.element(self._slab_totals(target / width), FLOAT64, target.binary("rem", width))
            scores = writer.element(self.call.scores, FLOAT64, first * n_targets + target)
            with writer.loop(0, rows) as row:
                writer.store(writer.load(totals, FLOAT64, row * width), scores, n_targets * row)

    def _add_groups(self, rows: Value) -> None:
        call, writer, kind = self.call, self.writer, self.kind
        trees = call.table("trees")
        first_twig = writer.variable(writer.integer(0))
        n_slabs_done = writer.variable(writer.integer(0))
        if not kind.symmetric:
            self.cuts[NO_ROWS * kind.mask_bytes] = self.cuts.empty
            self.cuts[ALL_ROWS * kind.mask_bytes] = ~self.cuts.empty
        with writer.loop(0, call.numbers["n_groups"]) as number:
            group = Record(call.table("groups"), GROUP, number)
            first_cut = writer.variable(writer.integer(FIRST_CUT))
            if not kind.symmetric:
                self._run_steps(first_twig.get(), first_twig.get() + group["n_steps"])
            with writer.loop(0, kind.group_trees) as member:
                tree = number * kind.group_trees + member
                if kind.symmetric:
                    tests = writer.element(trees, UINT32, tree * kind.leaf_bits)
                    bits = [self.tests[unsigned_at(tests, level)] for level in range(kind.leaf_bits)]
                else:
                    n_twigs = unsigned_at(trees, tree)
                    bits = self._leaf_bits(self.cuts.after(first_cut.get()), first_twig.get(), n_twigs)
                    first_cut.set(first_cut.get() + n_twigs)
                    first_twig.set(first_twig.get() + n_twigs)
                self._store_leaves(bits, member, rows)
            with writer.loop(0, group["n_slabs"]) as slab:
                self._add_leaves(n_slabs_done.get(), self._slab_totals(group["first_slab"] + slab), rows)
                n_slabs_done.set(n_slabs_done.get() + 1)

    def _run_steps(self, start: Value, stop: Value) -> None:
        """There is one for each twig."""
        steps = self.call.table("steps")
        cuts = self.cuts
        at_once = min(_STEPS_AT_ONCE, self.kind.twigs_at_once)
        with self.writer.loop(start, stop, at_once) as first:
            run = shifted(steps, first * STEP.itemsize)
            for step in (Record(run, STEP, number) for number in range(at_once)):
                high = self.tests[step["test"]] & cuts[step["start"] * CUT_UNIT]
                cuts[step["out"] * CUT_UNIT] = high | cuts[step["stop"] * CUT_UNIT]

    def _leaf_bits(self, cuts: Masks, first_twig: Value, n_twigs: Value) -> list[Value]:
        """`cuts` starts at cut 1. The last is empty, and may land on a spare bit."""
        writer, kind, size = self.writer, self.kind, self.kind.mask_bytes
        n_high = max(kind.leaf_bits - LOW_BITS, 0)
        n_tests = (1 << kind.twig_height) - 1
        at_once = kind.twigs_at_once
        low = [writer.variable(cuts.empty) for _ in range(LOW_BITS)]
        high = Masks(writer.scratch(BYTE, (n_high + 1) * size), size)
        for bit in range(n_high):
            high[bit * size] = cuts.empty
        start = writer.variable(~cuts.empty)
        twigs = writer.element(self.call.table("twigs"), UINT32, first_twig * n_tests)
        with writer.loop(0, n_twigs, at_once) as first:
            run = cuts.after(first)
            tests = writer.element(twigs, UINT32, first * n_tests)
            for twig in range(at_once):
                stop = run[twig * size]
                self._descend_twig(start.get() ^ stop, writer.element(tests, UINT32, twig * n_tests), low)
                start.set(stop)
                if twig + 1 < at_once:
                    gray = low[kind.twig_height + (twig ^ (twig + 1)).bit_length() - 1]
                    gray.set(gray.get() ^ stop)
            zeros = writer.call("llvm.cttz.i64", [writer.integer(first + at_once), writer.constant(1, BOOL)])
            high[(zeros - (LOW_BITS - kind.twig_height)) * size] ^= stop
        return [*(mask.get() for mask in low), *(high[bit * size] for bit in range(n_high))][: kind.leaf_bits]

    def _descend_twig(self, rows: Value, tests: Value, bits: list[Variable]) -> None:
        """Adds to each level's bit the rows that go high there."""
        reached = [rows]
        for bit in bits[: self.kind.twig_height]:
            highs = [
                own & self.tests[unsigned_at(tests, len(reached) - 1 + turns)] for turns, own in enumerate(reached)
            ]
            bit.set(reduce(or_, highs) | bit.get())
            reached = [*map(xor, reached, highs), *highs]

    def _store_leaves(self, bits: list[Value], member: Integer, rows: Value) -> None:
        writer = self.writer
        octets = [bits[first : first + 8] for first in range(0, len(bits), 8)]
        leaves = writer.element(self.leaves, self.leaf_dtype, member * self.block_rows)

        def store(halves: list[list[Value]]) -> None:
            for part, (low, *high) in enumerate(zip(*halves, strict=True)):
                numbers = low.interleave(high[0]).as_lanes_of(self.leaf_dtype) if high else low
                writer.store(numbers, leaves, part * low.lanes)

        # Only symmetric trees are quick enough for blocks so nearly empty.
        is_full = rows > self.kind.mask_bytes if self.kind.symmetric else writer.constant(1, BOOL)
        with writer.when(is_full):
            store([_transposed(octet, self.cuts.empty) for octet in octets])
        if self.kind.symmetric:
            with writer.when(~is_full):
                store([[_lowest_bits(octet)] for octet in octets])

    def _add_leaves(self, slab_number: Value, totals: Value, rows: Value) -> None:
        writer = self.writer
        kind = self.kind
        dtype = self.weight_dtype
        width = self.kind.slab_targets
        n_leaves = 1 << kind.leaf_bits
        lanes = 1 if width > 1 else lookup_lanes(writer.target, dtype, 1 << kind.leaf_bits)
        first = writer.element(self.call.table("values"), dtype, slab_number * (kind.group_trees * n_leaves * width))
        tables = [writer.element(first, dtype, member * n_leaves * width) for member in range(kind.group_trees)]
        lookups: list[LookUp] = [
            partial(self._slab_at, table) if width > 1 else table_lookup(table, dtype, n_leaves) for table in tables
        ]
        with writer.loop(0, rows, lanes) as row:
            total = writer.load(totals, FLOAT64, row * width, lanes * width)
            own = writer.element(self.leaves, self.leaf_dtype, row)
            for member, look_up in enumerate(lookups):
                total += look_up(writer.load(own, self.leaf_dtype, member * self.block_rows, lanes)).cast(FLOAT64)
            writer.store(total, totals, row * width)

    def _slab_at(self, table: Value, leaf: Value) -> Value:
        width = self.kind.slab_targets
        return self.writer.load(table, self.weight_dtype, leaf.cast(INT64) * width, width)


def _transposed(bits: list[Value], empty: Value) -> list[Value]:
    """Eight vectors of bytes. Bit i of a byte in vector j is bit j of that byte in `bits[i]`."""
    masks = [*bits, *[empty] * (8 - len(bits))]
    for distance, lower in _SWAPPED_BITS.items():
        for low, high in ((number, number + distance) for number in range(8) if not number & distance):
            change = ((masks[low] >> distance) ^ masks[high]) & lower
            masks[low], masks[high] = masks[low] ^ (change << distance), masks[high] ^ change
    return [mask.as_lanes_of(BYTE) for mask in masks]


def _lowest_bits(bits: list[Value]) -> Value:
    """The first vector of `_transposed`, for masks with no other rows."""
    return reduce(lambda higher, bit: higher + higher + bit, reversed(bits)).as_lanes_of(BYTE)
