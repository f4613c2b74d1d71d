"""Sliding windows over the spatial axes of an array: reading them, and adding them back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxloom.limits import check_tensor_size
from onnxloom.opset.windows import Window
from onnxloom.values import Tensor


def window_counts(x: Tensor, windows: Sequence[Window]) -> tuple[int, ...]:
    """The spatial shape of the result."""
    if x.ndim != len(windows) + 2:
        raise ValueError(f"a {len(windows)}-D kernel needs an input of rank {len(windows) + 2}")
    counts = tuple(window.count(size) for window, size in zip(windows, x.shape[2:], strict=True))
    if any(count < 0 for count in counts):
        raise ValueError(f"a kernel that spans {[window.span for window in windows]} is larger than the padded input")
    return counts


def padded(x: Tensor, windows: Sequence[Window], fill: Any = 0) -> Tensor:
    """`x` with just the padding that its windows read, so that the first window starts at the origin."""
    shape, interior = list(x.shape[:2]), [slice(None)] * 2
    for window, size in zip(windows, x.shape[2:], strict=True):
        before, _ = window.padding(size)
        shape.append(max(before + size, window.reach(window.count(size))))
        interior.append(slice(before, before + size))
    if tuple(shape) == x.shape:
        return x
    result = np.full_like(x, fill, order="C", shape=check_tensor_size(shape, x.dtype))
    result[tuple(interior)] = x
    return result


def patches(x: Tensor, windows: Sequence[Window], fill: Any = 0) -> Tensor:
    """A view of shape (batch, channels, *kernel, *counts). There must be at least one window."""
    rank = len(windows)
    spatial = tuple(range(2, rank + 2))
    starts = (slice(0, w.count(size) * w.stride, w.stride) for w, size in zip(windows, x.shape[2:], strict=True))
    taps = (slice(None, None, window.dilation) for window in windows)
    view: Any = sliding_window_view(padded(x, windows, fill), tuple(window.span for window in windows), spatial)
    return view[(..., *starts, *taps)].transpose(0, 1, *(axis + rank for axis in spatial), *spatial)


def fold(columns: Tensor, windows: Sequence[Window], sizes: Sequence[int], befores: Sequence[int]) -> Tensor:
    """The adjoint of `patches`: adds overlapping windows up, and keeps `sizes` elements from `befores` on."""
    for axis, window, size, before in zip(range(-len(windows), 0), windows, sizes, befores, strict=True):
        count = columns.shape[axis]
        shape = [*columns.shape[:2], *columns.shape[3:]]
        shape[axis] = max(window.reach(count), before + size)
        sums = np.zeros_like(columns, order="C", shape=check_tensor_size(shape, columns.dtype))
        target = np.moveaxis(sums, axis, 0)
        # Taps and positions play the same part, so the loop takes whichever are fewer.
        if window.kernel <= count:
            source, outer, inner = np.moveaxis(columns, (2, axis), (0, 1)), window.dilation, window.stride
        else:
            source, outer, inner = np.moveaxis(columns, (axis, 2), (0, 1)), window.stride, window.dilation
        for index, values in enumerate(source):
            target[index * outer :: inner][: len(values)] += values
        columns = np.moveaxis(target[before : before + size], 0, axis)
    return columns
