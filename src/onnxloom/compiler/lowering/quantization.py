"""Linear quantization, and products of quantized matrices where the processor multiplies four bytes at once."""

from collections.abc import Callable

import numpy as np

from onnxloom.compiler.formulas import Expr, Position, Stage, UnsupportedError, product, reduced
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.elementwise import FLOAT32
from onnxloom.compiler.lowering.reduce import fold
from onnxloom.compiler.lowering.registry import along, axis_in, expect, lowering, pointwise
from onnxloom.compiler.routines.copy import copy_kernel
from onnxloom.compiler.statements import Invoke
from onnxloom.compiler.targets.instructions import has_byte_products

UINT8, INT32 = np.dtype(np.uint8), np.dtype(np.int32)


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
    return pointwise(function, x, spread(scale), spread(zero or x.builder.constant(np.array(0, UINT8))))


def _quantized(x: Expr, step: Expr, origin: Expr) -> Expr:
    """NaN becomes the lowest value."""
    expect(origin.dtype.kind in "iu" and origin.dtype.itemsize <= 2, "its result is no integer of 8 or 16 bits")
    limits, steps = np.iinfo(origin.dtype), (x / step).apply("round") + origin.cast(FLOAT32)
    steps = (steps > limits.min).select(steps, limits.min)
    return (steps < limits.max).select(steps, limits.max).cast(origin.dtype)


def _expect_unset(options: dict[str, int], *names: str) -> None:
    for name in names:
        expect(not options.get(name), f"it sets {name}")


@lowering("DequantizeLinear")
def dequantize(x: Operand, scale: Operand, zero: Operand | None = None, *, axis: int = 1, **options: int) -> Operand:
    _expect_unset(options, *options)
    return _scaling(lambda v, step, origin: (v.cast(FLOAT32) - origin.cast(FLOAT32)) * step, x, scale, zero, axis)


@lowering("QuantizeLinear")
def quantize(x: Operand, scale: Operand, zero: Operand | None = None, *, axis: int = 1, **options: int) -> Operand:
    _expect_unset(options, "block_size", "output_dtype", "precision")
    return _scaling(_quantized, x, scale, zero, axis)


def _extreme_or_zero(kind: str, x: Operand) -> Operand:
    return x.builder.reshape(fold(kind, x, range(x.rank)), ()).map(lambda v: v.apply(kind, 0))


@lowering("DynamicQuantizeLinear")
def dynamic_quantize(x: Operand) -> tuple[Operand, Operand, Operand]:
    expect(x.dtype == FLOAT32, "its input is not float32")
    low, high = _extreme_or_zero("min", x), _extreme_or_zero("max", x)
    scale = pointwise(lambda a, b: a.apply("eq", b).select(1, (b - a) / 255), low, high)
    zero = pointwise(
        lambda a, step, origin: _quantized(-a, step, origin), low, scale, x.builder.constant(np.zeros((), UINT8))
    )
    return pointwise(_quantized, x, scale, zero), scale, zero


@lowering("MatMulInteger")
def matmul_integer(a: Operand, b: Operand, a_zero: Operand | None = None, b_zero: Operand | None = None) -> Operand:
    """The bytes are multiplied as they are, and the zero points come off afterwards."""
    builder, weights = a.builder, b.known.array
    offsets = np.zeros((), b.dtype) if b_zero is None else b_zero.known.array
    expect(has_byte_products(builder.target), "the processor cannot multiply four bytes at once")
    expect(a.dtype == UINT8 and a.rank and b.dtype.char in "bB", "its inputs are not uint8 by bytes")
    expect(not builder.hidden_axes(a), "it is inside a loop that runs all at once")
    if weights is None or offsets is None or weights.ndim != 2 or len(weights) % 4 or offsets.dtype != b.dtype:
        raise UnsupportedError("its weights are no constant matrix with a multiple of four rows")
    (depth, width), shift = weights.shape, 128 * (b.dtype == UINT8)
    expect(
        offsets.ndim <= 1 and offsets.size in (1, width) and (a_zero is None or a_zero.dtype == UINT8),
        "its zero points do not fit",
    )
    builder.equal(a.shape[-1], depth)
    signed, offsets = (weights ^ shift).view(np.int8), offsets.astype(INT32).reshape(-1) - shift
    fours, rows = builder.constant(np.ascontiguousarray(signed.T).view(INT32)), _in_fours(a)

    def products(others: Operand) -> Operand:
        def element(at: Position) -> Expr:
            return reduced(
                "add", [depth // 4], lambda k: rows.at([*at[:-1], *k]).apply("dot4", others.at([at[-1], *k]))
            )

        return builder.compute((*a.shape[:-1], others.shape[0]), element)

    y = products(fours)
    if offsets.any():
        sums = products(builder.constant(np.ones((1, depth), np.int8).view(INT32)))
        y = pointwise(lambda total, row, offset: total - row * offset, y, sums, builder.constant(offsets))
    if a_zero is None:
        return y
    columns = builder.constant(signed.sum(axis=0, dtype=INT32) - depth * offsets)
    return pointwise(
        lambda total, zero, column: total - zero.cast(INT32) * column, y, builder.reshape(a_zero, ()), columns
    )


def _in_fours(x: Operand) -> Operand:
    """The bytes of each row as int32s."""
    source = x.builder.dense(x)
    words = Stage(INT32, (*x.shape[:-1], x.shape[-1] // 4), source.depth, dense=True)
    arguments = (product(x.shape[:-1]), x.shape[-1], source, words)
    x.builder.blocks[source.depth].append(
        Invoke(x.builder.node, "copy", copy_kernel(x.builder.target), arguments, (words,), x.shape[-1] // 32)
    )
    return x.builder.whole(words)
