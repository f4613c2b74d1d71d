"""Linear quantization."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, Position, product, quotient
from onnxloom.compiler.llvm.values import INT32, UINT8
from onnxloom.compiler.lowering.casts import converted, native_type
from onnxloom.compiler.lowering.operand import Operand, is_native
from onnxloom.compiler.lowering.reduce import fold
from onnxloom.compiler.lowering.registry import along, axis_in, expect, expect_shape, lowering, pointwise, replaced
from onnxloom.graph.element_types import HALVES
from onnxloom.kernels.cast import as_native
from onnxloom.kernels.quantization import arithmetic_type


def _scaling(
    function: Callable[[Expr, Expr, Expr], Expr], x: Operand, scale: Operand, zero: Operand, axis: int, block_size: int
) -> Operand:
    builder, shape = x.builder, x.shape
    # Each reader of constant weights widens them for itself, so that they stay small.
    is_lazy = x.known.array is not None and x.dtype.kind in "iu"
    if block_size > 0 and scale.rank == x.rank:
        place = axis_in(axis if x.rank > 1 else 0, x.rank)
        operands = _in_blocks(x, (scale, zero), place, block_size)
    else:
        operands = [x, *(_along_axis(parameter, x, axis) for parameter in (scale, zero))]
    y = (builder.formula if is_lazy else builder.compute)(
        operands[0].shape, lambda at: function(*(operand.at(at) for operand in operands))
    )
    return y if y.rank == len(shape) else builder.reshape(y, shape)


def _along_axis(parameter: Operand, x: Operand, axis: int) -> Operand:
    if all(size == 1 for size in parameter.shape):
        return x.builder.reshape(parameter, ())
    place = axis_in(axis if x.rank > 1 else 0, x.rank)
    x.builder.equal(x.shape[place], parameter.shape[0])
    return along(parameter, place, x.rank)


def _in_blocks(x: Operand, parameters: Sequence[Operand], axis: int, size: int) -> list[Operand]:
    """`x` and its parameters in one shape. Whole blocks get an axis of their own, so that no index needs dividing."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    is_whole = isinstance(length, int) and length % size == 0
    cut = x.builder.reshape(x, (*before, length // size, size, *after)) if is_whole else x

    def source(at: Position) -> Position:
        return replaced(at, axis + 1) if is_whole else replaced(at, axis, quotient(at[axis], size))

    for parameter in parameters:
        if product(parameter.shape) != 1 or parameter.rank == x.rank:
            expect_shape(parameter, (*before, (length + size - 1) // size, *after), "scale or zero point")
    return [cut, *(parameter.view(cut.shape, source) for parameter in parameters)]


def _quantized(x: Expr, step: Expr, origin: Expr) -> Expr:
    return rounded_into(x / step, origin)


def rounded_into(steps: Expr, origin: Expr) -> Expr:
    """As the type of the zero point `origin`. NaN becomes the lowest value."""
    expect(origin.dtype.kind in "iu" and origin.dtype.itemsize <= 2, "its result is no integer of 8 or 16 bits")
    limits = np.iinfo(origin.dtype)
    offset = origin.cast(INT32)
    low, high = ((end - offset).cast(FLOAT32) for end in (limits.min, limits.max))
    # It rounds to the same. For a bound of 0, LLVM would take two instructions.
    low -= 0.25
    steps = (steps > low).select(steps, low)
    return Expr("narrow", origin.dtype, (Expr("nearest", INT32, ((steps < high).select(steps, high),)) + offset,))


def _in_native_type(x: Operand) -> Operand:
    """A constant of 4-bit integers or of 8-bit floats, in a type that native code has and that holds it exactly."""
    if is_native(x.dtype) or x.known.array is None:
        return x
    return x.builder.constant(as_native(x.known.array))


@lowering("DequantizeLinear")
def dequantize(
    x: Operand,
    scale: Operand,
    zero: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Operand:
    dtype = native_type(output_dtype) if output_dtype else arithmetic_type(scale.dtype)
    zero = zero and _in_native_type(zero)
    if zero is None or (zero.known.array is not None and not zero.known.array.any()):
        zero = x.builder.constant(np.array(0, UINT8))

    def element(steps: Expr, step: Expr, origin: Expr) -> Expr:
        return converted(dequantized(steps, step, origin), dtype)

    return _scaling(element, _in_native_type(x), _in_native_type(scale), zero, axis, block_size)


def dequantized(x: Expr, step: Expr, origin: Expr) -> Expr:
    working = step.dtype if step.dtype == np.float64 else FLOAT32
    wide = INT32 if max(x.dtype.itemsize, origin.dtype.itemsize) <= 2 else working
    return (x.cast(wide) - origin.cast(wide)).cast(working) * step.cast(working)


@lowering("QuantizeLinear")
def quantize(
    x: Operand,
    scale: Operand,
    zero: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Operand:
    working = native_type(precision) if precision else arithmetic_type(scale.dtype)
    zero = zero or x.builder.constant(np.zeros((), native_type(output_dtype) if output_dtype else UINT8))

    def element(value: Expr, step: Expr, origin: Expr) -> Expr:
        value, step = converted(value, working), converted(step, working)
        if working in HALVES:
            return rounded_into((value.cast(FLOAT32) / step.cast(FLOAT32)).cast(working).cast(FLOAT32), origin)
        steps = value / step
        return rounded_into(steps if working == FLOAT32 else steps.apply("round").cast(FLOAT32), origin)

    return _scaling(element, x, _in_native_type(scale), zero, axis, block_size)


def _extreme_or_zero(kind: str, x: Operand) -> Operand:
    return x.builder.reshape(fold(kind, x, range(x.rank)), ()).map(lambda v: v.apply(kind, 0))


@lowering("DynamicQuantizeLinear")
def dynamic_quantize(x: Operand) -> tuple[Operand, Operand, Operand]:
    expect(x.dtype == FLOAT32, "its input is not float32")
    low, high = _extreme_or_zero("min", x), _extreme_or_zero("max_of_numbers", x)
    scale = pointwise(lambda a, b: a.apply("eq", b).select(1, (b - a) / 255), low, high)
    zero = pointwise(
        lambda a, step, origin: _quantized(-a, step, origin), low, scale, x.builder.constant(np.zeros((), UINT8))
    )
    return pointwise(_quantized, x, scale, zero), scale, zero
