"""Attention's own products on int16, for `matmul_precision="high"`: a second form of a strip's nests, for many queries.

Each query, key and value is rounded with a scale of its own, so a token that is masked costs the others no precision.
A head's keys and values are rounded once for all its strips. What is not finite is summed again from the floats.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from onnxloom.compiler.formulas import (
    COLUMN_BLOCK,
    FLOAT32,
    MAY_ROUND,
    NONE_SKIPPED,
    SKIPPED,
    SKIPPED_BLOCKS,
    Axis,
    Expr,
    Index,
    Position,
    Replacing,
    Substitution,
    index_value,
    indices_of,
    is_within,
    parts_of,
    read,
    reduced,
)
from onnxloom.compiler.llvm.values import INT16, INT32
from onnxloom.compiler.lowering.builder import Builder, Element
from onnxloom.compiler.lowering.int16_products import LEAST_NORMAL, ROW_NORM, block_term, column_norm, squared
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.rounding import as_factor, rounded
from onnxloom.compiler.statements import Tiled, Write
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import Size, substitute, symbol, symbols_of

# With fewer queries, keys or elements in a head, rounding costs about as much as the products gain.
FEWEST_QUERIES = 192
_FEWEST_KEYS = 64
_NARROWEST_KEY, _NARROWEST_VALUE = 32, 64
# In a wider one each element would keep too few bits.
_WIDEST_HEAD = 256
# Of a rounded value. It keeps each column of a block of them within the norm that cannot overflow.
_VALUE_PEAK = math.floor(column_norm(COLUMN_BLOCK) / math.sqrt(COLUMN_BLOCK))

# Takes the strip of a product and the axis of its queries. Gives the nests that stand for it, if they pay.
Int16Form: TypeAlias = Callable[[Write, Axis, Target], list[Write]]


def int16_forms_of(group: Tiled) -> dict[Write, Int16Form]:
    """For the product of queries and keys, and that of weights and values, if the group has those two."""
    products = [nest for nest in group.nests if _sum_in(nest) is not None]
    # A plain matrix's rows are a batch, whose size must not pick the form.
    if len(products) != 2 or len(products[0].axes) <= 2 or _may_be_padded(products[0]):
        return {}
    return {products[0]: _scores, products[1]: _weighted_values}


def _may_be_padded(scores: Write) -> bool:
    """Whether they are those of a masked text of any length with itself, as an encoder's are.

    The length picks the form and ends the blocks, so a text's answer would depend on the longest in its batch.
    """
    queries, keys = scores.axes[-2:]
    if isinstance(keys.size, int) or queries.size != keys.size:
        return False
    epilogue = parts_of(scores.value, into_reductions=False)
    return any(part.op == "read" and keys in _axes_in(part) for part in epilogue)


def _sum_in(nest: Write) -> Expr | None:
    return next((part for part in nest.parts if part.op == "reduce" and part.args[0].detail == MAY_ROUND), None)


def _sum_within(nest: Write) -> Expr | None:
    return next((part for part in nest.parts if part.op == "sum_within"), None)


def _axes_in(value: Expr) -> set[Axis]:
    return {axis for part in parts_of(value) for index in indices_of(part) for axis in index.axes}


class _Product(NamedTuple):
    """The `total` of a `strip`. `left` has the axes of its `row` and the summed one. `right` has those of its `head`,
    that of its `column` and the summed one, with no key skipped."""

    strip: Write
    total: Expr
    left: Operand
    right: Operand
    row: Position
    head: Position
    column: Index

    def replaced_by(self, total: Expr) -> list[Write]:
        writes = [item for item in self.left.builder.blocks[0].statements if isinstance(item, Write)]
        old = _sum_within(self.strip) or self.total
        return [*writes, replace(self.strip, value=Replacing(old, total).expr(self.strip.value))]


def _product_in(strip: Write, query_axis: Axis, target: Target) -> _Product | None:
    """None unless all the queries share the right operand, which has one axis of its own."""
    total = _sum_in(strip)
    assert total is not None
    (depth,) = total.detail.axes
    right, left = sorted(total.args[0].args, key=lambda operand: query_axis in _axes_in(operand))
    row_axes = [axis for axis in strip.axes if axis in _axes_in(left)]
    head_axes = [axis for axis in row_axes if axis in _axes_in(right)]
    column_axes = [axis for axis in strip.axes if axis in _axes_in(right) and axis not in row_axes]
    if len(column_axes) != 1 or query_axis in head_axes or query_axis not in row_axes:
        return None
    builder = Builder(target, may_guess=False)
    whole = {axis: Axis(_unskipped(axis.size)) for axis in (*head_axes, *column_axes, depth)}
    right = Substitution({old: Index.of(new) for old, new in whole.items()}).expr(right)
    operands = Operand(builder, (*row_axes, depth), left), Operand(builder, tuple(whole.values()), right)
    row, head = ([*map(Index.of, axes)] for axes in (row_axes, head_axes))
    return _Product(strip, total, *operands, row, head, Index.of(column_axes[0]))


def _unskipped(size: Size) -> Size:
    return substitute(size, NONE_SKIPPED)


def _stored(builder: Builder, shape: Sequence[Size], element: Element) -> Operand:
    """In dense memory, whose strides do not depend on what a strip skips."""
    draft = builder.formula(shape, element)
    buffer = builder.new_buffer(draft.dtype, map(_unskipped, shape))
    builder.fill(buffer, draft)
    return replace(draft, value=read(buffer, map(Index.of, draft.axes)))


def _word(low: Expr, high: Expr) -> Expr:
    """It pairs an element from the first half of a block with one from the second, which takes no shuffle."""
    return low.cast(INT32).apply("and", 0xFFFF).apply("or", high.cast(INT32).apply("shl", 16))


def _rounded(x: Operand) -> tuple[Operand, Operand]:
    """The words along the last axis, which is one block, and each block's step."""
    (*outer, length) = x.shape

    def step(at: Position) -> Expr:
        square = reduced("add", [length], lambda k: squared(x.at([*at, *k])))
        found = (square.apply("sqrt") * (1 / ROW_NORM)).cast(FLOAT32).apply("max", LEAST_NORMAL)
        return square.apply("eq", 0).select(1, found)

    steps = _stored(x.builder, outer, step)
    factors = _stored(x.builder, outer, lambda at: as_factor(1 / steps.at(at)))

    def part(at: Position) -> Expr:
        return rounded(x.at(at), factors.at(at[:-1]), INT16)

    def word(at: Position) -> Expr:
        return _word(part(at), part([*at[:-1], at[-1] + length // 2]))

    return _stored(x.builder, (*outer, length // 2), word), steps


def _highest(kind: str, steps: Operand) -> Operand:
    """Along the last axis. The `kind` of maximum says whether a NaN counts."""
    return _stored(
        steps.builder, steps.shape[:-1], lambda at: reduced(kind, steps.shape[-1:], lambda k: steps.at([*at, *k]))
    )


def _has_few(count: Size, fewest: int) -> bool:
    return isinstance(count, int) and count < fewest


def _scores(strip: Write, query_axis: Axis, target: Target) -> list[Write]:
    product = _product_in(strip, query_axis, target)
    if product is None:
        return []
    queries, keys = product.left, product.right
    (n_keys, width) = keys.shape[-2:]
    if not isinstance(width, int) or width % 2 or not _NARROWEST_KEY <= width <= _WIDEST_HEAD:
        return []
    if _has_few(n_keys, _FEWEST_KEYS):
        return []
    query_words, query_steps = _rounded(queries)
    key_words, key_steps = _rounded(keys)
    query, key = product.row, [*product.head, product.column]
    query_step, key_step = query_steps.at(query), key_steps.at(key)

    def is_infinite(step: Expr) -> Expr:
        return query_step.apply("eq", math.inf).apply("or", step.apply("eq", math.inf))

    row_has_infinity = is_infinite(_highest("max_of_numbers", key_steps).at(product.head))

    def term(k: Position) -> Expr:
        on_int16 = block_term(query_words.at([*query, *k]), key_words.at([*key, *k]), query_step * key_step)
        first, second = (queries.at([*query, place]) * keys.at([*key, place]) for place in (k[0], k[0] + width // 2))
        return Expr("with_fallback", FLOAT32, (on_int16, row_has_infinity, first + second, is_infinite(key_step)))

    return product.replaced_by(reduced("add", [width // 2], term))


def _weighted_values(strip: Write, query_axis: Axis, target: Target) -> list[Write]:
    """A value's scale goes into its weights. The keys past the last whole block stay float32."""
    product = _product_in(strip, query_axis, target)
    if product is None:
        return []
    weights, values = product.left, product.right
    builder = weights.builder
    (*rows, n_seen), (width, n_keys) = weights.shape, values.shape[-2:]
    if not isinstance(width, int) or width < _NARROWEST_VALUE or _has_few(n_keys, _FEWEST_KEYS):
        return []
    all_blocks = n_keys // COLUMN_BLOCK
    n_blocks = all_blocks - symbol(SKIPPED_BLOCKS) if SKIPPED in symbols_of(n_seen) else all_blocks
    value_words, peaks = _rounded_values(values, all_blocks)
    head_places = [product.row.index(index) for index in product.head]

    def head_of(row: Position) -> Position:
        return [row[place] for place in head_places]

    def scaled_weight(at: Position) -> Expr:
        (*row, block, place) = at
        return weights.at([*row, block * COLUMN_BLOCK + place]) * peaks.at([*head_of(row), block, place])

    words, steps = _rounded(builder.formula((*rows, n_blocks, COLUMN_BLOCK), scaled_weight))
    # A value that is not finite shows in the steps of the rows that reach it.
    is_finite = _highest("max", steps).at(product.row) < math.inf

    def in_floats(row: Position, column: Index, key: Index) -> Expr:
        term = weights.at([*row, key]) * values.at([*head_of(row), column, key])
        if (within := _sum_within(strip)) is None:
            return term
        first, last = (Operand(builder, weights.axes[:-1], bound).at(row) for bound in within.args[1:])
        return is_within(index_value(key).cast(INT32), first, last).select(term, 0)

    def term(k: Position) -> Expr:
        (block, word) = k
        step = steps.at([*product.row, block]) * (1 / _VALUE_PEAK)
        on_int16 = block_term(words.at([*product.row, *k]), value_words.at([*product.head, *k, product.column]), step)
        key = block * COLUMN_BLOCK + word
        first, second = (in_floats(product.row, product.column, own) for own in (key, key + COLUMN_BLOCK // 2))
        return Expr("with_fallback", FLOAT32, (on_int16, is_finite.apply("not"), first + second))

    def last_terms(at: Position) -> Expr:
        count, start = n_seen - n_blocks * COLUMN_BLOCK, all_blocks * COLUMN_BLOCK
        return reduced("add", [count], lambda k: in_floats(at[:-1], at[-1], k[0] + start))

    rest = _stored(builder, (*rows, width), last_terms).at([*product.row, product.column])
    return product.replaced_by(reduced("add", [n_blocks, COLUMN_BLOCK // 2], term) + rest)


def _rounded_values(values: Operand, n_blocks: Size) -> tuple[Operand, Operand]:
    """Words of [..., block, word, column], which pair two keys, and each value's largest magnitude by block."""
    builder = values.builder
    (*heads, width, _) = values.shape
    blocks = values.view(
        (*heads, n_blocks, COLUMN_BLOCK, width), lambda at: [*at[:-3], at[-1], at[-3] * COLUMN_BLOCK + at[-2]]
    )

    def peak(at: Position) -> Expr:
        found = reduced("max", [width], lambda k: blocks.at([*at, *k]).apply("abs"))
        return found.apply("eq", 0).select(0, found.apply("max", LEAST_NORMAL * _VALUE_PEAK))

    peaks = _stored(builder, blocks.shape[:-1], peak)
    factors = _stored(builder, peaks.shape, lambda at: as_factor(_VALUE_PEAK / peaks.at(at)))

    def part(at: Position) -> Expr:
        return rounded(blocks.at(at), factors.at(at[:-1]), INT16)

    def word(at: Position) -> Expr:
        return _word(part(at), part([*at[:-2], at[-2] + COLUMN_BLOCK // 2, at[-1]]))

    return _stored(builder, (*heads, n_blocks, COLUMN_BLOCK // 2, width), word), peaks
