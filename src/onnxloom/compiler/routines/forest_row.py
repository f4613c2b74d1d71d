"""Scores one row in symmetric trees, from the tables of blocks. Each mask shrinks to a byte, so all stay in cache."""

from onnxloom.compiler.llvm.values import FLOAT64, INT64, Value
from onnxloom.compiler.routines.forest_call import BYTE, UINT32, ForestCall, Record, unsigned_at
from onnxloom.forests.block_table import BlockKind
from onnxloom.forests.mask_table import FAN_OUT
from onnxloom.forests.records import GROUP, SEARCH, TERM
from onnxloom.values import DType


def score_row(call: ForestCall, kind: BlockKind, weight_dtype: DType) -> None:
    """Each tree must vote for one target."""
    writer = call.writer
    shift = kind.mask_bytes.bit_length() - 1
    groups = call.table("groups")
    trees = call.table("trees")
    values = call.table("values")
    _compare(call)
    if kind.has_terms:
        _mix_terms(call, shift)
    with writer.loop(0, call.numbers["n_targets"]) as target:
        writer.store(writer.constant(0, FLOAT64), call.scores, target)
    with writer.loop(0, call.numbers["n_groups"]) as number:
        tests = writer.element(trees, UINT32, number * (kind.group_trees * kind.leaf_bits))
        own = writer.element(values, weight_dtype, number * (kind.group_trees << kind.leaf_bits))
        slab = Record(groups, GROUP, number)["first_slab"]
        total = writer.load(call.scores, FLOAT64, slab)
        for member in range(kind.group_trees):
            leaf = writer.integer(member)
            for level in reversed(range(kind.leaf_bits)):
                leaf = leaf * 2 + _mask(call, unsigned_at(tests, member * kind.leaf_bits + level) >> shift).cast(INT64)
            total += writer.load(own, weight_dtype, leaf).cast(FLOAT64)
        writer.store(total, call.scores, slab)


def _compare(call: ForestCall) -> None:
    """A search spills into the masks after its own, so they go in the order of those."""
    writer = call.writer
    signed = call.signed_dtype
    n_searches = call.numbers["n_searches"]
    writer.store(writer.constant(0, BYTE), call.scratch)
    with writer.loop(0, n_searches) as number:
        search = Record(call.table("searches"), SEARCH, n_searches - 1 - number)
        key = call.signed_keys(writer.load(call.x, call.dtype, search["column"] >> 1), search["column"]).splat(FAN_OUT)
        bounds = writer.element(call.table("bounds"), signed, search["last_level"])
        masks = writer.element(call.scratch, BYTE, search["first_mask"])
        with writer.loop(0, search["n_bounds"], FAN_OUT) as first:
            writer.store(key > writer.load(bounds, signed, first, FAN_OUT), masks, first)


def _mix_terms(call: ForestCall, shift: int) -> None:
    writer = call.writer
    terms = call.table("terms")
    mixed = writer.variable(writer.constant(0, BYTE))
    with writer.loop(0, call.numbers["n_terms"]) as number:
        term = Record(terms, TERM, number)
        mixed.set((mixed.get() & (term["is_first"] - 1).cast(BYTE)) ^ _mask(call, term["source"] >> shift))
        writer.store(mixed.get(), call.scratch, term["out"] >> shift)


def _mask(call: ForestCall, number: Value) -> Value:
    return call.writer.load(call.scratch, BYTE, number)
