"""Operators that make a tensor from a few numbers."""

import numpy as np

from onnxloom.graph.element_types import dtype_of
from onnxloom.shapes.context import Context
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import MOST_VALUES, ShapeResult
from onnxloom.values import Tensor


@rule("ConstantOfShape")
def constant_of_shape(shape: ShapeResult, *, value: Tensor | None, context: Context) -> ShapeResult:
    dtype = np.float32 if value is None else value.dtype
    return ShapeResult.tensor(dtype, context.sizes_in(shape) if shape.is_small else None)


@rule("EyeLike")
def eye_like(x: ShapeResult, *, dtype: int | None) -> ShapeResult:
    if x.shape is not None and x.rank != 2:
        raise ValueError("it needs a matrix")
    return ShapeResult.tensor(x.dtype if dtype is None else dtype_of(dtype), x.shape or (None, None))


@rule("Range")
def range_(start: ShapeResult, limit: ShapeResult, delta: ShapeResult, *, context: Context) -> ShapeResult:
    first, last, step = start.scalar, limit.scalar, delta.scalar
    if first is None or last is None or step is None:
        return start.like([_float_count(start.array, limit.array, delta.array)])
    if step == 0:
        raise ValueError("the step is 0")
    if context.is_nonnegative(step):
        count = context.steps(last - first, step)
    elif context.is_nonnegative(-step):
        count = context.steps(first - last, -step)
    else:
        return start.like([None])
    result = start.like([count])
    if isinstance(count, int) and count <= MOST_VALUES:
        return result.with_values([first + index * step for index in range(count)])
    return result


def _float_count(start: Tensor | None, limit: Tensor | None, delta: Tensor | None) -> int | None:
    """The count, unless the precision in which it is computed could change it."""
    if start is None or limit is None or delta is None or not float(delta.item()):
        return None
    first, last, step = (float(tensor.item()) for tensor in (start, limit, delta))
    with np.errstate(all="ignore"):
        counts = {
            np.ceil(float(kind(last) - kind(first)) / step) for kind in (start.dtype.type, np.float32, np.float64)
        }
    return max(int(counts.pop()), 0) if len(counts) == 1 and np.isfinite(min(counts)) else None
