"""TopK."""

from dataclasses import replace

import numpy as np

from onnxloom.compiler.formulas import INT64, Expr, Index, product
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.registry import (
    Integers,
    expect,
    integers_in,
    lowering,
    replaced,
)
from onnxloom.compiler.routines.ranking import MOST_GROUPS, groups_for, ranking_kernel
from onnxloom.opset.axes import positive_axis

# The native TopK inserts each candidate into a sorted list.
_LARGEST_K = MOST_GROUPS // 2


@lowering("TopK")
def top_k(x: Operand, k: Integers, *, axis: int, largest: int = 1) -> tuple[Operand, Operand]:
    builder, axis, (count,) = x.builder, positive_axis(axis, x.rank), integers_in(k)
    expect(0 < count <= _LARGEST_K, f"its k is {count}, and native code takes 1 to {_LARGEST_K}")
    expect(x.dtype.kind in "fi" and x.dtype.itemsize >= 4, f"native code does not rank {x.dtype}")
    builder.at_most(count, x.shape[axis])
    order = [*(other for other in range(x.rank) if other != axis), axis]
    rows = x.transposed(order).map(lambda v: _order_key(v).apply("not") if largest else _order_key(v))
    keys, hidden = builder.dense(rows), builder.hidden_axes(rows)
    leading = (*(hidden_axis.size for hidden_axis in hidden), *rows.shape[:-1])
    found = builder.new_buffer(INT64, (*leading, count))
    kernel = ranking_kernel(builder.target, keys.dtype, groups_for(count))
    arguments = (product(leading), x.shape[axis], count, keys, found, builder.new_buffer(keys.dtype, (MOST_GROUPS,)))
    work = x.shape[axis] // 4 + 100 * count
    builder.call("top-k", kernel, arguments, arguments[4:], work)
    positions = replace(builder.whole(found, hidden).transposed(np.argsort(order).tolist()), limit=x.shape[axis])
    return builder.compute(positions.shape, lambda at: x.at(replaced(at, axis, Index.of(positions.at(at))))), positions


def _order_key(x: Expr) -> Expr:
    """An integer that sorts as `x` does, with NaN last."""
    return Expr("order_key", np.dtype(f"i{x.dtype.itemsize}"), (x,)) if x.dtype.kind == "f" else x
