"""TopK and Unique, which order integer keys that stand for the elements."""

from dataclasses import replace

import numpy as np

from onnxloom.compiler.formulas import INT64, Expr, Index, product
from onnxloom.compiler.llvm.values import INT32
from onnxloom.compiler.lowering.measuring import measured, only_entry
from onnxloom.compiler.lowering.movement import gather
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import Integers, Measure, axis_in, expect_kind, lowering, replaced
from onnxloom.compiler.routines.ranking import MOST_GROUPS, groups_for, ranking_kernel
from onnxloom.compiler.routines.sorting import sorted_ranking_kernel, unique_kernel

# Up to this k, each candidate is inserted into a sorted list.
_LONGEST_LIST = MOST_GROUPS // 2


@lowering("TopK")
def top_k(x: Operand, k: Integers, *, axis: int, largest: int = 1, measure: Measure) -> tuple[Operand, Operand]:
    builder = x.builder
    axis = axis_in(axis, x.rank)
    expect_kind(x, "fiu")
    count = measured(only_entry(k, "k"), builder, measure)
    length = x.shape[axis]
    builder.at_most(count, length)
    order = [*(other for other in range(x.rank) if other != axis), axis]
    rows = x.transposed(order).map(lambda v: _order_key(v).apply("not") if largest else _order_key(v))
    keys = builder.dense(rows)
    hidden = builder.hidden_axes(rows)
    leading = (*(hidden_axis.size for hidden_axis in hidden), *rows.shape[:-1])
    found = builder.new_buffer(INT64, (*leading, count))
    if isinstance(count, int) and 0 < count <= _LONGEST_LIST:
        kernel = ranking_kernel(builder.target, keys.dtype, groups_for(count))
        scratch = [builder.new_buffer(keys.dtype, (MOST_GROUPS,))]
    else:
        kernel = sorted_ranking_kernel(builder.target, keys.dtype)
        scratch = [builder.new_buffer(dtype, (2 * length,)) for dtype in (keys.dtype, INT64)]
    arguments = (product(leading), length, count, keys, found, *scratch)
    builder.call("top-k", kernel, arguments, (found, *scratch), length // 4 + 100 * count)
    positions = replace(builder.whole(found, hidden).transposed(np.argsort(order).tolist()), limit=length)
    return builder.compute(positions.shape, lambda at: x.at(replaced(at, axis, Index.of(positions.at(at))))), positions


@lowering("Unique")
def unique(x: Operand, *, axis: int | None, sorted: int, measure: Measure) -> tuple[Operand, ...]:
    builder = x.builder
    x, axis = (builder.reshape(x, [product(x.shape)]), 0) if axis is None else (x, axis_in(axis, x.rank))
    lines = x.transposed([axis, *(other for other in range(x.rank) if other != axis)])
    keys = builder.dense(lines.map(_order_key))
    count = lines.shape[0]
    width = product(lines.shape[1:])
    firsts, groups, sizes = (builder.new_buffer(INT64, (count,)) for _ in range(3))
    total = builder.new_buffer(INT64, ())
    targets = (firsts, groups, sizes, total, *(builder.new_buffer(t, (2 * count,)) for t in (keys.dtype, INT64)))
    kernel = unique_kernel(builder.target, keys.dtype, bool(sorted))
    # As a single row, so that it is never cut into blocks.
    builder.call("unique", kernel, (1, count, width, keys, *targets), targets, 40 * count * width)
    distinct = measure(builder.whole(total))
    first, size = (builder.whole(buffer).view([distinct], lambda at: at) for buffer in (firsts, sizes))
    return gather(x, replace(first, limit=count), axis=axis), first, builder.whole(groups), size


def _order_key(x: Expr) -> Expr:
    """An int32 or int64 that sorts as `x` does, with NaN last."""
    if x.dtype.itemsize < 4:
        return x.cast(INT32)
    signed = np.dtype(f"i{x.dtype.itemsize}")
    if x.dtype.kind == "u":
        return x.cast(signed).apply("xor", np.iinfo(signed).min)
    return Expr("order_key", signed, (x,)) if x.dtype.kind == "f" else x
