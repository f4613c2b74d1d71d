"""Products with float weights on int16, for `matmul_precision="high"`.

A sum is cut into blocks. Each block of a row is scaled to a fixed Euclidean norm and rounded, and each column is
scaled so that none of its blocks passes another norm. By Cauchy-Schwarz a block's int32 sum cannot overflow, so
nothing is calibrated. The blocks are added in float32. The shorter they are, the more bits each element keeps.
"""

import math
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, Index, Position, dense_strides, flat_index, literal, reduced
from onnxloom.compiler.llvm.values import FLOAT64, INT16, INT32
from onnxloom.compiler.lowering.dot_products import word_at
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.padding import padded, stored_in_order
from onnxloom.compiler.lowering.rounding import (
    FEWEST_COLUMNS,
    as_factor,
    may_use_int16,
    part_of,
    rounded,
    with_infinities,
)
from onnxloom.values import Tensor

# Of a rounded block. It keeps every finite element short of the end of the range, which stands for infinity.
ROW_NORM = 32760
_LARGEST = 32767
# Ending a block takes as long as so many of its terms. A block is a whole number of turns of an unrolled loop.
_BLOCK_COST = 4
_BLOCK_UNIT = 8
# Shorter sums and shorter blocks gain nothing.
_FEWEST_TERMS = 32
_SHORTEST_BLOCK = 16
# The usual length, by the axes of a filter. A decoder amplifies an error the most, and a network on images the least.
_USUAL_BLOCKS = 32, 128, 256
# The blocks of a very long sum grow up to this. Beyond it each element would keep too few bits.
_LONGEST_BLOCK = 1024
# Rounding an element costs as much as so many of its products gain. With taps it is done out of the cache.
_FEWEST_USES, _FEWEST_USES_WITH_TAPS = 48, 64
# A row's steps are stored this much smaller, and a column's larger. Then no sum of so many blocks overflows unless
# the result does.
_HEADROOM = 2.0**28
_MOST_BLOCKS = 512
# The least float32 that is not 0, and the least with all its bits.
_TINIEST, LEAST_NORMAL = 2.0**-149, 2.0**-126
# Weights are rounded in pieces that stay in cache.
_PIECE = 1 << 16


class Int16Weights(NamedTuple):
    """`words` has a column, any taps of a filter, a block and a pair in it. `steps` has each column's unit."""

    words: Operand
    steps: Operand

    @property
    def block_length(self) -> int:
        n_words = self.words.shape[-1]
        assert isinstance(n_words, int)
        return 2 * n_words


def int16_weights(x: Operand, w: Operand, *, share: int = 1) -> Int16Weights | None:
    """For `w` of [columns, depth, ...]. None if its product with `x` stays float32.

    An element of `x` meets one in `share` of the columns and taps, as under a stride.
    """
    if not may_use_int16(x.builder) or x.dtype != FLOAT32 or w.dtype != FLOAT32:
        return None
    weights = _stored_weights(w)
    if weights is None or len(weights) < FEWEST_COLUMNS or weights[0].size < _FEWEST_TERMS:
        return None
    (columns, depth, *taps) = weights.shape
    n_taps = math.prod(taps)
    if columns * n_taps < share * (_FEWEST_USES if n_taps == 1 else _FEWEST_USES_WITH_TAPS) or depth < _SHORTEST_BLOCK:
        return None
    usual_block = _USUAL_BLOCKS[min(len(taps), len(_USUAL_BLOCKS) - 1)]
    length = _block_length(depth, max(usual_block, -(-weights[0].size // (_MOST_BLOCKS // 2))))
    n_blocks = -(-depth // length)
    if n_blocks * n_taps > _MOST_BLOCKS or length > _LONGEST_BLOCK:
        return None
    parts = np.empty((columns, *taps, n_blocks, length), INT16)
    steps = np.empty(columns, FLOAT32)
    count = max(_PIECE // weights[0].size, 64)
    for first in range(0, columns, count):
        own = slice(first, first + count)
        piece = np.zeros((len(steps[own]), *taps, n_blocks * length), FLOAT32)
        piece[..., :depth] = np.moveaxis(weights[own], 1, -1)
        if (found := _rounded_columns(piece.reshape(len(piece), -1, length))) is None:
            return None
        parts[own] = found[0].reshape(parts[own].shape)
        steps[own] = found[1]
    return Int16Weights(x.builder.constant(parts.view(INT32)), x.builder.constant(steps))


def _block_length(depth: int, longest: int) -> int:
    """The one that takes the least time, with the zeros that fill the last block."""
    if depth <= longest or depth < 2 * _USUAL_BLOCKS[0]:
        return depth + depth % 2
    lengths = range(_BLOCK_UNIT, longest + 1, _BLOCK_UNIT)
    return min(lengths, key=lambda length: -(-depth // length) * (length + _BLOCK_COST))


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


def column_norm(length: int) -> float:
    """The most for a block of that length, before it is rounded."""
    # Rounding lengthens a row's block by up to half this, and a column's by all of it.
    slack = math.sqrt(length) + 2
    return (2**31 - 1) / (ROW_NORM + slack) - slack


def _rounded_columns(blocks: Tensor) -> tuple[Tensor, Tensor] | None:
    """Whole numbers for weights of [column, block, place], and each column's step.

    None if a weight is not finite, or a step would be out of range.
    """
    norm = column_norm(blocks.shape[2])
    peaks = np.maximum(blocks.max(axis=(1, 2)), -blocks.min(axis=(1, 2)))
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.einsum("ijk,ijk->ij", blocks, blocks, dtype=FLOAT64).max(axis=1))
        steps = np.where(peaks == 0, 1, np.maximum(norms / norm, peaks / _LARGEST)).astype(FLOAT32)
        stored_steps = steps * _HEADROOM
    if not ((steps >= LEAST_NORMAL) & np.isfinite(stored_steps)).all():
        return None
    whole = np.rint(blocks / steps[:, None, None])
    # Only a weight of 0 may turn an infinity into NaN.
    vanished = whole == 0
    whole[vanished] = np.sign(blocks[vanished])
    return whole, stored_steps


def rounded_rows(a: Operand, length: int) -> tuple[Operand, Operand]:
    """The rows as blocks of whole numbers, and each block's step over the headroom. That is finite if the block is."""
    builder = a.builder
    (*rows, depth) = a.shape
    n_blocks = (depth + length - 1) // length
    x = padded(a, [*[(0, 0)] * len(rows), (0, n_blocks * length - depth)], builder.constant(np.zeros((), FLOAT32)))
    blocks = x.view((*rows, n_blocks, length), lambda at: [*at[:-2], at[-2] * length + at[-1]])

    def step(at: Position) -> Expr:
        square = reduced("add", [length], lambda k: squared(blocks.at([*at, *k])))
        # A step that has few bits is rounded up. Zeros get an ordinary one, which is quicker to multiply by.
        found = (square.apply("sqrt") * (1 / ROW_NORM / _HEADROOM) + _TINIEST).cast(FLOAT32)
        return square.apply("eq", 0).select(1, found)

    steps = builder.compute(blocks.shape[:-1], step)
    factors = steps.map(lambda own: as_factor(1 / _HEADROOM / own))
    return builder.compute(blocks.shape, lambda at: rounded(blocks.at(at), factors.at(at[:-1]), INT16)), steps


def squared(x: Expr) -> Expr:
    """In float64, where no float32's square overflows or vanishes."""
    wide = x.cast(FLOAT64)
    return wide * wide


def block_term(first: Expr, second: Expr, step: Expr) -> Expr:
    """The product of two words. Its block's sum is in units of `step`."""
    # Adding -0.0 takes no instruction.
    return Expr("block_sum", FLOAT32, (first.apply("int16_dot", second), literal(-0.0, FLOAT32), step))


def int16_term(data: Expr, weights: Expr, step: Expr, highest_step: Expr) -> Expr:
    """`highest_step` is that of all the blocks of its sum."""
    term = block_term(data, weights, step)
    is_infinite = highest_step.apply("eq", math.inf)
    return with_infinities(term, is_infinite, data, INT16, lambda place: part_of(weights, place, INT16))


class Int16Rows(NamedTuple):
    """What `rounded_rows` gives, in dense memory, with each row's `highest` step."""

    parts: Operand
    steps: Operand
    highest: Operand

    def times(self, row: Position, weights: Int16Weights, column: Index) -> Expr:
        def term(k: Position) -> Expr:
            (block, word) = k
            data = word_at(self.parts, [*row, block, word * 2])
            return int16_term(data, weights.words.at([column, *k]), self.steps.at([*row, block]), self.highest.at(row))

        return reduced("add", weights.words.shape[1:], term) * weights.steps.at([column])


def int16_rows(a: Operand, length: int) -> Int16Rows:
    parts, steps = rounded_rows(a, length)

    def highest(at: Position) -> Expr:
        return reduced("max", steps.shape[-1:], lambda k: steps.at([*at, *k]))

    return Int16Rows(stored_in_order(parts, range(parts.rank)), steps, a.builder.compute(a.shape[:-1], highest))


def int16_product(a: Operand, weights: Int16Weights) -> Operand:
    rows = a.builder.shared(int16_rows, a, weights.block_length)
    return a.builder.compute((*a.shape[:-1], weights.words.shape[0]), lambda at: rows.times(at[:-1], weights, at[-1]))
