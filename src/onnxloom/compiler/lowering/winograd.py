"""A 3 x 3 convolution with fewer products: tiles of the image and the filters are multiplied in another basis."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, Position, Shape, flat_index, reduced, typical
from onnxloom.compiler.llvm.values import INT16, INT32
from onnxloom.compiler.lowering.dot_products import dot, word_at
from onnxloom.compiler.lowering.int16_products import int16_rows, int16_weights
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.padding import padded_in_order, stored_in_order
from onnxloom.compiler.lowering.registry import replaced
from onnxloom.compiler.lowering.uneven_tiles import measured_pixels, mend_uneven_tiles
from onnxloom.compiler.targets.instructions import has_pair_sums
from onnxloom.dims import Size, is_nonnegative
from onnxloom.opset.windows import Window
from onnxloom.values import DType, Tensor

# Where the polynomials are evaluated, besides at infinity, for each side of a tile. These keep the rounding small.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_WHOLE_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
# With whole points the result comes out times this, along each axis.
_GAINS = {2: 2, 4: 8}
_FEWEST_CHANNELS = 16
# The change of basis multiplies the error of int16 by about 5. With fewer filters that would buy little speed.
_FEWEST_ROUNDED = 128
# In the time of one product: reading a weight from memory, and one term of a change of basis, in cache and out of it.
_WEIGHT_COST = 13
_CACHED_TERM_COST = 4
_UNCACHED_TERM_COST = 7
_MOST_CACHED_ELEMENTS = 1 << 18
# The plain convolution can multiply bytes, which tiles have outgrown.
_BYTE_COST = 0.6


def tile_side(x: Operand, weights: Tensor, windows: Sequence[Window], group: int) -> int:
    """The side of the tiles that cost least for one image, or 0 if the plain convolution does.

    `x` and `weights` are float32, or bytes less their zero points as int16.
    """
    is_plain = [(window.kernel, window.stride, window.dilation) for window in windows] == [(3, 1, 1)] * 2
    if not is_plain or x.rank != 4 or x.dtype != weights.dtype or x.dtype not in (FLOAT32, INT16):
        return 0
    (filters, depth, *_) = weights.shape
    pairs = list(zip(windows, x.shape[2:], strict=True))
    channels = depth * group
    is_narrow = filters % group or min(filters // group, depth) < _FEWEST_CHANNELS
    if is_narrow or (x.dtype == INT16 and depth % 2):
        return 0
    if not all(is_nonnegative(pad) for window, size in pairs for pad in window.padding(size)):
        return 0
    counts = [typical(window.count(size)) for window, size in pairs]
    largest = 255 * int(np.abs(weights).sum(axis=(1, 2, 3)).max()) if x.dtype == INT16 else 0
    is_cached = math.prod(counts) * (channels + filters) // 2 <= _MOST_CACHED_ELEMENTS
    term_cost = _CACHED_TERM_COST if is_cached else _UNCACHED_TERM_COST
    plain_cost = _BYTE_COST if x.dtype == INT16 and has_pair_sums(x.builder.target) else 1

    def cost(side: int) -> float:
        if not side:
            return max(math.prod(counts), _WEIGHT_COST) * weights.size * plain_cost
        tiles = math.prod(-(-count // side) for count in counts)
        span = side + 2
        transforms = tiles * (channels * 2 * span**3 + filters * span * side * (span + side))
        return max(tiles, _WEIGHT_COST) * span**2 * filters * depth + term_cost * transforms

    return min((0, *(side for side, gain in _GAINS.items() if largest * gain**2 < 2**31)), key=cost)


@cache
def bases(side: int, dtype: DType) -> tuple[Tensor, Tensor, Tensor]:
    """For the image, the filter and the result: the transposed Toom-Cook product of polynomials."""
    points = (_POINTS if dtype == FLOAT32 else _WHOLE_POINTS)[side]

    def values(n_terms: int) -> Tensor:
        return np.vstack([np.vander(points, n_terms, increasing=True), np.eye(n_terms)[-1]]).astype(float)

    image = np.linalg.inv(values(side + 2)).T
    # With its last coefficient made 1, a row has few bits, and float32 holds it exactly.
    scales = np.array([row[np.abs(row) > 1e-9][-1] for row in image])[:, None]
    image = (image / scales).round(12)
    if dtype == FLOAT32:
        return image.astype(dtype), values(3) * scales, values(side).T.astype(dtype)
    # Sums wrap around, and so a third is a whole number too.
    thrice = (values(side) * scales * 3 * _GAINS[side]).round().astype(np.int64)
    return image.astype(dtype), values(3), (thrice.T * pow(3, -1, 2**32)).astype(INT32)


def _input_transform(x: Operand, axis: int, basis: Tensor, step: int, count: Size) -> Operand:
    """Applies `basis` to `count` windows along an axis, which becomes two: the windows, and each one's results."""
    matrix = x.builder.constant(basis)

    def element(at: Position) -> Expr:
        def term(k: Position) -> Expr:
            return matrix.at([at[axis + 1], *k]) * x.at([*at[:axis], at[axis] * step + k[0], *at[axis + 2 :]])

        return reduced("add", matrix.shape[1:], term)

    return x.builder.compute((*x.shape[:axis], count, len(basis), *x.shape[axis + 1 :]), element)


def _output_transform(x: Operand, axis: int, basis: Tensor) -> Operand:
    matrix = x.builder.constant(basis)
    return x.builder.compute(
        (*x.shape[:axis], len(basis), *x.shape[axis + 1 :]),
        lambda at: reduced("add", matrix.shape[1:], lambda k: matrix.at([at[axis], *k]) * x.at(replaced(at, axis, *k))),
    )


def _products(transformed: Operand, filters: Tensor, group: int) -> Operand:
    """Stored as one matrix for each place in a tile."""
    builder = transformed.builder
    in_words = filters.dtype == INT16
    (*_, n_filters, depth) = filters.shape
    own = builder.constant(filters.view(INT32) if in_words else filters)
    per_group = n_filters // group
    places = transformed.transposed((2, 4, 0, 1, 3, 5))
    channels_per_term = 2 if in_words else 1

    def element(at: Position) -> Expr:
        def term(k: Position) -> Expr:
            weight = own.at([*at[:2], at[5] * per_group + at[6], *k])
            pixel = [*at[:5], at[5] * depth + k[0] * channels_per_term]
            return dot(word_at(places, pixel), weight) if in_words else places.at(pixel) * weight

        return reduced("add", own.shape[3:], term)

    shape = (*places.shape[:5], group, per_group)
    parts = stored_in_order(_rounded_products(places, filters, shape) or builder.compute(shape, element), range(7))
    return builder.reshape(parts, (*places.shape[:5], n_filters)).transposed((2, 3, 0, 4, 1, 5))


def _rounded_products(places: Operand, filters: Tensor, shape: Shape) -> Operand | None:
    """At the precision "high". None if they stay as they are."""
    builder = places.builder
    (span, _, n_filters, depth) = filters.shape
    (group, per_group) = map(typical, shape[5:])
    columns = builder.constant(filters.reshape(-1, depth))
    weights = int16_weights(places, columns, share=span * span * group) if per_group >= _FEWEST_ROUNDED else None
    if weights is None:
        return None
    by_group = places.view((*shape[:6], depth), lambda at: [*at[:5], at[5] * depth + at[6]])
    rows = int16_rows(by_group, weights.block_length)
    strides = (span * n_filters, n_filters, per_group, 1)
    return builder.compute(shape, lambda at: rows.times(at[:6], weights, flat_index([*at[:2], *at[5:]], strides)))


def winograd(
    x: Operand, weights: Tensor, windows: Sequence[Window], group: int, side: int, factors: Tensor | None = None
) -> Operand:
    """Integers come out exact. Floats need their `channel_factors`, which find the tiles that round too much."""
    builder = x.builder
    (for_image, for_filter, for_result) = bases(side, x.dtype)
    counts = [window.count(size) for window, size in zip(windows, x.shape[2:], strict=True)]
    tiles = [(count + side - 1) // side for count in counts]
    pads = list[tuple[Size, Size]]([(0, 0), (0, 0)])
    for window, size, count, n_tiles in zip(windows, x.shape[2:], counts, tiles, strict=True):
        builder.at_most(1, count)
        before = window.padding(size)[0]
        pads.append((before, n_tiles * side + 2 - size - before))
    pixels = padded_in_order(x, pads, builder.constant(np.zeros((), x.dtype)), (0, 2, 3, 1)).transposed((0, 2, 3, 1))
    padded = pixels.value.detail.buffer
    magnitudes = None if factors is None else measured_pixels(builder, padded, factors)
    # From here on the axes are the image, a tile's row and a place in it, the same for columns, and the channel.
    transformed = stored_in_order(_input_transform(pixels, 1, for_image, side, tiles[0]), range(5))
    transformed = stored_in_order(_input_transform(transformed, 3, for_image, side, tiles[1]), (2, 4, 0, 1, 3, 5))
    both = np.kron(for_filter, for_filter).astype(FLOAT32)
    filters = (both @ weights.reshape(-1, 9).T.astype(FLOAT32)).reshape(side + 2, side + 2, *weights.shape[:2])
    y = _products(transformed, filters.astype(x.dtype), group)
    y = _output_transform(stored_in_order(_output_transform(y, 2, for_result), range(6)), 4, for_result)
    if x.dtype == INT16:
        gain_bits = 2 * (_GAINS[side].bit_length() - 1)
        y = y.map(lambda value: value.apply("shr", gain_bits))
    y = stored_in_order(y, range(6))
    if magnitudes is not None:
        mend_uneven_tiles(builder, builder.dense(y), padded, magnitudes, weights, counts)
    y = builder.reshape(y, (x.shape[0], tiles[0] * side, tiles[1] * side, len(weights)))
    return y.view((x.shape[0], len(weights), *counts), lambda at: [at[0], at[2], at[3], at[1]])
