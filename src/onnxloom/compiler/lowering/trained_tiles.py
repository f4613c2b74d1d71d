"""Winograd's 3 x 3 convolutions for filters that change at every step, and the gradient of those filters.

Unlike those of `winograd.py`, these tiles do not check for outliers. A step of training does that for them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.formulas import (
    FLOAT32,
    Buffer,
    Expr,
    Index,
    Position,
    index_value,
    product,
    read,
    reduced,
    typical,
)
from onnxloom.compiler.loops.packing import constant_buffer
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.lowering.channels import interleaved
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.outer_products import Gradients, Windows, outer_products, spaced
from onnxloom.compiler.lowering.winograd import bases
from onnxloom.compiler.routines.outer_products import tile_width
from onnxloom.compiler.routines.tile_transforms import tile_transform_kernel
from onnxloom.dims import Size
from onnxloom.opset.windows import Window
from onnxloom.values import Tensor

_SIDES = (2, 3, 4)
_FEWEST_CHANNELS = 16
_USUAL_BATCH = 8
# In the time of one product: making, storing and reading again one number of a tile, and one of a filter.
_PIXEL_COST, _WEIGHT_COST = 12, 16


def suits_tiles(w_shape: Sequence[Size], steps: Sequence[int], group: int) -> bool:
    """Whether filters of that shape take tiles on large images. `steps` are the strides and the dilations."""
    is_plain = tuple(w_shape[2:]) == (3, 3) and all(step == 1 for step in steps) and group == 1
    return is_plain and min(map(typical, w_shape[:2])) >= _FEWEST_CHANNELS


def trained_tile_side(
    y_shape: Sequence[Size], usual_sizes: Sequence[int] | None, w: Operand, windows: Sequence[Window], group: int
) -> int:
    """The side of the tiles that cost least for a result of that shape, or 0 if the plain convolution does."""
    if not suits_tiles(w.shape, [step for window in windows for step in (window.stride, window.dilation)], group):
        return 0
    filters, depth = map(typical, w.shape[:2])
    images = y_shape[0] if isinstance(y_shape[0], int) else _USUAL_BATCH
    guesses = usual_sizes or map(typical, y_shape[2:])
    counts = [size if isinstance(size, int) else guess for size, guess in zip(y_shape[2:], guesses, strict=False)]

    def cost(side: int) -> int:
        if not side:
            return 9 * (images * math.prod(counts) + _WEIGHT_COST) * filters * depth
        tiles = images * math.prod(-(-count // side) for count in counts)
        return (side + 2) ** 2 * ((tiles + _WEIGHT_COST) * filters * depth + tiles * (filters + depth) * _PIXEL_COST)

    return min((0, *_SIDES), key=cost)


class _Tiles(NamedTuple):
    """A buffer of tiles with channels innermost, and the strides that `tile_transform_kernel` takes."""

    buffer: Buffer
    strides: tuple[Size, ...]


def _in_planes(buffer: Buffer, grid: Sequence[Size], channels: Size, span: int) -> _Tiles:
    """Each place in a tile has a row of the buffer, which holds all tiles of the `grid`."""
    pitch = buffer.shape[-1]
    return _Tiles(buffer, (product(grid[1:]) * channels, grid[2] * channels, channels, span * pitch, pitch))


def _new_planes(builder: Builder, grid: Sequence[Size], channels: Size, span: int) -> _Tiles:
    return _in_planes(builder.new_buffer(FLOAT32, (span**2, spaced(product(grid) * channels))), grid, channels, span)


def _in_images(buffer: Buffer, step: int) -> _Tiles:
    _, height, width, channels = buffer.shape
    line = width * channels
    return _Tiles(buffer, (height * line, step * line, step * channels, line, channels))


def _transform(
    builder: Builder,
    basis: Tensor,
    grid: Sequence[Size],
    channels: Size,
    source: _Tiles,
    result: _Tiles,
    step: int = 0,
    front: Sequence[int] = (),
) -> None:
    """With a `step`, the source is an image that has `front` zeros before each axis, and any number behind."""
    kernel = tile_transform_kernel(builder.target, tuple(map(tuple, basis.tolist())), step)
    arguments = [*grid, channels, source.buffer, *source.strides, result.buffer, *result.strides]
    if step:
        arguments += [*source.buffer.shape[1:3], *front, constant_buffer(np.zeros(typical(channels), FLOAT32))]
    work = product(grid[1:]) * channels * basis.size
    builder.call("tile transform", kernel, arguments, [result.buffer], work, divisible=True)


def _grid(shape: Sequence[Size], side: int) -> tuple[Size, ...]:
    """The numbers of images, and of tiles down and across."""
    return shape[0], *((count + side - 1) // side for count in shape[2:])


def _image_tiles(x: Operand, basis: Tensor, grid: Sequence[Size], side: int, front: Sequence[int]) -> Buffer:
    planes = _new_planes(x.builder, grid, x.shape[1], len(basis))
    _transform(x.builder, basis, grid, x.shape[1], _in_images(interleaved(x), side), planes, side, front)
    return planes.buffer


def _filter_tiles(w: Operand, basis: Tensor, width: int) -> Buffer:
    """For each place in a tile, panels of `width` filters."""
    builder = w.builder
    filters, depth, *_ = w.shape
    shape = (3, 3, filters // width, depth, width)
    panels = w.view(shape, lambda at: [at[2] * width + at[4], at[3], *at[:2]])
    grid, length = (1, filters // width, 1), depth * width
    source = _Tiles(builder.copy(panels), (0, length, 0, 3 * filters * depth, filters * depth))
    planes = _new_planes(builder, grid, length, len(basis))
    _transform(builder, basis, grid, length, source, planes)
    return planes.buffer


def convolved_in_tiles(
    x: Operand, w: Operand, front: Sequence[int], counts: Sequence[Size], side: int, *, flips: bool = False
) -> Operand:
    """The first of `counts` windows starts `front` pixels before each axis. If it `flips`, the taps run backwards."""
    builder = x.builder
    for_image, for_filter, for_result = bases(side, FLOAT32)
    filters, depth = map(typical, w.shape[:2])
    shape = (x.shape[0], filters, *counts)
    grid, span = _grid(shape, side), side + 2
    tiles = product(grid)
    width = math.gcd(filters, tile_width(builder.target))
    width = width if width >= _FEWEST_CHANNELS else filters
    pixels = _image_tiles(x, for_image, grid, side, front)
    weights = _filter_tiles(w, for_filter[:, ::-1] if flips else for_filter, width)

    def element(at: Position) -> Expr:
        def term(k: Position) -> Expr:
            weight = read(weights, [at[0], (at[1] * depth + k[0]) * width + at[3]])
            return read(pixels, [at[0], at[2] * depth + k[0]]) * weight

        return reduced("add", [depth], term)

    products = _new_planes(builder, grid, filters, span)
    sums = builder.formula((span**2, filters // width, tiles, width), element)
    place, panel, tile, column = (Index.of(axis) for axis in sums.axes)
    builder.write(products.buffer, [place, tile * filters + panel * width + column], sums.axes, sums.value)
    y = builder.new_buffer(FLOAT32, (grid[0], grid[1] * side, grid[2] * side, filters))
    _transform(builder, for_result, grid, filters, products, _in_images(y, side))
    return builder.whole(y).view(shape, lambda at: [at[0], at[2], at[3], at[1]])


def filter_gradient_in_tiles(g: Operand, x: Operand, front: Sequence[int], side: int) -> Operand:
    """The transpose of `convolved_in_tiles`, as a function of the filters."""
    builder = x.builder
    for_image, for_filter, for_result = bases(side, FLOAT32)
    filters, depth = typical(g.shape[1]), typical(x.shape[1])
    grid, span = _grid(g.shape, side), side + 2
    pixels = _image_tiles(x, for_image, grid, side, front)
    gradients = _image_tiles(g, for_result.T, grid, side, (0, 0))
    corners = builder.copy(builder.formula([product(grid)], lambda at: index_value(at[0] * depth)))
    windows = Windows(pixels, corners, constant_buffer(np.zeros(1, np.int64)), depth, pixels.shape[1])
    sums = outer_products(builder, span**2, Gradients(gradients, filters, gradients.shape[1], filters), windows)
    # There are enough places in a tile for the sum to be in one part.
    (parts, _, pitch) = sums.buffer.shape
    assert parts == 1
    taps = builder.new_buffer(FLOAT32, (filters, 3, 3, depth))
    source = _Tiles(sums.buffer, (sums.line, 0, 0, span * pitch, pitch))
    _transform(builder, for_filter.T, (filters, 1, 1), depth, source, _in_images(taps, 3))
    return builder.whole(taps).transposed((0, 3, 1, 2))
