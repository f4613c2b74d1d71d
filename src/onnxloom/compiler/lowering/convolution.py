"""A convolution is a matrix product whose rows are read in place, with no copy of patches."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxloom.compiler.formulas import (
    Expr,
    Index,
    Position,
    dense_strides,
    flat_index,
    index_value,
    product,
    reduced,
    typical,
)
from onnxloom.compiler.lowering.channels import lies_in_planes
from onnxloom.compiler.lowering.dot_products import Multiply
from onnxloom.compiler.lowering.int16_convolution import int16_convolution
from onnxloom.compiler.lowering.int16_products import Int16Weights, int16_weights
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.padding import padded, stored_in_order
from onnxloom.compiler.lowering.registry import (
    along,
    lowering,
    pointwise,
)
from onnxloom.compiler.lowering.uneven_tiles import channel_factors
from onnxloom.compiler.lowering.windows import slid_over, taps_of, windows_of
from onnxloom.compiler.lowering.winograd import tile_side, winograd
from onnxloom.dims import Size
from onnxloom.opset.windows import Window

_FEWEST_CHANNELS_LAST = 8


@lowering("Conv")
def conv(x: Operand, w: Operand, bias: Operand | None = None, *, group: int, **geometry: Any) -> Operand:
    windows = windows_of(w.shape[2:], group, geometry)
    x.builder.equal(x.shape[1], w.shape[1] * group)
    if (weights := w.known.array) is not None and (side := tile_side(x, weights, windows, group)):
        factors = channel_factors(weights, group)
        if factors is not None:
            return biased(winograd(x, weights, windows, group, side, factors), bias)
    if (rounded := int16_filters(x, w, windows, group)) is not None:
        return biased(int16_convolution(channels_last(x), rounded, windows), bias)
    if weights is None and group == 1 and set(windows) == {Window(1)} and lies_in_planes(x):
        return biased(_mixed_planes(x, w), bias)
    is_finite = weights is not None and w.shape[1] == 1 and bool(np.isfinite(weights).all())
    return biased(plainly_convolved(x, windows, group, w, is_finite=is_finite), bias)


def int16_filters(x: Operand, w: Operand, windows: Sequence[Window], group: int) -> Int16Weights | None:
    """None if the convolution stays float32."""
    is_plain = group == 1 and isinstance(x.shape[1], int) and x.rank == len(windows) + 2
    # The pixels that a stride skips need not be rounded if there is one tap.
    stride = 1 if product(w.shape[2:]) == 1 else math.prod(window.stride for window in windows)
    return int16_weights(x, w, share=stride) if is_plain else None


def _mixed_planes(x: Operand, w: Operand) -> Operand:
    """A pointwise convolution that copies neither operand."""

    def term(at: Position, k: Position) -> Expr:
        return x.at([at[0], *k, *at[2:]]) * w.at([at[1], *k, *[Index()] * (w.rank - 2)])

    shape = (x.shape[0], w.shape[0], *x.shape[2:])
    return x.builder.compute(shape, lambda at: reduced("add", w.shape[1:2], partial(term, at)))


def plainly_convolved(
    x: Operand,
    windows: Sequence[Window],
    group: int,
    w: Operand,
    *,
    is_finite: bool,
    zero: Operand | None = None,
    multiply: Multiply = Expr.__mul__,
) -> Operand:
    """`x` is padded with `zero`. A depthwise one leaves out the taps above and below the image, if they add nothing."""
    before = windows[0].padding(x.shape[2])[0] if x.rank == 4 and len(windows) == 2 else 0
    is_depthwise = group > 1 and w.shape[1] == 1
    zero = zero or x.builder.constant(np.zeros((), x.dtype))
    skips = is_finite and is_depthwise and isinstance(before, int) and before and windows[0].kernel != 1
    source, counts = slid_over(x, windows, partial(padded, x, fill=zero, bare_axis=2 if skips else None))
    if not skips:
        return convolved(source, counts, windows, group, w, multiply)

    def is_inside(place: Position) -> Expr:
        row = index_value(place[2] + -before)
        return (row > -1).apply("and", row < index_value(x.shape[2]))

    return convolved(source, counts, windows, group, w, multiply, is_inside=x.builder.formula(source.shape, is_inside))


def channels_last(x: Operand) -> Operand:
    """Asks the producer for the NHWC layout, or copies into it. In NCHW a few pixels would take a cache line each."""
    if x.value.op != "read" or typical(x.shape[1]) < _FEWEST_CHANNELS_LAST or x.value.detail.buffer.array is not None:
        return x
    buffer, indices, flat = x.value.detail
    if not buffer.dense:
        if buffer.innermost is None:
            buffer.innermost = next((number for number, index in enumerate(indices) if x.axes[1] in index.terms), None)
        return x
    strides = (indices[0] if flat else flat_index(indices, dense_strides(buffer.shape))).terms
    return x if strides.get(x.axes[1], 1) == 1 else stored_in_order(x, (0, *range(2, x.rank), 1))


def convolved(
    source: Operand,
    counts: Sequence[Size],
    windows: Sequence[Window],
    group: int,
    w: Operand,
    multiply: Multiply = Expr.__mul__,
    *beside: Operand,
    is_inside: Operand | None = None,
) -> Operand:
    """Only those pixels of `source` count for which `is_inside` holds."""
    builder = source.builder
    (filters, depth, *_) = w.shape
    per_group = filters // group
    shape = (source.shape[0], filters, *counts)
    builder.equal(filters, per_group * group)
    source = channels_last(source) if typical(filters) >= _FEWEST_CHANNELS_LAST else source

    def element(row: Index, part: Index, channel: Index, places: Position) -> Expr:
        def term(k: Position) -> Expr:
            pixel = [row, part * depth + k[0], *taps_of(windows, places, k[1:])]
            value = multiply(source.at(pixel), w.at([channel, *k]), *(x.at([row, part, *places]) for x in beside))
            return value if is_inside is None else Expr("only_if", value.dtype, (is_inside.at(pixel), value))

        return reduced("add", w.shape[1:], term)

    if group == 1:
        return builder.compute(shape, lambda at: element(at[0], Index(), at[1], at[2:]))
    if per_group == 1:
        return builder.compute(shape, lambda at: element(at[0], at[1], at[1], at[2:]))
    grouped = (source.shape[0], group, per_group, *counts)
    parts = builder.compute(grouped, lambda at: element(at[0], at[1], at[1] * per_group + at[2], at[3:]))
    return builder.assemble(shape, [(parts, lambda at: [at[0], at[1] * per_group + at[2], *at[3:]])])


def biased(y: Operand, bias: Operand | None) -> Operand:
    if bias is None:
        return y
    y.builder.equal(y.shape[1], *bias.shape)
    return pointwise(Expr.__add__, y, along(bias, 1, y.rank))
