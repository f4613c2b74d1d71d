"""Convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.dims import Size
from onnxloom.graph.model import PRIVATE
from onnxloom.opset.windows import Window, make_windows, per_axis
from onnxloom.shapes.context import Context
from onnxloom.shapes.layout import dims_of, known, require_shape, require_size, window_counts
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


def _operands(
    x: ShapeResult, w: ShapeResult, context: Context, kernel_shape: Sequence[int] = (), **geometry: Any
) -> tuple[tuple[Size, ...], tuple[Size, ...], tuple[Window, ...]]:
    """The sizes of the input and of the weights, and the windows."""
    rank = len(kernel_shape) + 2 if kernel_shape else (x if w.shape is None else w).rank
    if rank < 3:
        raise ValueError("it needs a batch axis, a channel axis and a spatial axis")
    filters = dims_of(w, rank)
    kernel = context.equal_shapes(filters[2:], kernel_shape) if kernel_shape else filters[2:]
    return dims_of(x, rank), filters, make_windows(kernel, **geometry)


@rule("Conv")
@rule("TrainedConv", domain=PRIVATE)
def conv(
    x: ShapeResult, w: ShapeResult, bias: ShapeResult | None = None, *, group: int, context: Context, **geometry: Any
) -> ShapeResult:
    (batch, channels, *sizes), (filters, depth, *_), windows = _operands(x, w, context, **geometry)
    context.equal(channels, depth * group)
    context.divisible(filters, group)
    require_shape(context, bias, filters)
    dtype = w.dtype if x.dtype is None else x.dtype
    return ShapeResult.tensor(dtype, (batch, filters, *window_counts(context, windows, sizes)))


@rule("ConvInputGradient", "MaxPoolGradient", domain=PRIVATE)
def input_gradient(_g: ShapeResult, _other: ShapeResult, x: ShapeResult) -> ShapeResult:
    return x.without_contents()


@rule("ConvFilterGradient", domain=PRIVATE)
def filter_gradient(_g: ShapeResult, w: ShapeResult, _x: ShapeResult) -> ShapeResult:
    return w.without_contents()


@rule("ConvInteger")
def conv_integer(x: ShapeResult, w: ShapeResult, *_: Any, context: Context, **attributes: Any) -> ShapeResult:
    return conv(x, w, context=context, **attributes).astype(np.int32)


@rule("QLinearConv")
def qlinear_conv(*inputs: Any, context: Context, **attributes: Any) -> ShapeResult:
    x, _, _, w, _, _, _, y_zero, *bias = inputs
    return conv(x, w, *bias, context=context, **attributes).astype(y_zero.dtype)


@rule("DeformConv")
def deform_conv(
    x: ShapeResult,
    w: ShapeResult,
    offset: ShapeResult,
    bias: ShapeResult | None = None,
    mask: ShapeResult | None = None,
    *,
    offset_group: int,
    context: Context,
    **attributes: Any,
) -> ShapeResult:
    y = conv(x, w, bias, context=context, **attributes)
    batch, _, *counts = y.dims
    taps = offset_group * math.prod(dims_of(w, y.rank)[2:])
    require_shape(context, offset, batch, taps * len(counts), *counts)
    require_shape(context, mask, batch, taps, *counts)
    return y


@rule("ConvTranspose")
def conv_transpose(
    x: ShapeResult,
    w: ShapeResult,
    bias: ShapeResult | None = None,
    *,
    group: int,
    output_padding: Sequence[int] | None,
    output_shape: Sequence[int] | None,
    context: Context,
    **geometry: Any,
) -> ShapeResult:
    (batch, channels, *counts), (inputs, per_group, *_), windows = _operands(x, w, context, **geometry)
    context.divisible(context.equal(channels, inputs), group)
    require_shape(context, bias, per_group * group)
    if output_shape:
        sizes = per_axis("output_shape", output_shape[-len(counts) :], len(counts), 0)
    else:
        sizes = list(
            map(Window.transposed_size, windows, counts, per_axis("output_padding", output_padding, len(counts), 0))
        )
    for size in sizes:
        require_size(context, size)
    return x.like((batch, per_group * group, *sizes))


@rule("Col2Im")
def col2im(
    columns: ShapeResult, image_shape: ShapeResult, block_shape: ShapeResult, *, context: Context, **geometry: Any
) -> ShapeResult:
    batch, depth, blocks = dims_of(columns, 3)
    sizes, block = ([known(size) for size in shape.entries] for shape in (image_shape, block_shape))
    if None not in (*image_shape.entries, *block_shape.entries):
        context.equal(blocks, math.prod(window_counts(context, make_windows(block, **geometry), sizes)))
    channels = None if None in block_shape.entries else context.divisible(depth, math.prod(block))
    return columns.like((batch, channels, *sizes))


@rule("CausalConvWithState")
def causal_conv_with_state(
    x: ShapeResult,
    w: ShapeResult,
    bias: ShapeResult | None = None,
    past: ShapeResult | None = None,
    *,
    dilation: int = 1,
    context: Context,
) -> tuple[ShapeResult, ShapeResult]:
    (batch, channels, length), (_, _, taps) = dims_of(x, 3), dims_of(w, 3)
    require_shape(context, w, channels, 1, taps)
    state = (batch, channels, (taps - 1) * dilation)
    require_shape(context, past, *state)
    return x.like((batch, channels, length)), x.like(state)
