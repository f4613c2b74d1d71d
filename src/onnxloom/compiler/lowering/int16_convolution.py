"""Convolutions on int16. A sum mixes the pixels of a window, so all those of an image share one scale."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, Index, Position, reduced
from onnxloom.compiler.llvm.values import INT16
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.dot_products import word_at
from onnxloom.compiler.lowering.int16_products import Int16Weights, int16_product, int16_term, squared, step_for
from onnxloom.compiler.lowering.padding import padded_in_order
from onnxloom.compiler.lowering.rounding import as_factor, rounded
from onnxloom.compiler.lowering.windows import count_of, slid_over, taps_of
from onnxloom.dims import Size
from onnxloom.opset.windows import Window


def int16_convolution(x: Operand, weights: Int16Weights, windows: Sequence[Window]) -> Operand:
    """`x` should have its channels innermost."""
    sizes = x.shape[2:]
    if all(own.kernel == 1 and own.padding(size) == (0, 0) for own, size in zip(windows, sizes, strict=True)):
        return _pointwise(x, weights, windows)
    parts, steps = x.builder.shared(_rounded_image, x, tuple(windows))

    def element(at: Position) -> Expr:
        step = steps.at([at[0], *at[2:]])

        def term(k: Position) -> Expr:
            data = word_at(parts, [at[0], k[0] * 2, *taps_of(windows, at[2:], k[1:])])
            return int16_term(data, weights.words.at([at[1], *k]), step)

        return reduced("add", weights.words.shape[1:], term).cast(FLOAT32) * weights.steps.at(at[1:2]) * step

    return x.builder.compute((x.shape[0], weights.words.shape[0], *steps.shape[1:]), element)


def _pointwise(x: Operand, weights: Int16Weights, windows: Sequence[Window]) -> Operand:
    """A matrix product, in which each pixel has its own scale."""
    no_taps = [Index()] * len(windows)
    if any(window.stride > 1 for window in windows):
        counts = map(count_of, windows, x.shape[2:])
        x = x.view((*x.shape[:2], *counts), lambda at: [*at[:2], *taps_of(windows, at[2:], no_taps)])
    words = weights.words.view(weights.words.shape[:2], lambda at: [*at, *no_taps])
    y = int16_product(x.transposed((0, *range(2, x.rank), 1)), weights._replace(words=words))
    return y.transposed((0, x.rank - 1, *range(1, x.rank - 1)))


def _rounded_image(x: Operand, windows: Sequence[Window]) -> tuple[Operand, Operand]:
    """The padded pixels, and each window's step. That is the one for the image's largest, if the window is finite."""
    builder = x.builder
    (n_images, depth, *sizes) = x.shape
    pixel_squares = builder.compute(
        (n_images, 1, *sizes), lambda at: reduced("add", [depth], lambda k: squared(x.at([at[0], *k, *at[2:]])))
    )
    squares, counts = slid_over(pixel_squares, windows, 0)

    def window_square(at: Position) -> Expr:
        kernel = [window.kernel for window in windows]
        return reduced("add", kernel, lambda k: squares.at([at[0], Index(), *taps_of(windows, at[1:], k)]))

    window_squares = builder.compute((n_images, *counts), window_square)

    def finite_square(image: Position, place: Position) -> Expr:
        square = window_squares.at([*image, *place])
        return (square < math.inf).select(square, 0)

    largest = builder.compute([n_images], lambda at: reduced("max_of_numbers", counts, partial(finite_square, at)))
    image_steps = largest.map(step_for)

    def step(at: Position) -> Expr:
        square = window_squares.at(at)
        return (square < math.inf).select(image_steps.at(at[:1]), square.cast(FLOAT32))

    def factor(at: Position) -> Expr:
        # A larger pixel lies in no finite window, and only its infinities count.
        fits = pixel_squares.at(at).apply("le", largest.at(at[:1]))
        return as_factor(fits.select(1 / image_steps.at(at[:1]), 0))

    factors = builder.compute(pixel_squares.shape, factor)
    parts = builder.compute(x.shape, lambda at: rounded(x.at(at), factors.at(at), INT16))

    def in_words(pads: Sequence[tuple[Size, Size]]) -> Operand:
        zero = builder.constant(np.zeros((), INT16))
        order = (0, *range(2, x.rank), 1)
        return padded_in_order(parts, [pads[0], (0, depth % 2), *pads[2:]], zero, order)

    return slid_over(x, windows, in_words)[0], builder.compute(window_squares.shape, step)
