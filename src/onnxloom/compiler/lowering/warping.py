"""GridSample and DeformConv, which read images between their pixels, and AffineGrid, which says where."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from onnxloom.compiler.formulas import INT64, Buffer, Expr, Index, Position, index_value, product
from onnxloom.compiler.lowering.channels import new_images, stored_for_blocks
from onnxloom.compiler.lowering.convolution import biased, convolved
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.measuring import entries_in, measured, within_limit
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import Measure, expect, expect_float, expect_unbatched, lowering
from onnxloom.compiler.lowering.resize import cubic_weight
from onnxloom.compiler.lowering.windows import windows_of
from onnxloom.compiler.routines.warping import warping_kernel
from onnxloom.dims import Size
from onnxloom.opset.windows import Window

_INT32 = np.dtype(np.int32)
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
# An index into one axis is an int32.
_LONGEST_AXIS = 2**30


@lowering("GridSample")
def grid_sample(x: Operand, grid: Operand, *, align_corners: int, mode: str, padding_mode: str) -> Operand:
    builder = x.builder
    mode = mode.removeprefix("bi")
    dtype = x.dtype
    expect(mode in _TAPS and padding_mode in ("zeros", "border", "reflection"), "one of its modes is unknown")
    expect(x.rank > 2, "its input has no spatial axis")
    expect_float(grid)
    precise = grid.dtype if dtype == np.float32 else FLOAT64

    def position(axis: int, at: Position) -> Expr:
        coordinate = grid.at([at[0], *at[2:], Index(offset=x.rank - 1 - axis)]).cast(precise) + 1
        size = index_value(x.shape[axis]).cast(precise)
        place = coordinate * 0.5 * (size - 1) if align_corners else (coordinate * size - 1) * 0.5
        # Two pixels out, every tap already reads padding. Clipping there gives an infinite coordinate finite weights.
        return place if padding_mode == "reflection" else place.apply("max", -3).apply("min", size + 2)

    shape = (x.shape[0], 1, *grid.shape[1:-1])
    positions = [builder.compute(shape, partial(position, axis)) for axis in range(2, x.rank)]
    is_exact = dtype.kind == "f" or mode == "nearest"
    pixels = x if is_exact else x.map(lambda value: value.cast(FLOAT64))
    y = _sampled(pixels, positions, _TAPS[mode], padding_mode, bool(align_corners))
    return y if is_exact else y.map(lambda value: value.cast(dtype))


@lowering("DeformConv")
def deform_conv(
    x: Operand,
    w: Operand,
    offset: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
    *,
    group: int,
    offset_group: int,
    **geometry: Any,
) -> Operand:
    """Each tap samples an image of its own. A plain convolution then has one window that spans those images."""
    expect_float(x)
    expect(offset_group > 0, "it has no offset group")
    builder = x.builder
    kernel = w.shape[2:]
    counts = offset.shape[2:]
    windows = windows_of(kernel, group, geometry)
    rank = len(kernel)
    offsets = builder.reshape(offset, (x.shape[0], offset_group, *kernel, rank, *counts))
    shape = (x.shape[0], offset_group, *kernel, *counts)

    def position(axis: int, at: Position) -> Expr:
        window = windows[axis]
        taps = at[2 : 2 + rank]
        places = at[2 + rank :]
        regular = index_value(places[axis] * window.stride + taps[axis] * window.dilation + -window.before)
        return offsets.at([*at[:2], *taps, Index(offset=axis), *places]) + regular.cast(_INT32).cast(offset.dtype)

    positions = [builder.compute(shape, partial(position, axis)) for axis in range(rank)]
    samples = _sampled(x, positions, _TAPS["linear"], factors=mask and builder.reshape(mask, shape), reads_all=True)
    whole = [*map(Window, kernel), *[Window(1)] * rank]
    filters = w.view((*w.shape, *[1] * rank), lambda at: at[: w.rank])
    y = convolved(samples, [*[1] * rank, *counts], whole, group, filters)
    return biased(y.view((*y.shape[:2], *counts), lambda at: [*at[:2], *[Index()] * rank, *at[2:]]), bias)


def _sampled(
    x: Operand,
    positions: Sequence[Operand],
    taps: int,
    padding_mode: str = "zeros",
    align_corners: bool = False,
    *,
    factors: Operand | None = None,
    reads_all: bool = False,
) -> Operand:
    """Each spatial axis has its `positions`, in pixels: for each image and group of channels, any axes of points."""
    expect_unbatched(x, *positions, factors)
    builder = x.builder
    (images, groups, *points) = positions[0].shape
    depth = x.shape[1] // groups
    builder.equal(x.shape[1], depth * groups)
    table_shape = (images, groups, taps, *points)
    tables = list[Buffer | Size]()

    def index(places: Operand, size: Size, at: Position) -> Expr:
        place = places.at([*at[:2], *at[3:]])
        whole = _as_integer(place.apply("round" if taps == 1 else "floor"), wide=padding_mode == "reflection")
        step = index_value(at[2] + -((taps - 1) // 2)).cast(whole.dtype)
        return _inside(whole + step, index_value(size).cast(whole.dtype), padding_mode, align_corners).cast(_INT32)

    def weight(places: Operand, own_factors: Operand | None, at: Position) -> Expr:
        place = places.at([*at[:2], *at[3:]])
        step = index_value(at[2] + -((taps - 1) // 2))
        fraction = place - place.apply("floor")
        if taps == _TAPS["linear"]:
            share = (step > 0).select(fraction, 1 - fraction).cast(x.dtype)
        else:
            share = cubic_weight((fraction - step.cast(place.dtype)).apply("abs"), -0.75).cast(x.dtype)
        return share if own_factors is None else share * own_factors.at([*at[:2], *at[3:]])

    for axis, (places, size) in enumerate(zip(positions, x.shape[2:], strict=True)):
        builder.at_most(size, _LONGEST_AXIS)
        indices = weights = builder.dense(builder.compute(table_shape, partial(index, places, size)))
        if taps > 1:
            weights = builder.dense(builder.compute(table_shape, partial(weight, places, None if axis else factors)))
        tables += size, indices, weights
    pixels, layout = stored_for_blocks(x, depth, reads_all=reads_all)
    result, y = new_images(builder, layout, (images, x.shape[1], *points))
    kernel = warping_kernel(builder.target, layout, len(positions), taps)
    work = product(y.shape[1:]) * taps ** len(positions) // (layout.lanes if layout.interleaved else 1)
    arguments = (images, groups, depth, product(points), pixels, result, *tables)
    builder.call("warp", kernel, arguments, [result], work, divisible=True)
    return y


def _as_integer(whole: Expr, *, wide: bool) -> Expr:
    """NaN and the infinities land outside any image."""
    farthest = 2.0**62 if wide else 1.5 * _LONGEST_AXIS
    return (whole > -farthest).select(whole.apply("min", farthest), -farthest).cast(INT64 if wide else _INT32)


def _inside(index: Expr, size: Expr, padding_mode: str, align_corners: bool) -> Expr:
    """The pixel that an index reads, or a negative number for a zero."""
    if padding_mode == "zeros":
        return (index < size).select(index, -1)
    if padding_mode == "reflection":
        # The mirror stands on the outer pixel's centre with align_corners, and on its edge without.
        period = (2 * size - 2 * align_corners).apply("max", 1)
        rest = index.apply("rem", period)
        rest = (rest < 0).select(rest + period, rest)
        index = (rest < size).select(rest, period - rest - int(not align_corners))
    return index.apply("max", 0).apply("min", size - 1)


@lowering("AffineGrid")
def affine_grid(theta: Operand, size: Operand, *, align_corners: int, measure: Measure) -> Operand:
    expect_float(theta)
    builder = theta.builder
    rows = theta.shape[1]
    images, _, *entries = entries_in(size, rows + 2 if isinstance(rows, int) else None)
    sizes = [measured(entry, builder, measure) for entry in entries]
    rank = len(entries)
    expect(rank, "its size has no spatial axis")
    builder.equal(theta.shape[0], measured(images, builder, measure))

    def tick(count: Size, at: Position) -> Expr:
        index = index_value(at[0]).cast(FLOAT64)
        length = index_value(count).cast(FLOAT64)
        place = 2 * index / (length - 1).apply("max", 1) if align_corners else (2 * index + 1) / length
        return (place - 1).cast(theta.dtype)

    ticks = [builder.compute([count], partial(tick, count)) for count in sizes]

    def element(at: Position) -> Expr:
        *factors, shift = (theta.at([at[0], at[-1], Index(offset=column)]) for column in range(rank + 1))
        terms = (own.at([place]) * factor for own, place, factor in zip(ticks, at[1:], factors[::-1], strict=False))
        return reduce(Expr.__add__, terms, shift)

    return within_limit(builder.compute((theta.shape[0], *sizes, rank), element))
