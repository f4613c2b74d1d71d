"""Conversions between element types."""

import numpy as np
import onnx

from onnxloom.graph.element_types import dtype_of
from onnxloom.shapes.context import Context
from onnxloom.shapes.elementwise import computed, is_nonzero
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import DType


@rule("Cast")
def cast(x: ShapeResult, *, to: int | str, context: Context) -> ShapeResult:
    return _converted(x, dtype_of(onnx.TensorProto.DataType.Value(to.upper()) if isinstance(to, str) else to), context)


@rule("CastLike")
def cast_like(x: ShapeResult, target: ShapeResult, *, context: Context) -> ShapeResult:
    return _converted(x, target.dtype, context)


@rule("BitCast")
def bit_cast(x: ShapeResult, *, to: int) -> ShapeResult:
    return x.astype(dtype_of(to))


def _converted(x: ShapeResult, dtype: DType | None, context: Context) -> ShapeResult:
    """A model that casts a size to int32 is taken at its word that the size fits."""
    result = x.astype(dtype)
    if dtype in (np.dtype(np.int64), np.dtype(np.int32)):
        return computed(result, lambda context, size: size, [x], context)
    return computed(result, is_nonzero, [x], context) if dtype == np.dtype(bool) else result
