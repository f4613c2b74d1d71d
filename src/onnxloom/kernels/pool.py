"""Pooling over sliding windows and over whole images, and its partial inverse."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxloom.kernels.registry import kernel
from onnxloom.kernels.sliding import padded, patches, window_counts
from onnxloom.kernels.widening import widened
from onnxloom.limits import check_tensor_size
from onnxloom.opset.windows import Window, make_windows
from onnxloom.values import Tensor

# Up to this many taps, combining shifted slices beats reducing each window.
_FEW_TAPS = 16


def _lowest(x: Tensor) -> float:
    return -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min


def _pool(combine: np.ufunc, x: Tensor, windows: Sequence[Window], fill: float) -> Tensor:
    """A new array with each window combined. A box is separable, so this goes one axis at a time."""
    counts = window_counts(x, windows)
    if 0 in counts:
        return np.empty_like(x, shape=(*x.shape[:2], *counts))
    y = padded(x, windows, fill)
    for axis, (window, count) in enumerate(zip(windows, counts, strict=True), 2):
        starts = (slice(None),) * axis + (slice(0, count * window.stride, window.stride),)
        view = sliding_window_view(y, window.span, axis)[starts][..., :: window.dilation]
        if not 1 < window.kernel <= _FEW_TAPS:
            # CuPy's maximum has no `reduce`.
            y = view.max(-1) if combine is np.maximum else combine.reduce(view, axis=-1)
            continue
        y = combine(view[..., 0], view[..., 1])
        for tap in range(2, window.kernel):
            combine(y, view[..., tap], out=y)
    return y


def _tap_positions(window: Window, size: int) -> Tensor:
    """Where each tap of each window falls on the unpadded axis: shape (taps, windows)."""
    starts = np.arange(window.count(size)) * window.stride - window.padding(size)[0]
    return np.arange(window.kernel)[:, None] * window.dilation + starts


@kernel("MaxPool")
@widened
def max_pool(x: Tensor, *, n_outputs: int, storage_order: int = 0, **geometry: Any) -> Tensor | tuple[Tensor, Tensor]:
    windows = make_windows(**geometry, pools=True)
    y = _pool(np.maximum, x, windows, _lowest(x))
    return y if n_outputs == 1 else (y, _indices_of_maxima(x, y, windows, storage_order))


def _indices_of_maxima(x: Tensor, y: Tensor, windows: Sequence[Window], column_major: int) -> Tensor:
    if not y.size:
        return np.empty(y.shape, np.int64)
    sizes, area = x.shape[2:], math.prod(x.shape[2:])
    numbers: Tensor = np.arange(area, like=x)
    numbers = numbers.reshape(sizes[::-1]).T if column_major else numbers.reshape(sizes)
    places = patches(numbers[None, None], windows, -1).reshape(1, 1, -1, *y.shape[2:])
    values = patches(x, windows).reshape(*x.shape[:2], -1, *y.shape[2:])
    winners = ((values == y[:, :, None]) | (values != values)) & (places >= 0)
    indices = np.take_along_axis(places, winners.argmax(2, keepdims=True), 2)[:, :, 0]
    return indices + area * np.arange(len(x) * x.shape[1], like=x).reshape(x.shape[:2] + (1,) * len(sizes))


@kernel("AveragePool")
@widened
def average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    windows = make_windows(**geometry, pools=True)
    y = _pool(np.add, x, windows, 0)
    # The specification does not say whether ceil_mode's overhang is padding. Plain windows follow PyTorch, which
    # exports them, and leave it out. Dilated ones, which PyTorch lacks, follow ONNX's own cases and count it.
    counts_overhang = bool(count_include_pad) and any(window.dilation > 1 for window in windows)
    divisors = np.ones((), x.dtype)
    for window, size in zip(windows, x.shape[2:], strict=True):
        before, after = window.padding(size) if count_include_pad else (0, 0)
        positions = _tap_positions(window, size)
        counted = ((positions >= -before) & (positions < size + after)) | counts_overhang
        divisors = divisors[..., None] * counted.sum(0, dtype=x.dtype)
    y /= np.asarray(np.maximum(divisors, 1), like=y)
    return y


def _check_order(p: float) -> None:
    if p <= 0:
        raise ValueError(f"p must be positive, not {p}")


@kernel("LpPool")
@widened
def lp_pool(x: Tensor, *, p: float, kernel_shape: Sequence[int] | None, **geometry: Any) -> Tensor:
    _check_order(p)
    windows = make_windows(kernel_shape or x.shape[2:], **geometry, pools=True)
    return _pool(np.add, np.abs(x) ** p, windows, 0) ** (1 / p)


def _spatial_axes(x: Tensor) -> tuple[int, ...]:
    if x.ndim < 2:
        raise ValueError("it needs a batch axis and a channel axis")
    return tuple(range(2, x.ndim))


@kernel("GlobalAveragePool")
@widened
def global_average_pool(x: Tensor) -> Tensor:
    return x.sum(_spatial_axes(x), keepdims=True) / math.prod(x.shape[2:])


@kernel("GlobalMaxPool")
@widened
def global_max_pool(x: Tensor) -> Tensor:
    if not x.size:
        return np.full_like(x, -np.inf, shape=x.shape[:2] + (1,) * len(_spatial_axes(x)))
    return x.max(_spatial_axes(x), keepdims=True)


@kernel("GlobalLpPool")
@widened
def global_lp_pool(x: Tensor, *, p: float) -> Tensor:
    _check_order(p)
    return (np.abs(x) ** p).sum(_spatial_axes(x), keepdims=True) ** (1 / p)


@kernel("MaxUnpool")
def max_unpool(x: Tensor, indices: Tensor, output_shape: Tensor | None = None, **geometry: Any) -> Tensor:
    windows = make_windows(**geometry)
    if indices.shape != x.shape or x.ndim != len(windows) + 2:
        raise ValueError(f"the values and the indices need one shape, of rank {len(windows) + 2}")
    natural = (*x.shape[:2], *(window.transposed_size(n) for window, n in zip(windows, x.shape[2:], strict=True)))
    shape = check_tensor_size(natural if output_shape is None else output_shape, x.dtype)
    if len(shape) != x.ndim:
        raise ValueError(f"output_shape {list(shape)} is not of the input's rank")
    y = np.zeros_like(x, shape=math.prod(shape))
    if indices.size and not 0 <= indices.min() <= indices.max() < y.size:
        raise ValueError(f"the indices must lie within an output of shape {list(shape)}")
    y[indices] = x
    return y.reshape(shape)
