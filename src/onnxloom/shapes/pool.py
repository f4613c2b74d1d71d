"""Pooling, and its partial inverse."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.opset.windows import Window, make_windows
from onnxloom.shapes.context import Context
from onnxloom.shapes.layout import channels_first, dims_of, require_shape, window_counts
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("MaxPool", "AveragePool", "LpPool")
def pool(
    x: ShapeResult, *, kernel_shape: Sequence[int] | None, context: Context, **geometry: Any
) -> tuple[ShapeResult, ShapeResult]:
    windows = make_windows(kernel_shape or x.dims[2:], **geometry, pools=True)
    batch, channels, *sizes = dims_of(x, len(windows) + 2)
    y = x.like((batch, channels, *window_counts(context, windows, sizes)))
    return y, y.astype(np.int64)


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(x: ShapeResult) -> ShapeResult:
    batch, channels, sizes = channels_first(x)
    return x.like((batch, channels) + (1,) * len(sizes))


@rule("MaxUnpool")
def max_unpool(
    x: ShapeResult, indices: ShapeResult, output_shape: ShapeResult | None = None, *, context: Context, **geometry: Any
) -> ShapeResult:
    windows = make_windows(**geometry)
    batch, channels, *counts = dims_of(x, len(windows) + 2)
    require_shape(context, indices, batch, channels, *counts)
    if output_shape:
        return x.like(output_shape.entries)
    return x.like((batch, channels, *map(Window.transposed_size, windows, counts)))
