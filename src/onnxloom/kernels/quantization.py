"""Linear quantization, and products of quantized matrices."""

import ml_dtypes
import numpy as np

from onnxloom.graph.element_types import dtype_of
from onnxloom.kernels.cast import as_native, convert
from onnxloom.kernels.linalg import wide_product
from onnxloom.kernels.registry import kernel
from onnxloom.opset.axes import positive_axis
from onnxloom.values import DType, Tensor, dtype_name, is_float

_FLOAT32, _UINT8 = np.dtype(np.float32), np.dtype(np.uint8)
# float32 holds any sum of this many products of bytes exactly.
_LONGEST_FLOAT32_SUM = 2**24 // 255**2


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point, given for the tensor, for an axis or for blocks, in a shape that broadcasts to `x`."""
    if parameter.size == 1 and not (block_size and parameter.ndim == x.ndim):
        return parameter.reshape(())
    axis = 0 if x.ndim == 1 else positive_axis(axis, x.ndim)
    length = x.shape[axis]
    expected = (*x.shape[:axis], -(-length // block_size), *x.shape[axis + 1 :]) if block_size > 0 else (length,)
    if parameter.shape != expected:
        raise ValueError(f"the scale and the zero point must be scalars or have shape {list(expected)}")
    if block_size > 0:
        return parameter.take(np.arange(length) // block_size, axis)
    return parameter.reshape(length, *(1,) * (x.ndim - axis - 1))


def arithmetic_type(scale: DType) -> DType:
    """The scale's own type, unless it holds only integers or powers of two."""
    return scale if scale.itemsize > 1 and is_float(scale) else _FLOAT32


def quantized(steps: Tensor, zero_point: Tensor | None, dtype: DType, saturate: int = 1) -> Tensor:
    """Floats that are already divided by their scale, rounded and shifted into `dtype`."""
    zero = 0 if zero_point is None else zero_point.astype(np.float32)
    if is_float(dtype):
        return convert(steps if zero_point is None else steps + zero, dtype, saturate=saturate)
    limits = ml_dtypes.iinfo(dtype)
    # NaN becomes the lowest value, whatever the processor.
    return np.minimum(np.fmax(np.rint(steps) + zero, int(limits.min)), int(limits.max)).astype(dtype)


@kernel("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else _UINT8 if zero_point is None else zero_point.dtype
    if zero_point is not None and zero_point.dtype != dtype:
        raise ValueError(f"output_dtype is {dtype_name(dtype)}, and the zero point is {dtype_name(zero_point.dtype)}")
    working = dtype_of(precision) if precision else arithmetic_type(scale.dtype)
    steps = convert(x, working) / _spread(convert(scale, working), x, axis, block_size)
    zero = None if zero_point is None else _spread(zero_point, x, axis, block_size)
    return quantized(steps.astype(np.float32) if working.itemsize < 4 else steps, zero, dtype, saturate)


@kernel("DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    working = np.promote_types(as_native(scale).dtype, np.float32)
    steps = x.astype(working)
    if zero_point is not None:
        steps -= _spread(zero_point.astype(working), x, axis, block_size)
    steps *= _spread(scale.astype(working), x, axis, block_size)
    return convert(steps, dtype_of(output_dtype) if output_dtype else arithmetic_type(scale.dtype))


@kernel("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray(1 if high == low else (high - low) / 255, x.dtype)
    zero_point = quantized(-low / scale, None, _UINT8)
    return quantized(x / scale, zero_point, _UINT8), scale, zero_point


def _by_row(parameter: Tensor, a: Tensor) -> Tensor:
    return parameter[:, None] if parameter.ndim == 1 and a.ndim > 1 else parameter


def _centred_product(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """In floats that are wide enough to be exact for bytes, because only floats reach BLAS."""
    short = a.ndim > 0 and a.shape[-1] <= _LONGEST_FLOAT32_SUM
    working: DType = _FLOAT32 if short else np.dtype(np.float64)
    left, right = a.astype(working), b.astype(working)
    if a_zero is not None:
        left -= _by_row(as_native(a_zero), a)
    if b_zero is not None:
        right -= as_native(b_zero)
    return wide_product(left, right)


@kernel("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    product = _centred_product(a, b, a_zero, b_zero)
    # A sum may wrap in 32 bits, which a direct conversion from float64 leaves undefined.
    return (product.astype(np.int64) if product.dtype == np.float64 else product).astype(np.int32)


@kernel("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    rows, columns, result = (
        scale.astype(np.float32).reshape(() if scale.size == 1 else scale.shape)
        for scale in (a_scale, b_scale, y_scale)
    )
    factor = _by_row(rows, a) * columns / result
    steps = _centred_product(a, b, a_zero, b_zero).astype(np.float32, copy=False) * factor
    return quantized(steps, y_zero.reshape(()) if y_zero.size == 1 else y_zero, y_zero.dtype)
