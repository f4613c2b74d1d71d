"""Object detection."""

import numpy as np

from onnxloom.dims import minimum
from onnxloom.shapes.context import Context
from onnxloom.shapes.layout import dims_of, require_shape
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("RoiAlign")
def roi_align(
    x: ShapeResult, rois: ShapeResult, images: ShapeResult, *, output_height: int, output_width: int, context: Context
) -> ShapeResult:
    count, _ = context.equal_shapes(dims_of(rois, 2), (*dims_of(images, 1), 4))
    return x.like((count, dims_of(x, 4)[1], output_height, output_width))


@rule("MaxRoiPool")
def max_roi_pool(x: ShapeResult, rois: ShapeResult, *, pooled_shape: tuple[int, ...], context: Context) -> ShapeResult:
    count, columns = dims_of(rois, 2)
    context.equal(columns, 5)
    return x.like((count, dims_of(x, 4)[1], *pooled_shape))


@rule("NonMaxSuppression")
def non_max_suppression(
    boxes: ShapeResult, scores: ShapeResult, most: ShapeResult | None = None, *_: ShapeResult | None, context: Context
) -> ShapeResult:
    batch, classes, count = dims_of(scores, 3)
    require_shape(context, boxes, batch, count, 4)
    limit = most.scalar if most else 0
    each = count if limit is None else minimum(count, context.clipped(limit))
    bound = None if scores.shape is None else batch * classes * each
    return ShapeResult.tensor(np.int64, (context.data_dependent(0, bound), 3))
