"""Linear quantization."""

from collections.abc import Callable

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr
from onnxloom.compiler.llvm.values import INT32, UINT8
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.reduce import fold
from onnxloom.compiler.lowering.registry import along, axis_in, expect, lowering, pointwise


def _scaling(
    function: Callable[[Expr, Expr, Expr], Expr], x: Operand, scale: Operand, zero: Operand | None, axis: int
) -> Operand:
    def spread(parameter: Operand) -> Operand:
        if all(size == 1 for size in parameter.shape):
            return x.builder.reshape(parameter, ())
        place = axis_in(axis if x.rank > 1 else 0, x.rank)
        x.builder.equal(x.shape[place], parameter.shape[0])
        return along(parameter, place, x.rank)

    expect(scale.dtype == FLOAT32, "its scale is not float32")
    operands = x, spread(scale), spread(zero or x.builder.constant(np.array(0, UINT8)))
    # Each reader of constant weights widens them for itself, so that they stay small.
    is_lazy = x.known.array is not None and x.dtype.kind in "iu"
    return (x.builder.formula if is_lazy else x.builder.compute)(
        x.shape, lambda at: function(*(y.at(at) for y in operands))
    )


def _quantized(x: Expr, step: Expr, origin: Expr) -> Expr:
    return rounded_into(x / step, origin)


def rounded_into(steps: Expr, origin: Expr) -> Expr:
    """As the type of the zero point `origin`. NaN becomes the lowest value."""
    expect(origin.dtype.kind in "iu" and origin.dtype.itemsize <= 2, "its result is no integer of 8 or 16 bits")
    limits, offset = np.iinfo(origin.dtype), origin.cast(INT32)
    low, high = ((end - offset).cast(FLOAT32) for end in (limits.min, limits.max))
    # It rounds to the same. For a bound of 0, LLVM would take two instructions.
    low -= 0.25
    steps = (steps > low).select(steps, low)
    return Expr("narrow", origin.dtype, (Expr("nearest", INT32, ((steps < high).select(steps, high),)) + offset,))


def _expect_unset(options: dict[str, int], *names: str) -> None:
    for name in names:
        expect(not options.get(name), f"it sets {name}")


@lowering("DequantizeLinear")
def dequantize(x: Operand, scale: Operand, zero: Operand | None = None, *, axis: int = 1, **options: int) -> Operand:
    _expect_unset(options, *options)
    is_centred = zero is None or (zero.known.array is not None and not zero.known.array.any())
    return _scaling(dequantized, x, scale, None if is_centred else zero, axis)


def dequantized(x: Expr, step: Expr, origin: Expr) -> Expr:
    wide = INT32 if max(x.dtype.itemsize, origin.dtype.itemsize) <= 2 else FLOAT32
    return (x.cast(wide) - origin.cast(wide)).cast(FLOAT32) * step


@lowering("QuantizeLinear")
def quantize(x: Operand, scale: Operand, zero: Operand | None = None, *, axis: int = 1, **options: int) -> Operand:
    _expect_unset(options, "block_size", "output_dtype", "precision")
    return _scaling(_quantized, x, scale, zero, axis)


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
