"""A forest as its kernels take it: all the tables in one block of memory, behind a record that points to them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.loops.packing import CACHE_LINE, aligned_empty
from onnxloom.compiler.native.numba_kernels import numba_kernel
from onnxloom.compiler.targets.target import Target
from onnxloom.forests import records
from onnxloom.forests.lane_table import make_lane_table
from onnxloom.forests.splits import make_splits
from onnxloom.forests.table import TreeTable
from onnxloom.forests.votes import Votes, vote_lists, votes_by_leaf
from onnxloom.forests.walk_table import make_walk_table
from onnxloom.values import DType, Tensor

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_VECTORS_PER_STEP = 4
_MOST_LANE_TARGETS = 256
# The keys of the rows that walk a tree together, which share the second-level cache with that tree.
_WALK_KEY_BYTES, _MOST_WALK_ROWS = 256 << 10, 2048
_LEAST_WALK_ITEMS = 1024
_LATER_STEPS = 4
_CYCLES_PER_WALK_STEP, _CYCLES_PER_LANE_STEP = 2, 1.5


@dataclass(frozen=True)
class NativeForest:
    """`dtype` is that of the rows that it takes. `work` is about the cycles of one of them, in a batch."""

    dtype: DType
    memory: Tensor
    scratch_bytes: int
    kernel: Code
    label: str
    work: int
    best_rows: int


_MADE: WeakKeyDictionary[TreeTable, dict[tuple[DType, Target], NativeForest]] = WeakKeyDictionary()


def native_forest(table: TreeTable, dtype: DType, target: Target) -> NativeForest:
    made = _MADE.setdefault(table, {})
    if (dtype, target) not in made:
        made[dtype, target] = _make_forest(table, dtype, target)
    return made[dtype, target]


def _make_forest(table: TreeTable, dtype: DType, target: Target) -> NativeForest:
    splits, votes = make_splits(table, dtype), votes_by_leaf(table)
    weight_dtype = FLOAT32 if votes.fit_float32 else FLOAT64
    tally, payloads, vote_records = _leaf_payloads(table, votes, dtype, weight_dtype)
    walk = make_walk_table(splits, payloads)
    if walk is None:
        return _make_forest(table, FLOAT64, target)
    n_trees, key_bytes = table.roots.size, (walk.columns.size + 1) * dtype.itemsize
    walk_rows = min(max(_WALK_KEY_BYTES // key_bytes, records.WALKERS), _MOST_WALK_ROWS)
    walk_items = max(walk_rows, _LEAST_WALK_ITEMS)
    first_steps = _first_steps(table)
    numbers = {"n_trees": n_trees, "n_targets": table.n_targets, "tally": tally, "shift": walk.shift}
    numbers |= {"walk_rows": walk_rows, "walk_items": walk_items, "n_columns": walk.columns.size}
    numbers |= {"first_steps": first_steps, "later_steps": _LATER_STEPS, "least_lane_rows": np.iinfo(np.int64).max}
    tables = {"slots": walk.slots, "columns": walk.columns, "votes": vote_records}
    scratch = walk_rows * key_bytes + 12 * (walk_items + 2 * records.WALKERS)
    label, work, best_rows = (
        "trees, walked",
        (n_trees * (first_steps + 4) + walk.columns.size) * _CYCLES_PER_WALK_STEP,
        walk_rows,
    )

    lane_rows = _VECTORS_PER_STEP * target.vector_bytes
    # With AVX-512, two registers of leaf values are looked up by one instruction.
    chunk = 2 * target.vector_bytes // weight_dtype.itemsize if target.vector_bytes == 64 else 1
    summed = tally in (records.ONE_WEIGHT, records.SUM) and table.n_targets <= _MOST_LANE_TARGETS
    if summed and (lanes := make_lane_table(splits, votes, weight_dtype, chunk, lane_rows)):
        per_row = lanes.steps.size * _CYCLES_PER_LANE_STEP / target.vector_bytes + 8 * lanes.searches.size
        per_row += int(lanes.trees["n_targets"].sum()) * (0.4 if chunk > 1 else 1.5)
        if per_row < work:
            numbers |= {"n_searches": lanes.searches.size, "n_lane_rows": lanes.n_rows}
            numbers["least_lane_rows"] = max(math.ceil(lane_rows * per_row / work), 2)
            tables |= {name: getattr(lanes, name) for name in ("searches", "bounds", "steps", "trees", "values")}
            scratch = max(scratch, lane_rows * (lanes.n_rows + 8 * table.n_targets + 4 + dtype.itemsize))
            label, work, best_rows = "trees in lanes", math.ceil(per_row), lane_rows
    kernel = numba_kernel("forest", "forest_kernel", dtype.name, weight_dtype.name, lane_rows, chunk)
    return NativeForest(dtype, _joined(numbers, tables), scratch, kernel, label, work, best_rows)


def _leaf_payloads(table: TreeTable, votes: Votes, dtype: DType, weight_dtype: DType) -> tuple[int, Tensor, Tensor]:
    """How leaves are tallied, the word that the walk keeps for each, and the records that those words lead to."""
    tally = {"MIN": records.MIN, "MAX": records.MAX}.get(table.aggregate, records.SUM)
    if tally != records.SUM or table.n_targets > 1 or weight_dtype.itemsize > dtype.itemsize:
        vote_records, firsts = vote_lists(votes, table.n_targets, 0 if tally == records.SUM else np.nan)
        return tally, firsts.astype(f"i{dtype.itemsize}"), vote_records
    weights = np.zeros(table.n_leaves, dtype)
    weights[np.diff(votes.starts) > 0] = votes.weights
    return records.ONE_WEIGHT, weights, np.zeros(0, records.VOTE)


def _first_steps(table: TreeTable) -> int:
    """How far rows walk before the first look at which have arrived: about the depth of a typical leaf."""
    balanced = math.log2(table.height.size / max(table.roots.size, 1) + 1)
    return min(math.ceil(balanced) + 1, int(table.height.max(initial=0)))


def _joined(numbers: Mapping[str, int], tables: Mapping[str, Tensor]) -> Tensor:
    sizes = [records.FOREST.itemsize, *(table.nbytes for table in tables.values())]
    starts = np.cumsum([0, *(-(-size // CACHE_LINE) * CACHE_LINE for size in sizes)]).tolist()
    memory = aligned_empty(starts[-1], np.dtype(np.uint8))
    record = memory[: sizes[0]].view(records.FOREST)
    record.fill(0)
    for name, number in numbers.items():
        record[name] = number
    for (name, table), start in zip(tables.items(), starts[1:], strict=False):
        memory[start : start + table.nbytes] = np.ascontiguousarray(table).reshape(-1).view(np.uint8)
        record[name] = memory.ctypes.data + start
    return memory
