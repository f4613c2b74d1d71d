"""Decoding and warping images."""

import numpy as np

from onnxloom.shapes.context import Context
from onnxloom.shapes.layout import dims_of, known, require_shape
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("ImageDecoder")
def image_decoder(stream: ShapeResult, *, pixel_format: str, context: Context) -> ShapeResult:
    channels = 1 if pixel_format == "Grayscale" else 3
    return ShapeResult.tensor(np.uint8, (context.data_dependent(), context.data_dependent(), channels))


@rule("AffineGrid")
def affine_grid(theta: ShapeResult, size: ShapeResult, *, context: Context) -> ShapeResult:
    images, _, *sizes = size.entries
    batch = context.equal(dims_of(theta, 3)[0], known(images))
    require_shape(context, theta, batch, len(sizes), len(sizes) + 1)
    return theta.like((batch, *sizes, len(sizes)))


@rule("GridSample")
def grid_sample(x: ShapeResult, grid: ShapeResult, *, context: Context) -> ShapeResult:
    rank = (grid if x.shape is None else x).rank
    (batch, channels, *_), (grids, *sizes, coordinates) = dims_of(x, rank), dims_of(grid, rank)
    context.equal(coordinates, rank - 2)
    return x.like((context.equal(batch, grids), channels, *sizes))
