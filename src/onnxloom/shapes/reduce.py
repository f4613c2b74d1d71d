"""Reductions, running totals and rankings along axes."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from onnxloom.dims import Size, maximum, minimum
from onnxloom.opset.axes import positive_axes, positive_axis
from onnxloom.shapes.context import Context
from onnxloom.shapes.operands import Integers, constant_ints, entries_of
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult

_TOTALS: dict[str, Callable[[Sequence[Any]], Size]] = {
    "ReduceSum": sum,
    "ReduceProd": math.prod,
    "ReduceMax": lambda sizes: maximum(*sizes),
    "ReduceMin": lambda sizes: minimum(*sizes),
}


@rule("ReduceSum", "ReduceProd", "ReduceMean", "ReduceMax", "ReduceMin")
@rule("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def reduce(
    x: ShapeResult, axes: Integers = None, *, keepdims: int, noop_with_empty_axes: int = 0, context: Context
) -> ShapeResult:
    listed = constant_ints(axes)
    if listed is None:
        return x.like([1 if size == 1 else None for size in x.dims] if keepdims else None)
    if not listed and noop_with_empty_axes:
        return x
    if not listed and not keepdims and x.shape is None:
        return x.like(())
    result = x.like(_reduced(x.dims, {positive_axis(axis, x.rank) for axis in listed} or range(x.rank), keepdims))
    total = _TOTALS.get(context.node.op_type)
    if total and x.formulas is not None and all(size == 1 for size in result.dims) and None not in x.entries:
        return result.with_values([total(x.entries)])
    return result


def _reduced(shape: Sequence[Size], axes: Collection[int], keepdims: int) -> list[Size]:
    return [1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes]


@rule("ArgMax", "ArgMin")
def position_of_extreme(x: ShapeResult, *, axis: int, keepdims: int, context: Context) -> ShapeResult:
    axis = positive_axis(axis, x.rank)
    context.at_most(1, x.dims[axis])
    return ShapeResult.tensor(np.int64, _reduced(x.dims, [axis], keepdims))


@rule("CumSum", "CumProd", "LogCumSumExp")
def running_total(x: ShapeResult, axis: ShapeResult | int) -> ShapeResult:
    if x.shape is not None:
        positive_axes((axis,) if isinstance(axis, int) else axis.ints or (), x.rank)
    return x


@rule("TopK")
def top_k(x: ShapeResult, k: ShapeResult | int, *, axis: int, context: Context) -> tuple[ShapeResult, ShapeResult]:
    axis, shape = positive_axis(axis, x.rank), list(x.dims)
    (count,) = (k,) if isinstance(k, int) else entries_of(k) if k.is_small else (None,)
    if count is None:
        count = context.data_dependent(0, shape[axis])
    context.at_most(0, count)
    context.at_most(count, shape[axis])
    shape[axis] = count
    return x.like(shape), ShapeResult.tensor(np.int64, shape)
