"""Convolutions on int16. Each pixel is rounded as a product's row is, so a block of a sum ends with its tap."""

from collections.abc import Sequence

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, Index, Position, reduced
from onnxloom.compiler.llvm.values import INT16
from onnxloom.compiler.lowering.dot_products import word_at
from onnxloom.compiler.lowering.int16_products import Int16Weights, int16_product, int16_term, rounded_rows
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.padding import padded, padded_in_order
from onnxloom.compiler.lowering.windows import count_of, slid_over, taps_of
from onnxloom.dims import Size
from onnxloom.opset.windows import Window


def int16_convolution(x: Operand, weights: Int16Weights, windows: Sequence[Window]) -> Operand:
    """`x` should have its channels innermost."""
    sizes = x.shape[2:]
    if all(own.kernel == 1 and own.padding(size) == (0, 0) for own, size in zip(windows, sizes, strict=True)):
        return _pointwise(x, weights, windows)
    parts, steps, highest = x.builder.shared(_rounded_image, x, tuple(windows), weights.block_length)

    def element(at: Position) -> Expr:
        (image, column, *place) = at

        def term(k: Position) -> Expr:
            (*taps, block, word) = k
            pixel = taps_of(windows, place, taps)
            data = word_at(parts, [image, block * weights.block_length + word * 2, *pixel])
            step = steps.at([image, block, *pixel])
            return int16_term(data, weights.words.at([column, *k]), step, highest.at([image, *place]))

        return reduced("add", weights.words.shape[1:], term) * weights.steps.at([column])

    return x.builder.compute((x.shape[0], weights.words.shape[0], *highest.shape[1:]), element)


def _pointwise(x: Operand, weights: Int16Weights, windows: Sequence[Window]) -> Operand:
    no_taps = [Index()] * len(windows)
    if any(window.stride > 1 for window in windows):
        counts = map(count_of, windows, x.shape[2:])
        x = x.view((*x.shape[:2], *counts), lambda at: [*at[:2], *taps_of(windows, at[2:], no_taps)])
    shape = weights.words.shape
    words = weights.words.view((shape[0], *shape[-2:]), lambda at: [at[0], *no_taps, *at[1:]])
    y = int16_product(x.transposed((0, *range(2, x.rank), 1)), weights._replace(words=words))
    return y.transposed((0, x.rank - 1, *range(1, x.rank - 1)))


def _rounded_image(x: Operand, windows: Sequence[Window], length: int) -> tuple[Operand, Operand, Operand]:
    """The padded pixels, the steps of their blocks, and each window's highest step."""
    builder = x.builder
    channels_first = (0, x.rank - 1, *range(1, x.rank - 1))
    blocks, pixel_steps = rounded_rows(x.transposed((0, *range(2, x.rank), 1)), length)
    n_blocks = blocks.shape[-2]

    def padded_parts(pads: Sequence[tuple[Size, Size]]) -> Operand:
        zero = builder.constant(np.zeros((), INT16))
        own = padded_in_order(blocks, [pads[0], *pads[2:], (0, 0), (0, 0)], zero, range(blocks.rank))
        return builder.reshape(own, (*own.shape[:-2], n_blocks * length)).transposed(channels_first)

    def padded_steps(pads: Sequence[tuple[Size, Size]]) -> Operand:
        zero = builder.constant(np.zeros((), FLOAT32))
        return padded(pixel_steps, [pads[0], *pads[2:], (0, 0)], zero).transposed(channels_first)

    parts, counts = slid_over(x, windows, padded_parts)
    steps, _ = slid_over(x, windows, padded_steps)

    def highest(at: Position) -> Expr:
        sizes = [n_blocks, *(window.kernel for window in windows)]
        return reduced("max", sizes, lambda k: steps.at([at[0], k[0], *taps_of(windows, at[1:], k[1:])]))

    return parts, steps, builder.compute((x.shape[0], *counts), highest)
