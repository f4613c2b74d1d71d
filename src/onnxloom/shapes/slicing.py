"""Slice, with positions that may be formulas."""

from onnxloom.dims import Size, maximum, minimum
from onnxloom.graph.model import PRIVATE
from onnxloom.opset.axes import positive_axes, positive_axis
from onnxloom.shapes.context import Context
from onnxloom.shapes.operands import Integers, constant_ints, entries_of
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult

_INT32_MAX = 2**31 - 1
_BEYOND_ANY_AXIS = 2**53


@rule("Prefix", domain=PRIVATE)
def prefix(x: ShapeResult, length: ShapeResult, *, axis: int, context: Context) -> ShapeResult:
    axis = positive_axis(axis, x.rank)
    size = context.data_dependent(0, x.dims[axis]) if length.scalar is None else length.scalar
    return x.like((*x.dims[:axis], size, *x.dims[axis + 1 :]))


@rule("Slice")
def slice_(
    x: ShapeResult, starts: Integers, ends: Integers, axes: Integers = None, steps: Integers = None, *, context: Context
) -> ShapeResult:
    listed, lists = constant_ints(axes), (starts, ends, steps)
    if listed is None or any(isinstance(given, ShapeResult) and not given.is_small for given in lists):
        return x.like(context.data_dependent(0, size) for size in x.dims)
    firsts, lasts, strides = map(entries_of, lists)
    sliced, strides = positive_axes(listed or range(len(firsts)), x.rank), strides or (1,) * len(firsts)
    if not len(firsts) == len(lasts) == len(sliced) == len(strides):
        raise ValueError(f"it has {len(firsts)} starts, {len(lasts)} ends, {len(sliced)} axes and {len(strides)} steps")
    shape = list(x.dims)
    for axis, start, end, step in zip(sliced, firsts, lasts, strides, strict=True):
        length = (
            None if start is None or end is None or step is None else _length(shape[axis], start, end, step, context)
        )
        shape[axis] = context.data_dependent(0, shape[axis]) if length is None else length
    return x.like(shape)


def _length(size: Size, start: Size, end: Size, step: Size, context: Context) -> Size | None:
    if step == 0:
        raise ValueError("a step is 0")
    first, last = _position(start, size, context), _position(end, size, context)
    if context.is_nonnegative(step):
        lows = [first] if context.is_nonnegative(first) else [first, 0]
        distance = minimum(*(high - low for high in (last, size) for low in lows), ranges=context.scope.ranges)
    elif context.is_nonnegative(-step):
        high = minimum(context.clipped(first), size - 1)
        distance, step = minimum(high - last, high + 1), -step
    else:
        return None
    return context.steps(distance, step)


def _position(index: Size, size: Size, context: Context) -> Size:
    """`index` counted from the front. It may still lie outside the axis."""
    # Exporters write the largest int32 or int64 for "to the end".
    if isinstance(index, int) and (abs(index) >= _BEYOND_ANY_AXIS or index in (_INT32_MAX, -_INT32_MAX, ~_INT32_MAX)):
        return size if index > 0 else -1
    if context.is_nonnegative(index):
        return index
    return index + size * (1 if context.is_nonnegative(-index - 1) else minimum(maximum(-index, 0), 1))
