"""MatMulNBits on integers. Each block of a row is rounded with a scale of its own, as the weights' blocks were."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, Index, Position, index_value, reduced
from onnxloom.compiler.llvm.values import INT8, INT16, INT32, UINT8
from onnxloom.compiler.lowering.builder import Builder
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
from onnxloom.compiler.targets.instructions import dot_product_dtype, has_pair_sums
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType, Tensor

# The `accuracy_level` that lets the activations be rounded to int8.
INT8_LEVEL = 4
# A block is summed in chunks. So many products of an int8 and 4 bits fit the two int16 halves of a word.
_LONGEST_CHUNK = 32
_SHORTEST_BLOCK = 16
# Its inverse is still a float32.
_LEAST_STEP = 2.0**-126


class Rounding(NamedTuple):
    """The rows become integers of `dtype`, and `dot` multiplies them by weights whose parts are `weight_dtype`."""

    dtype: DType
    dot: str
    weight_dtype: DType


def rounding_for(
    builder: Builder, steps: Tensor, origins: Tensor, bits: int, block_size: int, *, allows_int8: bool
) -> Rounding | None:
    """The quickest that is allowed, or None if that is float32."""
    target, columns = builder.target, steps.shape[-2]
    is_regular = block_size == _SHORTEST_BLOCK or block_size % _LONGEST_CHUNK == 0
    if columns < FEWEST_COLUMNS or not is_regular or not (allows_int8 or may_use_int16(builder)):
        return None
    if not (np.isfinite(steps).all() and np.isfinite(origins).all()):
        return None
    if allows_int8 and dot_product_dtype(target) != INT16:
        return Rounding(INT8, "dot", dot_product_dtype(target))
    if allows_int8 and has_pair_sums(target) and bits <= 4:
        return Rounding(INT8, "narrow_dot", UINT8)
    return int16_rounding(target)


def int16_rounding(target: Target) -> Rounding | None:
    return Rounding(INT16, "int16_dot", INT16) if target.abilities.int16_dot_product is not None else None


class RoundedRows(NamedTuple):
    """`parts` has the axes of the rows, then a block, a chunk and a place in it.

    `steps` has what 1 stands for in each block, `highest` the largest in each row, and `sums` the sum of each chunk
    times a factor.
    """

    parts: Operand
    steps: Operand
    sums: Operand
    highest: Operand


def rounded_rows(a: Operand, n_blocks: int, block_size: int, dtype: DType, sum_factor: float) -> RoundedRows:
    builder = a.builder
    rows = a.shape[:-1]
    chunk = min(block_size, _LONGEST_CHUNK)
    pads = [*[(0, 0)] * len(rows), (0, n_blocks * block_size - a.shape[-1])]
    x = padded(a, pads, builder.constant(np.zeros((), FLOAT32)))

    def step(at: Position) -> Expr:
        peak = reduced("max", [block_size], lambda k: x.at([*at[:-1], at[-1] * block_size + k[0]]).apply("abs"))
        return peak.apply("eq", 0).select(1, (peak / int(np.iinfo(dtype).max)).apply("max", _LEAST_STEP))

    steps = builder.compute((*rows, n_blocks), step)
    factors = steps.map(lambda own: as_factor(1 / own))

    def part(at: Position) -> Expr:
        value = x.at([*at[:-3], at[-3] * block_size + at[-2] * chunk + at[-1]])
        return rounded(value, factors.at(at[:-2]), dtype)

    parts = builder.compute((*rows, n_blocks, block_size // chunk, chunk), part)
    parts = stored_in_order(parts, range(parts.rank))

    def chunk_sum(at: Position) -> Expr:
        return reduced("add", [chunk], lambda k: parts.at([*at, *k]).cast(INT32)).cast(FLOAT32) * sum_factor

    highest = builder.compute(rows, lambda at: reduced("max", [n_blocks], lambda k: steps.at([*at, *k])))
    return RoundedRows(parts, steps, builder.compute(parts.shape[:-1], chunk_sum), highest)


def packed_words(fields: Tensor, bits: int, part: DType) -> Tensor:
    """As [column, block, chunk, word]. Shifting a word by a field brings the next neighbours into its parts."""
    (columns, n_blocks, block_size) = fields.shape
    n_chunks = max(block_size // _LONGEST_CHUNK, 1)
    n_fields, unsigned = 8 * part.itemsize // bits, f"u{part.itemsize}"
    grouped = fields.reshape(columns, n_blocks, n_chunks, -1, n_fields, 4 // part.itemsize)
    words = grouped[..., 0, :].astype(unsigned, order="C")
    for field in range(1, n_fields):
        words |= grouped[..., field, :].astype(unsigned, copy=False) << (bits * field)
    return words.view(INT32)[..., 0]


def narrowest_floats(scales: Tensor, target: Target) -> Tensor:
    """In 16 bits if that loses nothing, as for weights that were trained so. A token then reads a tenth less."""
    scales = scales.astype(FLOAT32)
    for dtype in (ml_dtypes.bfloat16, np.float16) if target.abilities.converts_float16 else (ml_dtypes.bfloat16,):
        with np.errstate(over="ignore", under="ignore"):
            narrow = scales.astype(dtype)
        if np.array_equal(narrow.astype(FLOAT32), scales):
            return narrow
    return scales


def rounded_product(
    a: Operand, fields: Tensor, steps: Tensor, origins: Tensor, bits: int, rounding: Rounding
) -> Operand:
    """The weights are multiplied as they are stored. Their zero points come off each chunk, times its row's sum."""
    builder = a.builder
    (columns, n_blocks, block_size) = fields.shape
    origins = origins.astype(FLOAT32)
    if rounding.weight_dtype == INT8 and bits == 8:
        fields = fields ^ 128
        origins = origins - 128
    is_uniform = origins.min() == origins.max()
    rows = builder.shared(
        rounded_rows, a, n_blocks, block_size, rounding.dtype, -float(origins[0, 0]) if is_uniform else -1.0
    )
    are_bytes = np.array_equal(origins, origins.clip(0, 255).round())
    zeros = builder.constant(origins[:1, :1] if is_uniform else origins.astype(UINT8 if are_bytes else FLOAT32))
    factors = builder.constant(narrowest_floats(steps, builder.target))
    words = builder.constant(packed_words(fields, bits, rounding.weight_dtype))
    n_parts = 4 // rounding.dtype.itemsize
    n_fields = 32 // n_parts // bits
    mask = int(np.full(n_parts, (1 << bits) - 1, f"u{rounding.dtype.itemsize}").view(INT32)[0])

    def term(row: Position, column: Index, k: Position) -> Expr:
        (block, chunk, word, field) = k
        weights = words.at([column, block, chunk, word])
        if n_fields > 1:
            weights = weights.apply("shr", index_value(field * bits).cast(INT32)).apply("and", mask)
        data = word_at(rows.parts, [*row, block, chunk, (word * n_fields + field) * n_parts])
        zero, factor = zeros.at([column, block]).cast(FLOAT32), factors.at([column, block]).cast(FLOAT32)
        step, total = rows.steps.at([*row, block]), rows.sums.at([*row, block, chunk])
        shift = total if is_uniform else total * zero
        block_sum = Expr("block_sum", FLOAT32, (weights.apply(rounding.dot, data), shift, step * factor))

        def weight(place: int) -> Expr:
            return (part_of(weights, place, rounding.weight_dtype) - zero) * factor

        return with_infinities(
            block_sum, rows.highest.at(row).apply("eq", math.inf), data, rounding.dtype, weight, step
        )

    def element(at: Position) -> Expr:
        return reduced("add", (*words.shape[1:], n_fields), lambda k: term(at[:-1], at[-1], k))

    return builder.compute((*a.shape[:-1], columns), element)
