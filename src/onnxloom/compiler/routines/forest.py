"""Chooses how a forest runs, and gives its tables and its kernel.

Blocks and the walk both add in float64 and in the trees' order, so a row's sums do not depend on which one took it.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from onnxloom.compiler.llvm.values import FLOAT32, FLOAT64
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.routines.convention import GO_ON, new_kernel
from onnxloom.compiler.routines.forest_blocks import Blocks, block_scratch_bytes
from onnxloom.compiler.routines.forest_call import ForestCall
from onnxloom.compiler.routines.forest_row import score_row
from onnxloom.compiler.routines.forest_walk import WALKERS, ForestWalk, WalkKind, walk_scratch_bytes
from onnxloom.compiler.targets.lookups import lookup_lanes
from onnxloom.compiler.targets.target import Target
from onnxloom.forests.block_table import BlockKind, make_block_table
from onnxloom.forests.records import joined
from onnxloom.forests.splits import Splits, make_splits
from onnxloom.forests.table import TreeTable
from onnxloom.forests.votes import Votes, leaf_payloads, votes_by_leaf
from onnxloom.forests.walk_table import make_walk_table
from onnxloom.values import DType, Tensor

_MOST_BLOCK_TARGETS = 256
_LEAST_MASK_BYTES = 32
# The keys of the rows that walk a tree together, which share the second-level cache with that tree.
_WALK_KEY_BYTES = 256 << 10
_MOST_WALK_ROWS = 2048
_LEAST_WALK_ITEMS = 1024
# In cycles.
_WALK_STEP = 4
_BLOCK_STEP = 6
_TWIG_TEST = 2
_MASK = 6
_TRANSPOSITION = 50
_SEARCH = 14
_LOOKUP = 1.5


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


class _Method(NamedTuple):
    """`fields` are those of the FOREST record that it reads."""

    label: str
    fields: dict[str, int | Tensor]
    scratch_bytes: int
    work: int
    best_rows: int


_MADE: WeakKeyDictionary[TreeTable, dict[tuple[DType, Target], NativeForest]] = WeakKeyDictionary()


def native_forest(table: TreeTable, dtype: DType, target: Target) -> NativeForest:
    made = _MADE.setdefault(table, {})
    if (dtype, target) not in made:
        made[dtype, target] = _make_forest(table, dtype, target)
    return made[dtype, target]


@cache
def forest_kernel(target: Target, dtype: DType, blocks: tuple[BlockKind, DType] | None, walk: WalkKind | None) -> Code:
    """`blocks` gives their kind and the type of their values, and `walk` its kind. Either may be absent."""
    writer = new_kernel(target)
    call = ForestCall(writer, dtype)
    if blocks and blocks[0].symmetric and blocks[0].slab_targets == 1:
        with writer.when(call.rows.binary("eq", 1)):
            score_row(call, *blocks)
            writer.ret(GO_ON)
    done = Blocks(call, *blocks).score() if blocks else writer.integer(0)
    if walk:
        ForestWalk(call, walk, done).score()
    writer.ret(GO_ON)
    return writer.compile()


def _make_forest(table: TreeTable, dtype: DType, target: Target) -> NativeForest:
    splits = make_splits(table, dtype)
    votes = votes_by_leaf(table)
    methods = list[_Method]()
    blocks = None
    walk = None
    if in_blocks := _in_blocks(table, splits, votes, target):
        method, blocks = in_blocks
        methods.append(method)
    if not methods or methods[0].fields["least_block_rows"] != 1:
        if (walked := _walked(table, splits, votes, dtype)) is None:
            return _make_forest(table, FLOAT64, target)
        method, walk = walked
        methods.append(method)
    fields = {name: field for method in methods for name, field in method.fields.items()}
    memory = joined(fields | {"n_trees": table.roots.size, "n_targets": table.n_targets})
    best = methods[0]
    scratch_bytes = max(method.scratch_bytes for method in methods)
    kernel = forest_kernel(target, dtype, blocks, walk)
    return NativeForest(dtype, memory, scratch_bytes, kernel, best.label, best.work, best.best_rows)


def _in_blocks(
    table: TreeTable, splits: Splits, votes: Votes, target: Target
) -> tuple[_Method, tuple[BlockKind, DType]] | None:
    """Gives None if the method does not apply, or if the walk is quicker even for a full block."""
    if table.aggregate in ("MIN", "MAX") or table.n_targets > _MOST_BLOCK_TARGETS:
        return None
    made = make_block_table(splits, votes, table.n_targets, max(target.vector_bytes, _LEAST_MASK_BYTES))
    if made is None:
        return None
    kind = made.kind
    masks = made.masks
    n_slabs = -(-table.n_targets // made.kind.slab_targets)
    # A lone float64 is added straight from memory, which saves more than the smaller table would.
    in_vectors = kind.slab_targets > 1 or lookup_lanes(target, FLOAT32, 1 << kind.leaf_bits) > 1
    weight_dtype = FLOAT32 if in_vectors and votes.fit_float32 else FLOAT64
    per_block = made.steps.size * _BLOCK_STEP + made.twigs.size * _TWIG_TEST + table.roots.size * _TRANSPOSITION
    per_block += (masks.n_masks + masks.n_plain_terms) * _MASK
    per_row = masks.searches.size * _SEARCH + (made.values.size >> kind.leaf_bits) * _LOOKUP / min(kind.slab_targets, 4)
    walk_work = _walk_work(table, masks.searches.size) + table.roots.size * votes.weights.size / table.n_leaves
    block_rows = 8 * kind.mask_bytes
    work = math.ceil(per_row + per_block / block_rows)
    if work > walk_work:
        return None
    fields: dict[str, int | Tensor] = {
        "least_block_rows": 1 if kind.symmetric else math.ceil(per_block / (walk_work - per_row)),
        "n_searches": masks.searches.size,
        "n_terms": masks.terms.size,
        "n_plain_terms": masks.n_plain_terms,
        "n_masks": masks.n_masks,
        "searches": masks.searches,
        "bounds": masks.bounds,
        "terms": masks.terms,
        "n_groups": made.groups.size,
        "n_slabs": n_slabs,
        "groups": made.groups,
        "steps": made.steps,
        "trees": made.trees,
        "twigs": made.twigs,
        "values": made.values.astype(weight_dtype, copy=False),
    }
    label = "symmetric trees" if kind.symmetric else "trees in blocks"
    scratch_bytes = block_scratch_bytes(kind, masks.n_masks, n_slabs)
    return _Method(label, fields, scratch_bytes, work, block_rows), (kind, weight_dtype)


def _walked(table: TreeTable, splits: Splits, votes: Votes, dtype: DType) -> tuple[_Method, WalkKind] | None:
    """Gives None if the words of `dtype` are too narrow for the forest."""
    tally, payloads, vote_records = leaf_payloads(table, votes, dtype)
    if (walk := make_walk_table(splits, payloads)) is None:
        return None
    row_bytes, plain_bytes = ((count + 1) * dtype.itemsize for count in (walk.columns.size, walk.n_plain))
    rows, plain_rows = (min(max(_WALK_KEY_BYTES // n, WALKERS), _MOST_WALK_ROWS) for n in (row_bytes, plain_bytes))
    items = max(plain_rows, _LEAST_WALK_ITEMS)
    columns = np.append(walk.columns, [0] * WALKERS).astype(np.uint32)
    fields: dict[str, int | Tensor] = {
        "walk_rows": rows,
        "walk_items": items,
        "first_steps": _first_steps(table),
        "n_columns": walk.columns.size,
        "plain_walk_rows": plain_rows,
        "n_plain_columns": walk.n_plain,
        "plain_column_mask": (1 << walk.n_plain.bit_length()) - 1,
        "columns": columns,
        "slots": walk.slots,
        "votes": vote_records,
    }
    scratch_bytes = max(walk_scratch_bytes(rows, row_bytes, items), walk_scratch_bytes(plain_rows, plain_bytes, items))
    work = _walk_work(table, walk.n_plain)
    kind = WalkKind(tally, walk.shift, walk.n_plain < walk.columns.size)
    return _Method("trees, walked", fields, scratch_bytes, work, plain_rows), kind


def _walk_work(table: TreeTable, n_columns: int) -> int:
    return (table.roots.size * (_first_steps(table) + 4) + n_columns) * _WALK_STEP


def _first_steps(table: TreeTable) -> int:
    """How far rows walk before the first look at which have arrived: about the depth of a typical leaf."""
    balanced = math.log2(table.height.size / table.roots.size + 1)
    return min(math.ceil(balanced) + 1, int(table.height.max(initial=0)))
