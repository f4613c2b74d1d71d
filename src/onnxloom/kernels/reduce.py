"""Reductions, running totals and rankings along axes."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from onnxloom.kernels.elementwise import divide
from onnxloom.kernels.operands import Integers, integers
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widen, widened
from onnxloom.opset.axes import positive_axis
from onnxloom.values import DType, Tensor, single

Axes: TypeAlias = tuple[int, ...]
# Reduces a tensor over some axes, and keeps them with size 1.
Reduction: TypeAlias = Callable[[Tensor, Axes], Tensor]

# Below this length, sorting a whole row costs less than selecting from it first.
_SHORTEST_SELECTED_ROW = 32


def _reduction(op_type: str) -> Callable[[Reduction], Reduction]:
    def register(function: Reduction) -> Reduction:
        def reduce(x: Tensor, axes: Integers = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
            listed = integers(axes) or (() if noop_with_empty_axes else range(x.ndim))
            reduced = tuple({positive_axis(axis, x.ndim) for axis in listed})
            result = function(widen(x), reduced).astype(x.dtype, copy=False)
            return result if keepdims else result.squeeze(reduced)

        reduce.__name__ = function.__name__
        kernel(op_type)(reduce)
        return function

    return register


@_reduction("ReduceSum")
def reduce_sum(x: Tensor, axes: Axes) -> Tensor:
    return x.sum(axes, keepdims=True)


@_reduction("ReduceProd")
def reduce_prod(x: Tensor, axes: Axes) -> Tensor:
    return x.prod(axes, keepdims=True)


@_reduction("ReduceMean")
def reduce_mean(x: Tensor, axes: Axes) -> Tensor:
    total, count = reduce_sum(x, axes), math.prod(x.shape[axis] for axis in axes)
    return total / count if x.dtype.kind == "f" else divide(total, total.dtype.type(max(count, 1)))


@_reduction("ReduceMax")
def reduce_max(x: Tensor, axes: Axes) -> Tensor:
    return x.max(axes, keepdims=True) if x.size else x.max(axes, keepdims=True, initial=_extremes(x.dtype)[0])


@_reduction("ReduceMin")
def reduce_min(x: Tensor, axes: Axes) -> Tensor:
    return x.min(axes, keepdims=True) if x.size else x.min(axes, keepdims=True, initial=_extremes(x.dtype)[1])


def _extremes(dtype: DType) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


@_reduction("ReduceL1")
def reduce_l1(x: Tensor, axes: Axes) -> Tensor:
    return reduce_sum(np.abs(x), axes)


@_reduction("ReduceSumSquare")
def reduce_sum_square(x: Tensor, axes: Axes) -> Tensor:
    return reduce_sum(np.square(x), axes)


@_reduction("ReduceL2")
def reduce_l2(x: Tensor, axes: Axes) -> Tensor:
    return np.sqrt(reduce_sum_square(_as_float(x), axes))


@_reduction("ReduceLogSum")
def reduce_log_sum(x: Tensor, axes: Axes) -> Tensor:
    return np.log(reduce_sum(x, axes))


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    x = _as_float(x)
    largest = reduce_max(x, axes)
    shift = np.where(np.isfinite(largest), largest, 0)
    return reduce_log_sum(np.exp(x - shift), axes) + shift


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def _position_of(find: Callable[..., Tensor], x: Tensor, axis: int, keepdims: int, last: int) -> Tensor:
    axis = positive_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        raise ValueError(f"axis {axis} is empty")
    found = find(widen(np.flip(x, axis) if last else x), axis, keepdims=bool(keepdims))
    return (x.shape[axis] - 1 - found if last else found).astype(np.int64, copy=False)


@kernel("ArgMax")
def arg_max(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return _position_of(np.argmax, x, axis, keepdims, select_last_index)


@kernel("ArgMin")
def arg_min(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
    return _position_of(np.argmin, x, axis, keepdims, select_last_index)


def _running(
    accumulate: Callable[..., Tensor], start: int, x: Tensor, axis: Tensor, exclusive: int, reverse: int
) -> Tensor:
    along = positive_axis(single(axis, "axis"), x.ndim)
    rows = x.swapaxes(along, -1)[..., :: -1 if reverse else 1]
    if exclusive:
        rows = np.concatenate([np.full_like(rows[..., :1], start), rows[..., :-1]], -1)
    return accumulate(rows, -1, x.dtype)[..., :: -1 if reverse else 1].swapaxes(along, -1)


@kernel("CumSum")
@widened
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return _running(np.cumsum, 0, x, axis, exclusive, reverse)


@kernel("CumProd")
@widened
def cumulative_product(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return _running(np.cumprod, 1, x, axis, exclusive, reverse)


@kernel("LogCumSumExp")
@widened
def log_cumulative_sum_exp(x: Tensor, *, axis: int) -> Tensor:
    return np.logaddexp.accumulate(x.astype(np.float64), positive_axis(axis, x.ndim)).astype(x.dtype)


@kernel("TopK")
def top_k(x: Tensor, k: Tensor | int, *, axis: int, largest: int = 1) -> tuple[Tensor, Tensor]:
    """Equal values come in the order of their positions, and NaN is the largest value."""
    axis, count = positive_axis(axis, x.ndim), single(k, "k")
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k is {count}, and axis {axis} has {x.shape[axis]} elements")
    rows = widen(x).swapaxes(axis, -1)
    keys = rows if not largest else -rows if rows.dtype.kind == "f" else ~rows
    if rows.dtype.kind == "f" and (missing := np.isnan(rows)).any():
        order = np.lexsort(np.stack([keys, ~missing if largest else missing]))[..., :count]
    else:
        order = _first_in_order(keys, count)
    positions = order.swapaxes(axis, -1).astype(np.int64)
    return np.take_along_axis(x, positions, axis), positions


def _first_in_order(keys: Tensor, count: int) -> Tensor:
    """The first `count` positions of a stable sort along the last axis."""
    if count == 0 or keys.shape[-1] < max(_SHORTEST_SELECTED_ROW, 4 * count):
        return np.argsort(keys, -1, kind="stable")[..., :count]
    cut = np.partition(keys, count - 1, -1)[..., count - 1 : count]
    taken = keys <= cut
    surplus = taken.sum(-1, keepdims=True) - count
    if surplus.any():
        tied = keys == cut
        taken &= ~tied | (tied.cumsum(-1) <= tied.sum(-1, keepdims=True) - surplus)
    positions = (np.flatnonzero(taken) % keys.shape[-1]).reshape(*keys.shape[:-1], count)
    return np.take_along_axis(positions, np.argsort(np.take_along_axis(keys, positions, -1), -1, kind="stable"), -1)
