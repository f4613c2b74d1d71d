"""Linear quantization, and products of quantized matrices."""

import math

import numpy as np

from onnxloom.graph.element_types import dtype_of
from onnxloom.kernels.quantization import arithmetic_type
from onnxloom.opset.axes import positive_axis
from onnxloom.shapes.context import Context
from onnxloom.shapes.linalg import matmul
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


def _require_fit(x: ShapeResult, scale: ShapeResult, axis: int, block_size: int, context: Context) -> None:
    """A scale of several values needs as many positions, or blocks, along the axis."""
    sizes = scale.static_shape
    if x.shape is None or sizes is None or math.prod(sizes) == 1:
        return
    axis = 0 if x.rank == 1 else positive_axis(axis, x.rank)
    if block_size > 0:
        blocks = (x.dims[axis] + block_size - 1) // block_size
        context.equal_shapes((*x.dims[:axis], blocks, *x.dims[axis + 1 :]), sizes)
    else:
        context.equal_shapes([x.dims[axis]], sizes)


@rule("QuantizeLinear")
def quantize_linear(
    x: ShapeResult,
    scale: ShapeResult,
    zero_point: ShapeResult | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    context: Context,
) -> ShapeResult:
    _require_fit(x, scale, axis, block_size, context)
    return x.astype(dtype_of(output_dtype) if output_dtype else zero_point.dtype if zero_point else np.uint8)


@rule("DequantizeLinear")
def dequantize_linear(
    x: ShapeResult,
    scale: ShapeResult,
    zero_point: ShapeResult | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    context: Context,
) -> ShapeResult:
    _require_fit(x, scale, axis, block_size, context)
    if output_dtype:
        return x.astype(dtype_of(output_dtype))
    return x.astype(None if scale.dtype is None else arithmetic_type(scale.dtype))


@rule("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: ShapeResult) -> tuple[ShapeResult, ...]:
    return x.astype(np.uint8), ShapeResult.tensor(np.float32, ()), ShapeResult.tensor(np.uint8, ())


@rule("MatMulInteger")
def matmul_integer(a: ShapeResult, b: ShapeResult, *zero_points: ShapeResult | None, context: Context) -> ShapeResult:
    return matmul(a, b, context=context).astype(np.int32)


@rule("QLinearMatMul")
def qlinear_matmul(*inputs: ShapeResult, context: Context) -> ShapeResult:
    a, _, _, b, _, _, _, y_zero = inputs
    return matmul(a, b, context=context).astype(y_zero.dtype)
