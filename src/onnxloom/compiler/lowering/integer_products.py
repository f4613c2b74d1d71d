"""Products and convolutions of quantized tensors. Their sums are exact, in int32."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxloom.compiler.formulas import Expr, Position, Stage, product, reduced
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.elementwise import FLOAT32
from onnxloom.compiler.lowering.linalg import matmul
from onnxloom.compiler.lowering.quantization import UINT8, rounded_into
from onnxloom.compiler.lowering.registry import along, expect, lowering, pointwise
from onnxloom.compiler.lowering.windows import biased, conv
from onnxloom.compiler.routines.copy import copy_kernel
from onnxloom.compiler.statements import Invoke
from onnxloom.compiler.targets.instructions import has_byte_products
from onnxloom.values import Tensor, dtype_name

INT32 = np.dtype(np.int32)


def _spread(parameter: Operand, place: Callable[[Operand], Operand] = lambda given: given) -> Operand:
    """A scale or zero point: one number, or a tensor that `place` shapes to broadcast."""
    return parameter.builder.reshape(parameter, ()) if product(parameter.shape) == 1 else place(parameter)


def _by_row(parameter: Operand, a: Operand) -> Operand:
    return _spread(parameter, lambda given: along(given, 0, 2) if given.rank == 1 and a.rank > 1 else given)


def _centred(x: Operand, zero: Operand | None, *, stored: bool) -> Operand:
    """In int32, less its zero point. Unless it is `stored`, each reader widens the bytes for itself."""
    expect(x.dtype.char in "bB", f"it has no native form for {dtype_name(x.dtype)}")
    if zero is not None:
        expect(x.builder.broadcast(x.shape, zero.shape) == x.shape, "a zero point does not fit its tensor")

    def element(at: Position) -> Expr:
        return x.at(at).cast(INT32) if zero is None else x.at(at).cast(INT32) - zero.at(at).cast(INT32)

    return (x.builder.compute if stored else x.builder.formula)(x.shape, element)


def _unless_zero(zero: Operand | None) -> Operand | None:
    return None if zero is None or (zero.known.array is not None and not zero.known.array.any()) else zero


@lowering("MatMulInteger")
def matmul_integer(a: Operand, b: Operand, a_zero: Operand | None = None, b_zero: Operand | None = None) -> Operand:
    weights, offsets = b.known.array, np.zeros((), b.dtype) if b_zero is None else b_zero.known.array
    if weights is not None and offsets is not None and _takes_fours(a, a_zero, weights, offsets):
        return _product_in_fours(a, a_zero, weights, offsets)
    a_zero, b_zero = _unless_zero(a_zero), _unless_zero(b_zero)
    rows = _centred(a, a_zero and _by_row(a_zero, a), stored=True)
    return matmul(rows, _centred(b, b_zero and _spread(b_zero), stored=False))


def _takes_fours(a: Operand, a_zero: Operand | None, weights: Tensor, offsets: Tensor) -> bool:
    if not has_byte_products(a.builder.target) or a.dtype != UINT8 or not a.rank or a.builder.hidden_axes(a):
        return False
    if weights.ndim != 2 or len(weights) % 4 or not weights.size or weights.dtype.char not in "bB":
        return False
    one_zero = a_zero is None or (a_zero.dtype == UINT8 and product(a_zero.shape) == 1)
    return one_zero and offsets.dtype == weights.dtype and offsets.shape in ((), (1,), weights.shape[1:])


def _product_in_fours(a: Operand, a_zero: Operand | None, weights: Tensor, offsets: Tensor) -> Operand:
    """The bytes are multiplied as they are, and the zero points come off afterwards."""
    builder, depth, shift = a.builder, len(weights), 128 * (weights.dtype == UINT8)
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


@lowering("ConvInteger")
def conv_integer(
    x: Operand, w: Operand, x_zero: Operand | None = None, w_zero: Operand | None = None, **attributes: Any
) -> Operand:
    x_zero, w_zero = _unless_zero(x_zero), _unless_zero(w_zero)
    pixels = _centred(x, x_zero and x.builder.reshape(x_zero, ()), stored=True)
    filters = _centred(w, w_zero and _spread(w_zero, lambda given: along(given, 0, w.rank)), stored=False)
    return conv(pixels, filters, **attributes)


def _requantized(sums: Operand, factors: Operand, zero: Operand) -> Operand:
    y = pointwise(lambda total, factor, origin: rounded_into(total.cast(FLOAT32) * factor, origin), sums, factors, zero)
    expect(y.shape == sums.shape, "a scale or zero point does not fit its result")
    return y


def _factors(x_scale: Operand, w_scale: Operand, y_scale: Operand) -> Operand:
    expect(x_scale.dtype == w_scale.dtype == y_scale.dtype == FLOAT32, "its scales are not float32")
    return pointwise(lambda first, second, result: first * second / result, x_scale, w_scale, y_scale)


@lowering("QLinearMatMul")
def qlinear_matmul(
    a: Operand,
    a_scale: Operand,
    a_zero: Operand,
    b: Operand,
    b_scale: Operand,
    b_zero: Operand,
    y_scale: Operand,
    y_zero: Operand,
) -> Operand:
    factors = _factors(_by_row(a_scale, a), _spread(b_scale), _spread(y_scale))
    return _requantized(matmul_integer(a, b, a_zero, b_zero), factors, _spread(y_zero))


@lowering("QLinearConv")
def qlinear_conv(
    x: Operand,
    x_scale: Operand,
    x_zero: Operand,
    w: Operand,
    w_scale: Operand,
    w_zero: Operand,
    y_scale: Operand,
    y_zero: Operand,
    bias: Operand | None = None,
    **attributes: Any,
) -> Operand:
    sums = biased(conv_integer(x, w, x_zero, w_zero, **attributes), bias)
    factors = _factors(*(_spread(s, lambda given: along(given, 1, x.rank)) for s in (x_scale, w_scale, y_scale)))
    return _requantized(sums, factors, _spread(y_zero))
