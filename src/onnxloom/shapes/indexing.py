"""Operators that read or write elements at given positions."""

import math

import numpy as np

from onnxloom.dims import Size, minimum
from onnxloom.graph.mapped import check_readable
from onnxloom.opset.axes import positive_axis
from onnxloom.shapes.context import Context
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult, UndecidedError


@rule("Gather")
def gather(x: ShapeResult, indices: ShapeResult, *, axis: int, context: Context) -> ShapeResult:
    axis = positive_axis(axis, x.rank)
    _require_reach(indices, x.dims[axis], context)
    return x.like((*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]))


def _require_reach(indices: ShapeResult, size: Size, context: Context) -> None:
    if indices.array is not None and indices.array.size:
        check_readable(indices.array)
        needed = max(int(indices.array.max()) + 1, -int(indices.array.min()))
        if isinstance(size, int) and size < needed:
            raise ValueError(f"an index is out of bounds for an axis of size {size}")
        context.at_most(needed, size)


@rule("GatherElements")
def gather_elements(x: ShapeResult, indices: ShapeResult, *, axis: int, context: Context) -> ShapeResult:
    _require_inside(x, indices, axis, context)
    return x.like(indices.shape)


def _require_inside(x: ShapeResult, indices: ShapeResult, axis: int, context: Context) -> None:
    if x.shape is None or indices.shape is None:
        return
    if x.rank != indices.rank:
        raise ValueError("the indices must have the data's rank")
    for other, (size, reached) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if other == positive_axis(axis, x.rank):
            _require_reach(indices, size, context)
        else:
            context.at_most(reached, size)


@rule("GatherND")
def gather_nd(x: ShapeResult, indices: ShapeResult, *, batch_dims: int = 0, context: Context) -> ShapeResult:
    return x.like(_addressed_shape(x, indices, batch_dims, context))


def _addressed_shape(x: ShapeResult, indices: ShapeResult, batch_dims: int, context: Context) -> tuple[Size, ...]:
    if not 0 <= batch_dims < indices.rank:
        raise ValueError(f"the indices need more than {batch_dims} axes")
    *tuples, depth = indices.dims
    if not isinstance(depth, int):
        raise UndecidedError
    if batch_dims + depth > x.rank:
        raise ValueError(f"the indices address {batch_dims + depth} axes, and the data has {x.rank}")
    batch = context.equal_shapes(x.dims[:batch_dims], tuples[:batch_dims])
    return (*batch, *tuples[batch_dims:], *x.dims[batch_dims + depth :])


@rule("Scatter", "ScatterElements")
def scatter_elements(
    x: ShapeResult, indices: ShapeResult, updates: ShapeResult, *, axis: int, context: Context
) -> ShapeResult:
    _require_inside(x, indices, axis, context)
    if indices.shape is not None and updates.shape is not None:
        context.equal_shapes(indices.shape, updates.shape)
    return x


@rule("ScatterND")
def scatter_nd(x: ShapeResult, indices: ShapeResult, updates: ShapeResult, *, context: Context) -> ShapeResult:
    if x.shape is not None and updates.shape is not None and indices.shape and isinstance(indices.shape[-1], int):
        context.equal_shapes(updates.shape, _addressed_shape(x, indices, 0, context))
    return x


@rule("TensorScatter")
def tensor_scatter(
    cache: ShapeResult, update: ShapeResult, *_: ShapeResult | None, axis: int, context: Context
) -> ShapeResult:
    if cache.shape is not None and update.shape is not None:
        axis = positive_axis(axis, cache.rank)
        context.equal_shapes(*(shape[:axis] + shape[axis + 1 :] for shape in (cache.shape, update.shape)))
        context.at_most(update.shape[axis], cache.shape[axis])
    return cache


@rule("OneHot")
def one_hot(indices: ShapeResult, depth: ShapeResult, values: ShapeResult, *, axis: int) -> ShapeResult:
    axis = positive_axis(axis, indices.rank + 1)
    return values.like((*indices.dims[:axis], depth.ints[0] if depth.ints else depth.scalar, *indices.dims[axis:]))


@rule("NonZero")
def non_zero(x: ShapeResult, *, context: Context) -> ShapeResult:
    if x.shape is None:
        return ShapeResult.tensor(np.int64, (None, None))
    return ShapeResult.tensor(np.int64, (x.rank, context.data_dependent(0, math.prod(x.shape))))


@rule("Compress")
def compress(x: ShapeResult, condition: ShapeResult, *, axis: int | None, context: Context) -> ShapeResult:
    shape, axis = _along(x, axis)
    if condition.array is not None:
        check_readable(condition.array)
        kept: Size = int(np.count_nonzero(condition.array))
    else:
        kept = context.data_dependent(0, minimum(shape[axis], *(condition.shape or ())))
    return x.like((*shape[:axis], kept, *shape[axis + 1 :]))


@rule("Unique")
def unique(x: ShapeResult, *, axis: int | None, context: Context) -> list[ShapeResult]:
    shape, axis = _along(x, axis)
    count = context.data_dependent(minimum(shape[axis], 1), shape[axis])
    positions = [ShapeResult.tensor(np.int64, [size]) for size in (count, shape[axis], count)]
    return [x.like((*shape[:axis], count, *shape[axis + 1 :])), *positions]


def _along(x: ShapeResult, axis: int | None) -> tuple[tuple[Size, ...], int]:
    """With no axis, the operator works on the flattened input."""
    return ((math.prod(x.dims),), 0) if axis is None else (x.dims, positive_axis(axis, x.rank))


@rule("Trilu")
def trilu(x: ShapeResult, *_: ShapeResult | None) -> ShapeResult:
    if x.rank < 2:
        raise ValueError("it needs an input of rank 2 or more")
    return x


@rule("ReverseSequence")
def reverse_sequence(
    x: ShapeResult, lengths: ShapeResult, *, batch_axis: int, time_axis: int, context: Context
) -> ShapeResult:
    if {batch_axis, time_axis} != {0, 1}:
        raise ValueError(f"batch_axis and time_axis must be 0 and 1 in either order, not {batch_axis} and {time_axis}")
    if lengths.shape is not None:
        context.equal_shapes(lengths.shape, [x.dims[positive_axis(batch_axis, x.rank)]])
    return x
