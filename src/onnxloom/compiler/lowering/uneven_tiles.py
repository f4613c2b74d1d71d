"""Keeps the rounding of Winograd's tiles small beside the terms of each result's own window.

A tile mixes all its pixels, so every result carries the rounding of the largest, and any NaN. Each pixel therefore gets
two magnitudes, which are sums of its channels' absolute values times a factor. With each filter on a scale of its own,
the upper one bounds what the pixel adds to the rounding of any filter, and the lower one what it adds to the terms.
A tile whose magnitudes lie too far apart is uneven, and is computed again from the weights as they came.
"""

from collections.abc import Sequence

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Buffer, product, typical
from onnxloom.compiler.loops.packing import constant_buffer
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.compiler.routines.uneven_tiles import WIDEST_RATIO, lanes_of, magnitudes_kernel, mending_kernel
from onnxloom.dims import Size
from onnxloom.values import Tensor

# Larger weights could overflow in another basis.
_LARGEST_WEIGHTS = 2.0**64
# A channel's lower factor is its upper one, unless some filter weighs it this many times less.
_SLACK = 16
# A channel that no filter reads can still overflow, so its factor is not 0.
_LEAST_FACTOR = 2.0**-24
# Ordinary pixels need this much of the ratio that a tile may have.
_ORDINARY_RATIO = 8
_PIXEL_CYCLES, _TILE_CYCLES = 8, 40
# A guess, so that threads share the mending of a layer that has much to do for each tile.
_TILES_PER_UNEVEN = 256


def channel_factors(weights: Tensor, group: int) -> Tensor | None:
    """The upper and lower factors of each group's channels, or None if even ordinary tiles would be uneven.

    That is so where filters read different channels, as after pruning: a pixel's sum then says nothing of their terms.
    """
    with np.errstate(all="ignore"):
        norms = np.abs(weights).reshape(-1, 9) @ np.ones(9, FLOAT32)
    if not norms.max() < _LARGEST_WEIGHTS:
        return None
    factors = np.array([_factors(own) for own in norms.reshape(group, -1, weights.shape[1]).astype(float)])
    upper, lower = factors.sum(axis=2).T
    return factors.astype(FLOAT32) if (upper * _ORDINARY_RATIO <= lower * WIDEST_RATIO).all() else None


def _factors(norms: Tensor) -> tuple[Tensor, Tensor]:
    """`norms` has the size of each filter's weights for each channel."""
    norms = norms[norms.any(axis=1)]
    if not len(norms):
        return np.ones(norms.shape[1]), np.ones(norms.shape[1])
    usual = (norms / norms.sum(axis=1, keepdims=True)).mean(axis=0)
    scales = (norms / np.maximum(usual, usual.max() * _LEAST_FACTOR)).mean(axis=1, keepdims=True)
    shares = norms / scales
    # An upper magnitude also bounds the terms and the pixels themselves, and so tells of an overflow.
    shares *= max(scales.max(), 1 / shares.max())
    upper = shares.max(axis=0)
    lower = np.minimum(shares.max(axis=0), shares.min(axis=0) * _SLACK)
    least = upper.max() * _LEAST_FACTOR
    # Denormal factors would be slow.
    return np.maximum(upper, least), np.where(lower < least, 0, lower)


def measured_pixels(builder: Builder, pixels: Buffer, factors: Tensor) -> Buffer:
    """The magnitudes of padded `pixels`, whose channels are innermost."""
    (*images, height, width, _) = pixels.shape
    (group, _, depth) = factors.shape
    magnitudes = builder.new_buffer(FLOAT32, (*images, height, group, 2, width))
    lanes = lanes_of(builder.target)
    table = constant_buffer(_in_vectors(factors, lanes))
    arguments = (product(images), height, width, group, depth, pixels, table, magnitudes)
    kernel = magnitudes_kernel(builder.target)
    work = height * width * group * (_PIXEL_CYCLES + depth // lanes)
    builder.call("magnitudes", kernel, arguments, (magnitudes,), work, divisible=True)
    return magnitudes


def _in_vectors(factors: Tensor, lanes: int) -> Tensor:
    """The last vector overlaps the one before, and has zeros for the channels that they share."""
    group, _, depth = factors.shape
    spaced = np.insert(factors, [depth - depth % lanes] * (-depth % lanes), 0, axis=2)
    return spaced.reshape(group, 2, -1, lanes).transpose(0, 2, 1, 3)


def mend_uneven_tiles(
    builder: Builder, results: Buffer, pixels: Buffer, magnitudes: Buffer, weights: Tensor, counts: Sequence[Size]
) -> None:
    """`results` has a row of tiles and a row in it, the same for columns, and the filter. `counts` of them are kept."""
    (*images, down, side, across, _, filters) = results.shape
    depth = weights.shape[1]
    group = magnitudes.shape[-3]
    sizes = product(images), down, across, *counts, group, depth, filters // group
    arguments = (*sizes, magnitudes, pixels, constant_buffer(weights), results)
    mending = typical(side) ** 2 * weights.size // lanes_of(builder.target) // _TILES_PER_UNEVEN
    kernel = mending_kernel(builder.target, side)
    work = down * across * (group * _TILE_CYCLES + mending)
    builder.call("uneven tiles", kernel, arguments, (results,), work, divisible=True)
