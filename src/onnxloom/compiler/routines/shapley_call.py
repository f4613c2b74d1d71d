"""What the kernels of `forests.shapley_plan` share: their arguments, their scratch memory, and the rows' patterns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxloom.compiler.llvm.values import BOOL, FLOAT32, INT64, Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.routines.convention import argument
from onnxloom.compiler.routines.forest_call import ForestCall, Record, shifted, unsigned_at
from onnxloom.forests.shapley_plan import LEAF, MOST_SLOTS, PLAN, STEP
from onnxloom.values import DType

LANES, MEMO_BITS = 8, 12
# The background is scanned so many rows at a time.
SCAN = 64


def scratch_parts(numbers: Any, block_rows: Any, n_background: Any) -> dict[str, Any]:
    """The bytes of each, as numbers or as values. They suit keys and patterns of either size."""
    rows, background = _stride(block_rows), _stride(n_background)
    return {
        "keys": numbers["n_columns"] * rows * 8,
        "stack": numbers["n_depths"] * rows * 8,
        "their_keys": numbers["n_columns"] * background * 8,
        "their_stack": numbers["n_depths"] * background * 8,
        "sums": numbers["n_cells"] * rows * 4,
        "totals": numbers["n_cells"] * rows * 8,
        "distinct": rows * 8,
        "places": rows * 8,
        "entries": rows * (4 * MOST_SLOTS),
        "memo": 4 << MEMO_BITS,
        "reached": numbers["n_tabled"] * 8 + 8,
    }


def scratch_bytes(numbers: Mapping[str, int], block_rows: int, n_background: int) -> int:
    return sum(scratch_parts(numbers, block_rows, n_background).values())


def _stride(count: Any) -> Any:
    """Whole scans, and a little more, so that the rows of a matrix do not compete for the same lines of the cache."""
    return ((count + SCAN - 1) & -SCAN) + 2 * LANES


class ShapleyCall(ForestCall):
    """`scores` is the result, and `numbers` is the PLAN record."""

    def __init__(self, writer: Writer, dtype: DType, pattern: DType) -> None:
        super().__init__(writer, dtype)
        self.pattern = pattern
        self.numbers = Record(self._memory, PLAN)
        self.n_background, background, tables, self.block_rows = (argument(writer, n) for n in range(6, 10))
        self.background = writer.pointer(background)
        self.tables = writer.pointer(tables)
        self.steps, self.leaves, self.votes = map(self.table, ("steps", "leaves", "votes"))
        self.players, self.members, self._shares = map(self.table, ("players", "members", "shares"))
        self.parts = dict[str, Value]()
        start = self.scratch
        for name, size in scratch_parts(self.numbers, self.block_rows, self.n_background).items():
            self.parts[name] = start
            start = shifted(start, size)

    def leaf(self, number: Integer) -> Record:
        return Record(self.leaves, LEAF, number)

    def shares(self, own: Value, theirs: Value) -> tuple[Value, Value]:
        """The gain and the loss for two patterns that share no bit."""
        q, p = (pattern.intrinsic("ctpop").cast(INT64) for pattern in (own, theirs))
        row = self.writer.element(self._shares, FLOAT32, q * (2 * MOST_SLOTS + 2))
        return self.writer.load(row, FLOAT32, p * 2), self.writer.load(row, FLOAT32, p * 2 + 1)

    def bits(self, pattern: Value, lanes: int) -> Value:
        """A boolean for each of the first slots."""
        dtype = np.dtype(np.uint32) if lanes <= 32 else self.pattern
        masks = self.writer.vector([1 << slot for slot in range(lanes)], dtype)
        return (pattern.cast(dtype) & masks).binary("eq", masks)


class Walkers:
    """Rows that follow every step. `stack` holds their patterns at each depth of the present path."""

    def __init__(self, call: ShapleyCall, x: Value, count: Value, prefix: str = "") -> None:
        writer = call.writer
        self._call = call
        self.count = count
        self.padded = (count + (LANES - 1)) & -LANES
        self.stride = (count < SCAN // 2).select(self.padded, _stride(count))
        self._keys = call.parts[f"{prefix}keys"]
        self._stack = call.parts[f"{prefix}stack"]
        columns = call.table("columns")
        with writer.loop(0, call.numbers["n_columns"]) as number, writer.loop(0, self.padded, LANES) as first:
            column = unsigned_at(columns, number)
            # The last row fills up the last vector.
            rows = (writer.vector(range(LANES), INT64) + first).intrinsic("smin", count - 1)
            values = writer.load(x, call.dtype, rows * call.width + (column >> 1), LANES)
            writer.store(call.signed_keys(values, column), self._keys, self.stride * number + first)
        with writer.loop(0, self.padded, LANES) as first:
            writer.store(writer.constant(0, call.pattern).splat(LANES), self._stack, first)

    def patterns(self, depth: Value) -> Value:
        return self._call.writer.element(self._stack, self._call.pattern, depth * self.stride)

    def follow(self, start: Integer, stop: Value) -> None:
        call, writer = self._call, self._call.writer
        with writer.loop(start, stop) as number:
            step = _PathStep(call, number)
            keys = writer.element(self._keys, call.signed_dtype, step.column * self.stride)
            before, after = self.patterns(step.depth - 1), self.patterns(step.depth)
            for is_set in (False, True):
                with writer.when(step.is_set if is_set else ~step.is_set):
                    threshold, bit, flip = (value.splat(LANES) for value in (step.threshold, step.bit, step.flip))
                    with writer.loop(0, self.padded, LANES) as row:
                        key = writer.load(keys, call.signed_dtype, row, LANES)
                        high = step.holds(key) if is_set else key > threshold
                        pattern = writer.load(before, call.pattern, row, LANES) | (high.select(bit, 0) ^ flip)
                        writer.store(pattern, after, row)

    def follow_alone(self, stop: Value, reached: Value) -> None:
        """For a single row: notes its pattern at each leaf, with no branch that depends on the trees' shapes."""
        call, writer = self._call, self._call.writer
        with writer.loop(0, stop) as number:
            step = _PathStep(call, number)
            key = writer.load(self._keys, call.signed_dtype, step.column * LANES)
            high = writer.variable(key > step.threshold)
            with writer.when(step.is_set):
                high.set(step.holds(key))
            failed = ((0 - high.get().cast(call.pattern)) & step.bit) ^ step.flip
            pattern = writer.load(self._stack, call.pattern, (step.depth - 1) * LANES) | failed
            writer.store(pattern, self._stack, step.depth * LANES)
            writer.store(pattern, reached, step.record["leaf"])


class _PathStep:
    def __init__(self, call: ShapleyCall, number: Integer) -> None:
        self._call = call
        self.record = record = Record(call.steps, STEP, number)
        self.column = record["column"]
        self.depth = record["depth"]
        self.is_set = record["n_members"] > -1
        self.threshold = record["threshold"].cast(call.signed_dtype)
        self.bit = call.writer.constant(1, call.pattern) << record["slot"].cast(call.pattern)
        self.flip = self.bit & (record["leads_low"] - 1).cast(call.pattern)

    def holds(self, keys: Value) -> Value:
        """Whether each is a member of the set."""
        writer = keys.writer
        first = self.record["threshold"]
        found = writer.variable(writer.constant(0, keys.dtype).splat(keys.lanes))
        with writer.loop(first, first + self.record["n_members"]) as place:
            member = writer.load(self._call.members, INT64, place).cast(keys.dtype)
            found.set(found.get() - keys.binary("eq", member).cast(keys.dtype))
        return found.get().cast(BOOL)
