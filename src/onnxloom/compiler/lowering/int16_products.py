"""Products with float weights on int16, for `matmul_precision="high"`.

Each row and each column is scaled to a fixed Euclidean norm, and rounded. By Cauchy-Schwarz no int32 sum can then
overflow, so nothing is calibrated and no sum is taken in blocks.
"""

import math
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, Position, dense_strides, flat_index, reduced
from onnxloom.compiler.llvm.values import FLOAT64, INT16, INT32
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.dot_products import word_at
from onnxloom.compiler.lowering.padding import padded_in_order
from onnxloom.compiler.lowering.rounding import (
    FEWEST_COLUMNS,
    as_factor,
    may_use_int16,
    part_of,
    rounded,
    with_infinities,
)
from onnxloom.values import Tensor

# Of a rounded row. It keeps every finite element short of the end of the range, which stands for infinity.
_ROW_NORM = 32760
_LARGEST = 32767
# Shorter sums gain nothing. In longer ones each element would keep too few bits.
_FEWEST_TERMS, _MOST_TERMS = 32, 1 << 15
# Rounding an element costs as much as so many of its products gain.
_FEWEST_USES = 48
# These keep a step and its inverse normal float32s, and a sum times a column's step finite.
_LEAST_STEP, _MOST_COLUMN_STEP = 2.0**-125, 2.0**90
# Weights are rounded in pieces that stay in cache.
_PIECE = 1 << 16


class Int16Weights(NamedTuple):
    """`words` has a column, pairs along the depth, and any taps of a filter. `steps` has each column's unit."""

    words: Operand
    steps: Operand


def int16_weights(x: Operand, w: Operand) -> Int16Weights | None:
    """For `w` of [columns, depth, ...]. None if its product with `x` stays float32."""
    if not may_use_int16(x.builder) or x.dtype != FLOAT32 or w.dtype != FLOAT32:
        return None
    weights = _stored_weights(w)
    if weights is None or len(weights) < FEWEST_COLUMNS or not _FEWEST_TERMS <= weights[0].size <= _MOST_TERMS:
        return None
    (columns, depth, *taps) = weights.shape
    if columns * math.prod(taps) < _FEWEST_USES:
        return None
    parts = np.zeros((columns, *taps, depth + depth % 2), INT16)
    steps = np.empty(columns, FLOAT32)
    count = max(_PIECE // weights[0].size, 64)
    for first in range(0, columns, count):
        piece = np.moveaxis(weights[first : first + count], 1, -1).astype(FLOAT32, copy=False)
        if (found := _rounded_columns(piece.reshape(len(piece), -1))) is None:
            return None
        parts[first : first + count, ..., :depth] = found[0].reshape(piece.shape)
        steps[first : first + count] = found[1]
    return Int16Weights(x.builder.constant(np.moveaxis(parts.view(INT32), -1, 1)), x.builder.constant(steps))


def _stored_weights(w: Operand) -> Tensor | None:
    """The constant that it is a view of, which may have 16 bits."""
    value = w.value.args[0] if w.value.op in ("from_float16", "from_bfloat16") else w.value
    if value.op != "read" or value.detail.buffer.array is None:
        return None
    buffer, indices, flat = value.detail
    index = indices[0] if flat else flat_index(indices, dense_strides(buffer.shape))
    strides = [index.terms.get(axis, 0) for axis in w.axes]
    is_static = all(isinstance(size, int) for size in (*w.shape, *strides, index.offset))
    if not is_static or not index.terms.keys() <= set(w.axes) or 0 in w.shape:
        return None
    size = buffer.dtype.itemsize
    elements = buffer.array.reshape(-1)[index.offset :]
    return np.lib.stride_tricks.as_strided(elements, w.shape, [stride * size for stride in strides])  # type: ignore[arg-type]


def _rounded_columns(columns: Tensor) -> tuple[Tensor, Tensor] | None:
    """Whole numbers, and each column's step. None if a weight is not finite, or a step would be out of range."""
    # Rounding lengthens a row by up to half this, and a column by all of it.
    slack = math.sqrt(columns.shape[1]) + 2
    norm = (2**31 - 1) / (_ROW_NORM + slack) - slack
    peaks = np.maximum(columns.max(axis=1), -columns.min(axis=1))
    with np.errstate(all="ignore"):
        steps = np.maximum(np.sqrt(np.einsum("ij,ij->i", columns, columns, dtype=FLOAT64)) / norm, peaks / _LARGEST)
    steps = np.where(peaks == 0, 1, steps).astype(FLOAT32)
    if not ((steps >= _LEAST_STEP) & (steps <= _MOST_COLUMN_STEP)).all():
        return None
    whole = np.rint(columns / steps[:, None])
    # Only a weight of 0 may turn an infinity into NaN.
    vanished = whole == 0
    whole[vanished] = np.sign(columns[vanished])
    return whole, steps


def squared(x: Expr) -> Expr:
    """In float64, where no float32's square overflows or vanishes."""
    wide = x.cast(FLOAT64)
    return wide * wide


def step_for(squared_norm: Expr) -> Expr:
    """The unit in which a row of that norm is rounded. It is finite if the row is."""
    step = (squared_norm.apply("sqrt") * (1 / _ROW_NORM)).cast(FLOAT32)
    return squared_norm.apply("eq", 0).select(1, step.apply("max", _LEAST_STEP))


def int16_term(data: Expr, weights: Expr, step: Expr) -> Expr:
    """A result whose row has a `step` of infinity is 1 or -1, or 0 if that times the step must be NaN."""
    is_infinite = step.apply("eq", math.inf)
    term = data.apply("int16_dot", weights)
    return with_infinities(term, is_infinite, data, INT16, lambda place: part_of(weights, place, INT16))


def _rounded_rows(a: Operand) -> tuple[Operand, Operand]:
    """The rows, padded to whole words, and each one's step."""
    builder = a.builder
    depth = a.shape[-1]
    steps = builder.compute(
        a.shape[:-1], lambda at: step_for(reduced("add", [depth], lambda k: squared(a.at([*at, *k]))))
    )
    factors = steps.map(lambda step: as_factor(1 / step))
    parts = builder.compute(a.shape, lambda at: rounded(a.at(at), factors.at(at[:-1]), INT16))
    pads = [*[(0, 0)] * (a.rank - 1), (0, depth % 2)]
    return padded_in_order(parts, pads, builder.constant(np.zeros((), INT16)), range(a.rank)), steps


def int16_product(a: Operand, weights: Int16Weights) -> Operand:
    parts, steps = a.builder.shared(_rounded_rows, a)
    (columns, n_words) = weights.words.shape

    def element(at: Position) -> Expr:
        step = steps.at(at[:-1])

        def term(k: Position) -> Expr:
            return int16_term(word_at(parts, [*at[:-1], k[0] * 2]), weights.words.at([at[-1], *k]), step)

        return reduced("add", [n_words], term).cast(FLOAT32) * weights.steps.at(at[-1:]) * step

    return a.builder.compute((*a.shape[:-1], columns), element)
