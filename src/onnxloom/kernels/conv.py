"""Convolutions, as matrix products with the input's patches."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.kernels.activations import swish
from onnxloom.kernels.interpolation import Pixels, linear_taps, zero_outside
from onnxloom.kernels.normalization import per_channel
from onnxloom.kernels.quantization import quantized
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.sliding import fold, patches, window_counts
from onnxloom.kernels.widening import widened
from onnxloom.limits import check_tensor_size
from onnxloom.opset.windows import Window, make_windows, per_axis
from onnxloom.values import Tensor

# Patches are copied out this much at a time, to stay in the cache and to bound the memory.
_BLOCK_BYTES = 4 << 20


def _filter_windows(x: Tensor, w: Tensor, kernel_shape: Sequence[int] = (), **geometry: Any) -> tuple[Window, ...]:
    if x.ndim < 3 or x.ndim != w.ndim:
        raise ValueError("the input and the weights need the same rank, of at least 3")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {list(kernel_shape)}, and the weights' is {list(w.shape[2:])}")
    return make_windows(w.shape[2:], **geometry)


def _grouped(w: Tensor, group: int, channels: int, needed: int) -> Tensor:
    """The weights as one matrix for each group."""
    if group < 1 or len(w) % group:
        raise ValueError(f"{len(w)} filters do not divide into {group} groups")
    if channels != needed:
        raise ValueError(f"the input has {channels} channels, and the weights need {needed}")
    return w.reshape(group, len(w) // group, math.prod(w.shape[1:]))


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        y += per_channel(bias, y)
    return y


@kernel("Conv")
@widened
def conv(x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **geometry: Any) -> Tensor:
    windows = _filter_windows(x, w, **geometry)
    filters = _grouped(w, group, x.shape[1], w.shape[1] * group)
    counts = window_counts(x, windows)
    y = np.empty_like(x, order="C", shape=check_tensor_size((len(x), len(w), *counts), x.dtype))
    if y.size:
        _multiply_patches(filters, patches(x, windows), y)
    return _biased(y, bias)


def _multiply_patches(filters: Tensor, view: Tensor, y: Tensor) -> None:
    """Fills `y` in blocks: several samples, or several rows of one."""
    group, per_group, depth = filters.shape
    height, width = y.shape[2], math.prod(y.shape[3:])
    rows = max(1, _BLOCK_BYTES // max(1, group * depth * width * y.itemsize))
    samples = max(1, rows // height)
    products = y.reshape(len(y), group, per_group, height * width)
    by_row = (slice(None),) * (y.ndim - 1)
    for first in range(0, len(y), samples):
        batch = slice(first, first + samples)
        for top in range(0, height, rows):
            out = products[batch, :, :, top * width : (top + rows) * width]
            block = np.ascontiguousarray(view[(batch, *by_row, slice(top, top + rows))], like=y)
            np.matmul(filters, block.reshape(len(out), group, depth, out.shape[-1]), out=out)


@kernel("ConvTranspose")
@widened
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    output_padding: Sequence[int] | None,
    output_shape: Sequence[int] | None,
    **geometry: Any,
) -> Tensor:
    windows = _filter_windows(x, w, **geometry)
    filters = _grouped(w, group, x.shape[1], len(w))
    rank, counts = len(windows), x.shape[2:]
    extras = per_axis("output_padding", output_padding, rank, 0)
    # Some exporters put the batch and the channels into output_shape too.
    wanted = per_axis("output_shape", output_shape[-rank:], rank, 0) if output_shape else [None] * rank
    sizes, befores = [], []
    for window, count, extra, size in zip(windows, counts, extras, wanted, strict=True):
        sizes.append(window.transposed_size(count, extra) if size is None else size)
        befores.append(window.transposed_padding(count, extra, size)[0])
    shape = check_tensor_size((len(x), w.shape[1] * group, *sizes), x.dtype)
    columns = filters.swapaxes(1, 2) @ x.reshape(len(x), group, len(w) // group, math.prod(counts))
    return _biased(fold(columns.reshape(*shape[:2], *w.shape[2:], *counts), windows, sizes, befores), bias)


@kernel("Col2Im")
@widened
def col2im(columns: Tensor, image_shape: Tensor, block_shape: Tensor, **geometry: Any) -> Tensor:
    sizes, block = check_tensor_size(image_shape, columns.dtype), block_shape.tolist()
    if columns.ndim != 3 or len(sizes) != len(block):
        raise ValueError("it needs an input of rank 3, and an image and a block of the same rank")
    windows = make_windows(block, **geometry)
    counts = [window.count(size) for window, size in zip(windows, sizes, strict=True)]
    channels, rest = divmod(columns.shape[1], math.prod(block))
    if rest or min(counts) < 0 or math.prod(counts) != columns.shape[2]:
        raise ValueError(f"the columns are not {counts} blocks of shape {block}")
    blocks = columns.reshape(len(columns), channels, *block, *counts)
    return fold(blocks, windows, sizes, [window.before for window in windows])


@kernel("ConvInteger")
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    # Floats go through BLAS, and are exact while no sum can pass their mantissa.
    exact = np.float32 if math.prod(w.shape[1:]) * 255 * 255 <= 1 << 24 else np.float64
    x, w = x.astype(exact), w.astype(exact)
    if x_zero is not None:
        x -= x_zero.reshape(())
    if w_zero is not None:
        w -= w_zero.reshape((-1,) + (1,) * (w.ndim - 1))
    return conv(x, w, **attributes).astype(np.int64).astype(np.int32)


@kernel("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = _biased(conv_integer(x, w, x_zero, w_zero, **attributes), bias)
    scale = (x_scale * w_scale / y_scale).reshape((-1,) + (1,) * (x.ndim - 2))
    return quantized(sums.astype(np.float32) * scale, y_zero, y_zero.dtype)


@kernel("DeformConv")
@widened
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **geometry: Any,
) -> Tensor:
    windows = _filter_windows(x, w, **geometry)
    filters = _grouped(w, group, x.shape[1], w.shape[1] * group)
    counts, rank = window_counts(x, windows), len(windows)
    taps, positions, images = math.prod(w.shape[2:]), math.prod(counts), len(x) * offset_group
    if offset_group < 1 or x.shape[1] % offset_group:
        raise ValueError(f"{x.shape[1]} channels do not divide into {offset_group} offset groups")
    for name, given, per_tap in (("offset", offset, rank), ("mask", mask, 1)):
        if given is not None and given.shape != (needed := (len(x), offset_group * taps * per_tap, *counts)):
            raise ValueError(f"the {name} must have shape {list(needed)}")
    shifts = offset.reshape(images, taps, rank, positions)
    tap_indices, starts = np.indices(w.shape[2:]).reshape(rank, taps, 1), np.indices(counts).reshape(rank, positions)
    neighbours = []
    for axis, window in enumerate(windows):
        regular = tap_indices[axis] * window.dilation + starts[axis] * window.stride - window.before
        around = linear_taps(shifts[:, :, axis] + regular.astype(x.dtype))
        neighbours.append([(zero_outside(index, x.shape[axis + 2]), weight) for index, weight in around])
    pixels = Pixels(x.reshape(images, x.shape[1] // offset_group, *x.shape[2:]))
    samples = pixels.interpolate(np.arange(images).reshape(-1, 1, 1), neighbours)
    if mask is not None:
        samples *= mask.reshape(images, taps, positions, 1)
    columns = np.moveaxis(samples, -1, 1).reshape(len(x), group, filters.shape[2], positions)
    return _biased((filters @ columns).reshape(len(x), len(w), *counts), bias)


@kernel("CausalConvWithState")
@widened
def causal_conv_with_state(
    x: Tensor, w: Tensor, bias: Tensor | None = None, past: Tensor | None = None, *, activation: str, dilation: int = 1
) -> tuple[Tensor, Tensor]:
    if activation not in ("none", "silu", "swish"):
        raise ValueError(f"{activation!r} is not one of its activations")
    if x.ndim != 3 or w.shape[:-1] != (x.shape[1], 1):
        raise ValueError("it needs an input of rank 3, and weights of shape [channels, 1, kernel]")
    (window,) = make_windows(w.shape[2:], dilations=(dilation,))
    state_shape = check_tensor_size((*x.shape[:2], window.span - 1), x.dtype)
    if past is not None and past.shape != state_shape:
        raise ValueError(f"the state must have shape {list(state_shape)}")
    history = np.concatenate([np.zeros_like(x, shape=state_shape) if past is None else past, x], axis=2)
    y = conv(history, w, bias, group=len(w), dilations=(dilation,)) if x.size else x
    return y if activation == "none" else swish(y, alpha=1.0), history[:, :, x.shape[2] :]
