"""A 3 x 3 convolution with fewer products: tiles of the image and the filters are multiplied in another basis."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, Position, reduced, typical
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.padding import padded_in_order
from onnxloom.compiler.lowering.registry import replaced
from onnxloom.dims import Size, is_nonnegative
from onnxloom.opset.windows import Window
from onnxloom.values import Tensor

# Where the polynomials are evaluated, besides at infinity, for each side of a tile. These keep the rounding small.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_FEWEST_CHANNELS = 16
# In the time of one product: reading a weight from memory, and one term of a change of basis.
_WEIGHT_COST, _TRANSFORM_COST = 13, 4


def tile_side(x: Operand, w: Operand, windows: Sequence[Window]) -> int:
    """The side of the tiles that cost least for one image, or 0 if the plain convolution does."""
    weights, is_plain = w.known.array, [(win.kernel, win.stride, win.dilation) for win in windows] == [(3, 1, 1)] * 2
    if weights is None or not is_plain or x.rank != 4 or {x.dtype, w.dtype} != {FLOAT32}:
        return 0
    filters, channels = weights.shape[:2]
    if min(filters, channels) < _FEWEST_CHANNELS or not np.isfinite(weights).all():
        return 0
    if not all(
        is_nonnegative(pad) for win, size in zip(windows, x.shape[2:], strict=True) for pad in win.padding(size)
    ):
        return 0
    counts = [typical(window.count(size)) for window, size in zip(windows, x.shape[2:], strict=True)]

    def cost(side: int) -> float:
        if not side:
            return max(math.prod(counts), _WEIGHT_COST) * weights.size
        tiles, span = math.prod(-(-count // side) for count in counts), side + 2
        transforms = tiles * (channels * 2 * span**3 + filters * span * side * (span + side))
        return max(tiles, _WEIGHT_COST) * span**2 * filters * channels + _TRANSFORM_COST * transforms

    return min((0, *_POINTS), key=cost)


@cache
def _bases(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """For the image, the filter and the result: the transposed Toom-Cook product of polynomials."""

    def values(n_terms: int) -> Tensor:
        return np.vstack([np.vander(_POINTS[side], n_terms, increasing=True), np.eye(n_terms)[-1]]).astype(float)

    image = np.linalg.inv(values(side + 2)).T
    # With its last coefficient made 1, a row has few bits, and float32 holds it exactly.
    scales = np.array([row[np.abs(row) > 1e-9][-1] for row in image])[:, None]
    return (image / scales).round(12), values(3) * scales, values(side).T


def _stored(x: Operand, order: Sequence[int]) -> Operand:
    """`x`, whose statement will write it with its axes in that order."""
    y = x.transposed(order).map(lambda value: value)
    x.builder.dense(y)
    return y.transposed(np.argsort(order).tolist())


def _changed(x: Operand, axis: int, basis: Tensor, step: int, count: Size) -> Operand:
    """Applies `basis` to `count` windows along an axis, which becomes two: the windows, and each one's results."""
    matrix = x.builder.constant(basis.astype(FLOAT32))

    def element(at: Position) -> Expr:
        def term(k: Position) -> Expr:
            return matrix.at([at[axis + 1], *k]) * x.at([*at[:axis], at[axis] * step + k[0], *at[axis + 2 :]])

        return reduced("add", matrix.shape[1:], term)

    return x.builder.compute((*x.shape[:axis], count, len(basis), *x.shape[axis + 1 :]), element)


def _restored(x: Operand, axis: int, basis: Tensor) -> Operand:
    matrix = x.builder.constant(basis.astype(FLOAT32))
    return x.builder.compute(
        (*x.shape[:axis], len(basis), *x.shape[axis + 1 :]),
        lambda at: reduced("add", matrix.shape[1:], lambda k: matrix.at([at[axis], *k]) * x.at(replaced(at, axis, *k))),
    )


def winograd(x: Operand, weights: Tensor, windows: Sequence[Window], side: int) -> Operand:
    builder, (for_image, for_filter, for_result) = x.builder, _bases(side)
    counts = [window.count(size) for window, size in zip(windows, x.shape[2:], strict=True)]
    tiles, pads = [(count + side - 1) // side for count in counts], list[tuple[Size, Size]]([(0, 0), (0, 0)])
    for window, size, count, n_tiles in zip(windows, x.shape[2:], counts, tiles, strict=True):
        builder.at_most(1, count)
        before = window.padding(size)[0]
        pads.append((before, n_tiles * side + 2 - size - before))
    pixels = padded_in_order(x, pads, builder.constant(np.zeros((), FLOAT32)), (0, 2, 3, 1)).transposed((0, 2, 3, 1))
    # From here on the axes are the image, a tile's row and a place in it, the same for columns, and the channel.
    spread = _stored(_changed(pixels, 1, for_image, side, tiles[0]), range(5))
    spread = _stored(_changed(spread, 3, for_image, side, tiles[1]), (2, 4, 0, 1, 3, 5))
    both = np.kron(for_filter, for_filter).astype(FLOAT32)
    filters = builder.constant((both @ weights.reshape(-1, 9).T).reshape(side + 2, side + 2, *weights.shape[:2]))

    def product(at: Position) -> Expr:
        return reduced("add", x.shape[1:2], lambda k: spread.at([*at[:5], *k]) * filters.at([at[2], at[4], at[5], *k]))

    y = _stored(builder.compute((*spread.shape[:5], len(weights)), product), (2, 4, 0, 1, 3, 5))
    y = _stored(_restored(_stored(_restored(y, 2, for_result), range(6)), 4, for_result), range(6))
    y = builder.reshape(y, (x.shape[0], tiles[0] * side, tiles[1] * side, len(weights)))
    return y.view((x.shape[0], len(weights), *counts), lambda at: [at[0], at[2], at[3], at[1]])
