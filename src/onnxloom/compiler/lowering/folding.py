"""Col2Im and MaxUnpool, which put the elements of windows back into an image."""

from collections.abc import Sequence
from typing import Any

from onnxloom.compiler.formulas import INT64, product
from onnxloom.compiler.lowering.measuring import entries_in, measured
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import (
    Measure,
    Shapes,
    expect,
    expect_unbatched,
    lowering,
    result_shape,
    validating,
)
from onnxloom.compiler.routines.folding import folding_kernel, taps_together, unpooling_kernel
from onnxloom.dims import Size, let, maximum
from onnxloom.opset.windows import Window, make_windows


def folded(
    columns: Operand, channels: Size, windows: Sequence[Window], counts: Sequence[Size], sizes: Sequence[Size]
) -> Operand:
    """Adds overlapping windows up. In order, `columns` has images, channels, the taps of a window, and the windows."""
    expect_unbatched(columns)
    builder = columns.builder
    images = columns.shape[0]
    taps = product(window.kernel for window in windows)
    builder.equal(product(columns.shape[1:]), channels * taps * product(counts))
    y = builder.new_buffer(columns.dtype, (images, channels, *sizes))
    strides, dilations = zip(*((window.stride, window.dilation) for window in windows), strict=True)
    axes = zip(sizes, windows, counts, strict=True)
    geometry = [number for size, window, count in axes for number in (size, window.kernel, count, window.before)]
    last = windows[-1]
    together = taps_together(last.kernel, last.stride) if isinstance(last.kernel, int) and last.dilation == 1 else 1
    kernel = folding_kernel(builder.target, columns.dtype, strides, dilations, together)
    arguments = (images * channels, builder.dense(columns), y, *geometry)
    builder.call("fold", kernel, arguments, [y], taps * product(counts) // 2, divisible=True)
    return builder.whole(y)


@lowering("Col2Im")
def col2im(
    columns: Operand, image_shape: Operand, block_shape: Operand, *, measure: Measure, **geometry: Any
) -> Operand:
    builder = columns.builder
    lengths = [
        *image_shape.shape,
        *block_shape.shape,
        *(len(geometry.get(name) or ()) for name in ("strides", "dilations")),
    ]
    rank = next((length for length in lengths if isinstance(length, int) and length), None)
    sizes, block = (
        [measured(n, builder, measure) for n in entries_in(own, rank)] for own in (image_shape, block_shape)
    )
    expect(0 < len(sizes) == len(block), "its image and its block differ in rank")
    with validating():
        windows = make_windows(block, **geometry)
    counts = [let(window.count(size)) for window, size in zip(windows, sizes, strict=True)]
    for taps, count in zip(block, counts, strict=True):
        builder.at_most(1, taps)
        builder.at_most(0, count)
    channels = columns.shape[1] // maximum(product(block), 1)
    builder.equal(columns.shape[1], channels * product(block))
    builder.equal(columns.shape[2], product(counts))
    return folded(columns, channels, windows, counts, sizes)


@lowering("MaxUnpool")
def max_unpool(
    x: Operand, indices: Operand, output_shape: Operand | None = None, *, shapes: Shapes, measure: Measure
) -> Operand:
    expect_unbatched(x, indices)
    builder = x.builder
    entries = result_shape(shapes) if output_shape is None else entries_in(output_shape, x.rank)
    shape = [measured(size, builder, measure) for size in entries]
    expect(len(shape) == x.rank and indices.dtype == INT64, "its output_shape or its indices do not fit its input")
    y = builder.new_buffer(x.dtype, shape)
    count = product(x.shape)
    # As a single row, since an index counts through all images.
    arguments = (1, count, product(shape), builder.dense(x), builder.dense(indices), y)
    builder.call("unpool", unpooling_kernel(builder.target, x.dtype), arguments, [y], 2 * count + product(shape) // 4)
    return builder.whole(y)
