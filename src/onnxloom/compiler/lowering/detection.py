"""Object detection: pooling over regions of interest, and suppressing boxes that overlap."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxloom.compiler.formulas import FLOAT32, INT64, Buffer, Expr, Index, Position, index_value, literal, product
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.lowering.channels import new_images, stored_for_blocks
from onnxloom.compiler.lowering.measuring import only_element, provided
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import Measure, expect, expect_float, expect_unbatched, lowering
from onnxloom.compiler.routines.regions import region_pooling_kernel, sampled_bins_kernel, whole_bins_kernel
from onnxloom.compiler.routines.suppression import LANES, MOST_BOXES, Box, suppression_kernel
from onnxloom.dims import Size, minimum

_BIN_CYCLES, _TAPS_PER_BIN, _SCORE_CYCLES = 60, 12, 20


@lowering("NonMaxSuppression")
def non_max_suppression(
    boxes: Operand,
    scores: Operand,
    most: Operand | None = None,
    iou_threshold: Operand | None = None,
    score_threshold: Operand | None = None,
    *,
    center_point_box: int,
    measure: Measure,
) -> Operand:
    builder = boxes.builder
    (images, classes, count) = scores.shape
    expect(boxes.dtype == scores.dtype == FLOAT32, "its boxes and scores are not float32")
    expect_unbatched(boxes, scores, most, iou_threshold, score_threshold)
    builder.at_most(count, MOST_BOXES)
    limit, overlap, threshold = (
        literal(0, dtype) if given is None else only_element(given, name).cast(dtype)
        for given, name, dtype in (
            (most, "max_output_boxes_per_class", INT64),
            (iou_threshold, "iou_threshold", FLOAT32),
            (score_threshold, "score_threshold", FLOAT32),
        )
    )
    overlap = provided(overlap, overlap.apply("ge", 0), overlap.apply("le", 1))
    settings = [builder.dense(Operand(builder, (), value)) for value in (limit, overlap, threshold)]
    each = count if limit.number is None else minimum(count, min(max(limit.number, 0), MOST_BOXES))
    heap = builder.new_buffer(INT64, [count + 1])
    kept = builder.new_buffer(FLOAT32, [len(Box._fields), each + LANES])
    selected = builder.new_buffer(INT64, [images * classes * each, 3])
    total = builder.new_buffer(INT64, ())
    kernel = suppression_kernel(builder.target, centred=bool(center_point_box), has_threshold=bool(score_threshold))
    inputs = (builder.dense(boxes), builder.dense(scores), *settings)
    targets = (selected, total, heap, kept)
    # As a single row, so that it is never cut into blocks.
    arguments = (1, images, classes, count, each + LANES, *inputs, heap, kept, selected, total)
    builder.call("suppression", kernel, arguments, targets, product(scores.shape) * _SCORE_CYCLES)
    return builder.whole(selected).view([measure(builder.whole(total)), 3], lambda at: at)


class _Bins(NamedTuple):
    """How regions are cut along one axis. `kernel` lists at most `most_taps` for each region.

    `bounds` takes a region's near and far edge, and gives where its first bin starts and the length of a bin.
    """

    number: int
    most_taps: Size
    kernel: Code
    bounds: Callable[[Expr, Expr, int], tuple[Expr, Expr]]


@lowering("RoiAlign")
def roi_align(
    x: Operand,
    rois: Operand,
    images: Operand,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Operand:
    expect(mode in ("avg", "max"), f"its mode {mode!r} is unknown")
    expect(coordinate_transformation_mode in ("half_pixel", "output_half_pixel"), "its transformation is unknown")
    is_aligned = coordinate_transformation_mode == "half_pixel"
    averages = mode == "avg"

    def bounds(near: Expr, far: Expr, count: int) -> tuple[Expr, Expr]:
        start, end = (edge * spatial_scale - (0.5 if is_aligned else 0) for edge in (near, far))
        return start, (end - start if is_aligned else (end - start).apply("max", 1)) / count

    def bins(count: int, size: Size) -> _Bins:
        # Where their number follows the bin's length, several samples in a bin lie over half a pixel apart.
        samples = count * sampling_ratio if sampling_ratio > 0 else count + 2 * (size + 2)
        return _Bins(
            count, 2 * samples, sampled_bins_kernel(x.builder.target, x.dtype, sampling_ratio, averages), bounds
        )

    expect_float(x)
    return _pooled(x, rois, images, list(map(bins, (output_height, output_width), x.shape[2:])), averages)


@lowering("MaxRoiPool")
def max_roi_pool(x: Operand, rois: Operand, *, pooled_shape: Sequence[int], spatial_scale: float) -> Operand:
    expect(len(pooled_shape) == 2 and min(pooled_shape) > 0, "its pooled_shape is not two positive numbers")
    expect_float(x, rois)

    def rounded(edge: Expr) -> Expr:
        """Halves go away from zero."""
        scaled = edge * spatial_scale
        return (scaled < 0).select((scaled - 0.5).apply("ceil"), (scaled + 0.5).apply("floor"))

    def bounds(near: Expr, far: Expr, count: int) -> tuple[Expr, Expr]:
        return rounded(near), (rounded(far) - rounded(near) + 1).apply("max", 1) / count

    def image(at: Position) -> Expr:
        number = rois.at([at[0], Index()])
        return (number.apply("abs") < 2.0**62).select(number, -1).cast(INT64)

    kernel = whole_bins_kernel(x.builder.target, x.dtype)
    count = rois.shape[0]
    bins = [_Bins(own, size + 2 * own, kernel, bounds) for own, size in zip(pooled_shape, x.shape[2:], strict=True)]
    corners = rois.view([count, 4], lambda at: [at[0], at[1] + 1])
    return _pooled(x, corners, x.builder.compute([count], image), bins, averages=False)


def _pooled(x: Operand, corners: Operand, images: Operand, bins: Sequence[_Bins], averages: bool) -> Operand:
    """`corners` has the left, top, right and bottom of each region."""
    expect_unbatched(x, corners, images)
    builder = x.builder
    (batch, depth, *sizes) = x.shape
    count = corners.shape[0]

    def checked(number: Expr) -> Expr:
        return provided(number.cast(INT64), number.apply("ge", 0), number.cast(INT64) < index_value(batch))

    numbers = builder.dense(images.map(checked))
    (pixels, layout) = stored_for_blocks(x, depth)
    edges = corners.map(lambda edge: provided(edge.cast(x.dtype), edge.apply("abs") < math.inf))
    tables = [*_taps(edges, 1, bins[0], sizes[0]), *_taps(edges, 0, bins[1], sizes[1])]
    counts = [own.number for own in bins]
    result, y = new_images(builder, layout, [count, depth, *counts])
    # As a single row: for each block of regions, all that leads to the images would be computed again.
    arguments = (1, count, depth, *sizes, *counts, pixels, numbers, result, *tables)
    work = product(y.shape) * _TAPS_PER_BIN // (layout.lanes if layout.interleaved else 1)
    kernel = region_pooling_kernel(builder.target, layout, averages)
    builder.call("regions", kernel, arguments, [result], work, divisible=True)
    return y


def _taps(edges: Operand, column: int, bins: _Bins, size: Size) -> list[Buffer]:
    """The tables of `routines.regions` for the axis whose near edge is in that column."""
    builder = edges.builder
    count = edges.shape[0]

    def bound(which: int) -> Buffer:
        def element(at: Position) -> Expr:
            near, far = (edges.at([at[0], Index(offset=own)]) for own in (column, column + 2))
            return bins.bounds(near, far, bins.number)[which]

        return builder.dense(builder.compute([count], element))

    n_bins = count * bins.number
    room = count * bins.most_taps
    shapes = (INT64, n_bins + 1), (edges.dtype, n_bins), (INT64, room), (edges.dtype, room)
    tables = [builder.new_buffer(dtype, [length]) for dtype, length in shapes]
    arguments = (1, count, bins.number, size, room, bound(0), bound(1), *tables)
    builder.call("bins", bins.kernel, arguments, tables, n_bins * _BIN_CYCLES)
    return tables
