"""Products and convolutions of quantized tensors. Their sums are exact, in int32."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, Position, product, reduced
from onnxloom.compiler.llvm.values import INT16, INT32
from onnxloom.compiler.lowering.casts import cast_to
from onnxloom.compiler.lowering.convolution import biased, convolved, plainly_convolved
from onnxloom.compiler.lowering.dot_products import Multiply, Words, centred
from onnxloom.compiler.lowering.linalg import matmul
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.quantization import rounded_into
from onnxloom.compiler.lowering.registry import along, expect, expect_shape, lowering, pointwise
from onnxloom.compiler.lowering.windows import slid_over, windows_of
from onnxloom.compiler.lowering.winograd import tile_side, winograd
from onnxloom.compiler.targets.instructions import dot_product_dtype
from onnxloom.opset.windows import Window
from onnxloom.values import DType, Tensor, dtype_name

# float32 holds a sum of this many products of bytes exactly.
_MOST_EXACT_TERMS = 256


def _broadcastable(parameter: Operand, place: Callable[[Operand], Operand] = lambda given: given) -> Operand:
    """A scale or zero point: one number, or a tensor that `place` shapes to broadcast."""
    return parameter.builder.reshape(parameter, ()) if product(parameter.shape) == 1 else place(parameter)


def _by_row(parameter: Operand, a: Operand) -> Operand:
    return _broadcastable(parameter, lambda given: along(given, 0, 2) if given.rank == 1 and a.rank > 1 else given)


def _check_bytes(x: Operand, zero: Operand | None) -> None:
    expect(x.dtype.char in "bB", f"it has no native form for {dtype_name(x.dtype)}")
    if zero is not None:
        expect(zero.dtype == x.dtype and zero.rank <= x.rank, "a zero point does not fit its tensor")
        for size, wanted in zip(x.builder.broadcast(x.shape, zero.shape), x.shape, strict=True):
            x.builder.equal(size, wanted)


def _constants(w: Operand, zero: Operand | None) -> tuple[Tensor, Tensor] | None:
    weights = w.known.array
    zeros = np.zeros((), w.dtype) if zero is None else zero.known.array
    return None if weights is None or zeros is None or not weights.size else (weights, zeros)


@lowering("MatMulInteger")
def matmul_integer(a: Operand, b: Operand, a_zero: Operand | None = None, b_zero: Operand | None = None) -> Operand:
    constants = _constants(b, b_zero)
    a_zero = a_zero and _by_row(a_zero, a)
    b_zero = b_zero and _broadcastable(b_zero)
    _check_bytes(a, a_zero)
    _check_bytes(b, b_zero)
    by_row = a_zero is None or a_zero.shape[-1:] in ((), (1,))
    if constants is None or b.rank != 2 or not a.rank or not by_row or (b_zero and b_zero.rank > 1):
        return matmul(centred(a, a_zero, INT32, stored=True), centred(b, b_zero, INT32, stored=False))
    expect(isinstance(a.builder.equal(a.shape[-1], b.shape[0]), int), "its depth is not constant")
    words = Words(a.view((*a.shape[:-1], b.shape[0]), lambda at: at), a_zero, constants[0].T)
    rows = words.along(a.rank - 1, [(0, 0)] * a.rank)

    def products(columns: Operand, multiply: Multiply, *beside: Operand) -> Operand:
        def term(at: Position, k: Position) -> Expr:
            return multiply(rows.at([*at[:-1], *k]), columns.at([at[-1], *k]), *(x.at(at) for x in beside))

        shape = (*a.shape[:-1], columns.shape[0])
        return a.builder.compute(shape, lambda at: reduced("add", columns.shape[1:], partial(term, at)))

    return words.sums(products, constants[1], -1)


@lowering("ConvInteger")
def conv_integer(
    x: Operand, w: Operand, x_zero: Operand | None = None, w_zero: Operand | None = None, *, group: int, **geometry: Any
) -> Operand:
    builder = x.builder
    constants = _constants(w, w_zero)
    windows = windows_of(w.shape[2:], group, geometry)
    x_zero = x_zero and builder.reshape(x_zero, ())
    w_zero = w_zero and _broadcastable(w_zero, lambda z: along(z, 0, w.rank))
    _check_bytes(x, x_zero)
    _check_bytes(w, w_zero)
    x = x.view((x.shape[0], builder.equal(w.shape[1] * group, x.shape[1]), *x.shape[2:]), lambda at: at)
    builder.equal(w.shape[0], w.shape[0] // group * group)
    terms = product(w.shape[1:])
    dtype = FLOAT32 if isinstance(terms, int) and terms <= _MOST_EXACT_TERMS else INT32
    if constants is None:
        return _widened_conv(x, x_zero, centred(w, w_zero, dtype, stored=True), windows, group)
    if group > 1 and w.shape[1] % 4 != 0:
        return _widened_conv(x, x_zero, builder.constant(_centred_filters(*constants, dtype)), windows, group)
    if dot_product_dtype(builder.target) == INT16 and w.shape[2:] == (3, 3):
        wide = _centred_filters(*constants, INT16)
        pixels = centred(x, x_zero, INT16, stored=True)
        if side := tile_side(pixels, wide, windows, group):
            return winograd(pixels, wide, windows, group, side)
    words = Words(x, x_zero, constants[0], group)
    source, counts = slid_over(x, windows, partial(words.along, 1))
    return words.sums(partial(convolved, source, counts, windows, group), constants[1], 1)


def _centred_filters(weights: Tensor, zeros: Tensor, dtype: DType) -> Tensor:
    return weights.astype(dtype) - zeros.reshape(-1, *[1] * (weights.ndim - 1))


def _widened_conv(x: Operand, zero: Operand | None, filters: Operand, windows: Sequence[Window], group: int) -> Operand:
    """The pixels stay bytes until they are multiplied, so that a depthwise layer's fit in a cache."""
    origin = zero or x.builder.constant(np.zeros((), x.dtype))

    def multiply(pixel: Expr, weight: Expr) -> Expr:
        return (pixel.cast(INT32) - origin.at([]).cast(INT32)).cast(weight.dtype) * weight

    sums = plainly_convolved(x, windows, group, filters, is_finite=True, zero=origin, multiply=multiply)
    return sums if sums.dtype == INT32 else sums.map(lambda total: Expr("whole", INT32, (total,)))


def _requantized(sums: Operand, factors: Operand, zero: Operand) -> Operand:
    y = pointwise(lambda total, factor, origin: rounded_into(total.cast(FLOAT32) * factor, origin), sums, factors, zero)
    expect_shape(y, sums.shape, "scale or zero point")
    return y


def _factors(x_scale: Operand, w_scale: Operand, y_scale: Operand) -> Operand:
    scales = (cast_to(scale, FLOAT32) for scale in (x_scale, w_scale, y_scale))
    return pointwise(lambda first, second, result: first * second / result, *scales)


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
    factors = _factors(_by_row(a_scale, a), _broadcastable(b_scale), _broadcastable(y_scale))
    return _requantized(matmul_integer(a, b, a_zero, b_zero), factors, _broadcastable(y_zero))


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
    factors = _factors(*(_broadcastable(s, lambda given: along(given, 1, x.rank)) for s in (x_scale, w_scale, y_scale)))
    return _requantized(sums, factors, _broadcastable(y_zero))
