"""Matrix products, determinants and inverses. A product is a sum, which the loop generator tiles and packs."""

from collections.abc import Sequence

import numpy as np

from onnxloom.compiler.formulas import (
    INT64,
    Expr,
    Index,
    Position,
    as_quotient,
    indices_of,
    is_within,
    literal,
    parts_of,
    product,
    reduced,
)
from onnxloom.compiler.lowering.casts import converted
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.int16_products import int16_product, int16_weights
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect, expect_float, expect_kind, expect_shape, lowering, pointwise
from onnxloom.compiler.lowering.rounding import permitting_int16
from onnxloom.compiler.routines.determinant import ROW_MARGIN, determinant_kernel
from onnxloom.compiler.routines.inverse import PANEL, inverse_kernel
from onnxloom.graph.model import MICROSOFT, PRIVATE

# The determinant of a matrix up to this size is written out.
_LARGEST_EXPANDED = 3


@lowering("MatMul")
@lowering("MatMulWithin", domain=PRIVATE)
def matmul(a: Operand, b: Operand, *bounds: Operand) -> Operand:
    """`bounds` are each row's first and last term. Its other elements are 0, and must hide even a NaN."""
    expect(a.rank and b.rank, "an input of it is a scalar")
    expect_kind(a, "fiu")
    # Scaling the result costs less than a scaled copy of an operand. A factor is the same along the summed axis.
    if a.factors and a.rank > 2 and b.rank > 1:
        return pointwise(Expr.__mul__, matmul(a.factors[0], b, *bounds), a.factors[1])
    if b.factors and b.factors[1].rank == 0:
        return pointwise(Expr.__mul__, matmul(a, b.factors[0], *bounds), b.factors[1])
    if a.rank == b.rank and (repeats := repeated_batch(b)) and a.shape[repeats[0]] == b.shape[repeats[0]]:
        return _by_group(a, b, bounds, *repeats)
    if b.rank == 2 and (weights := int16_weights(a, b.transposed((1, 0)))) is not None:
        a.builder.equal(a.shape[-1], b.shape[0])
        return int16_product(a, weights)
    builder, rows, columns = a.builder, a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    batch, inner = builder.broadcast(a.shape[:-2], b.shape[:-2]), builder.equal(a.shape[-1], b.shape[-min(b.rank, 2)])

    def element(at: Position) -> Expr:
        outer, row, column = at[: len(batch)], at[len(batch) : len(batch) + len(rows)], at[len(batch) + len(rows) :]

        def term(k: Position) -> Expr:
            value = a.at([*outer, *row, *k]) * b.at([*outer, *k, *column])
            return permitting_int16(builder, value)

        total = reduced("add", [inner], term)
        return _within(total, *(bound.at([*outer, *row, Index()]) for bound in bounds)) if bounds else total

    return builder.compute((*batch, *rows, *columns), element)


def _within(total: Expr, first: Expr, last: Expr) -> Expr:
    if total.op == "reduce":
        return Expr("sum_within", total.dtype, (total, first, last))
    return is_within(first.like(0), first, last).select(total, 0)


def repeated_batch(b: Operand) -> tuple[int, int] | None:
    """A batch axis along which each matrix stands several times in a row, and how many."""
    terms = (term for part in parts_of(b.value) for index in indices_of(part) for term in index.terms)
    for index, count in filter(None, map(as_quotient, terms)):
        for place, axis in enumerate(b.axes[:-2]):
            if index == Index.of(axis) and axis.size % count == 0:
                return place, count
    return None


def in_groups(x: Operand, place: int, count: int) -> Operand:
    """With an axis for the `count` members of each group along the axis at `place`."""
    return x.builder.reshape(x, (*x.shape[:place], x.shape[place] // count, count, *x.shape[place + 1 :]))


def _by_group(a: Operand, b: Operand, bounds: Sequence[Operand], place: int, count: int) -> Operand:
    """The members of a group share their reads of `b`."""
    size = b.shape[place]
    operands = a, b, *(bound.view((*a.shape[:-1], 1), lambda at: at) for bound in bounds)
    y = matmul(*(in_groups(x, place, count) for x in operands))
    return a.builder.reshape(y, (*y.shape[:place], size, *y.shape[place + 2 :]))


def _flipped(x: Operand, flip: int) -> Operand:
    return x.transposed([*range(x.rank - 2), x.rank - 1, x.rank - 2]) if flip and x.rank > 1 else x


def _scaled(x: Operand, factor: float) -> Operand:
    """Integers stay so, unless the factor is a fraction."""
    if x.dtype.kind != "f" and factor % 1:
        return x.map(lambda v: v.cast(FLOAT64) * factor)
    return x if factor == 1 else x.map(lambda v: v * (factor if x.dtype.kind == "f" else int(factor)))


@lowering("Gemm")
def gemm(
    a: Operand, b: Operand, c: Operand | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Operand:
    expect(b.rank == 2, "its second input is no matrix")
    y = _scaled(matmul(_flipped(a, transA), _flipped(b, transB)), alpha)
    if c is not None and beta != 0:
        expect(c.dtype == a.dtype, "its inputs differ in type")
        bias = _scaled(c, beta)
        wide, shape = np.promote_types(y.dtype, bias.dtype), y.shape
        y = pointwise(lambda first, second: first.cast(wide) + second.cast(wide), y, bias)
        expect_shape(y, shape, "bias")
    return y if y.dtype == a.dtype else y.map(lambda v: converted(v, a.dtype))


@lowering("Det")
def determinant(x: Operand) -> Operand:
    """In float64, as NumPy takes it."""
    expect_float(x)
    expect(x.rank >= 2, "its input is no matrix")
    builder, size = x.builder, x.builder.equal(*x.shape[-2:])
    if isinstance(size, int) and size <= _LARGEST_EXPANDED:

        def expanded(at: Position) -> Expr:
            places = [Index(offset=place) for place in range(size)]
            return _by_minors([[x.at([*at, i, j]).cast(FLOAT64) for j in places] for i in places]).cast(x.dtype)

        return builder.compute(x.shape[:-2], expanded)
    matrices, hidden = builder.dense(x), builder.hidden_axes(x)
    leading = (*(axis.size for axis in hidden), *x.shape[:-2])
    result, scratch = builder.new_buffer(x.dtype, leading), builder.new_buffer(FLOAT64, (size, size + ROW_MARGIN))
    kernel, arguments = determinant_kernel(builder.target, x.dtype), (product(leading), size, matrices, result, scratch)
    builder.call("determinant", kernel, arguments, (result, scratch), size * size * (size // 8 + 4))
    return builder.whole(result, hidden)


def _by_minors(rows: Sequence[Sequence[Expr]]) -> Expr:
    total = literal(not rows, FLOAT64)
    for column, factor in enumerate(rows[0] if rows else ()):
        term = factor * _by_minors([[*row[:column], *row[column + 1 :]] for row in rows[1:]])
        total = total - term if column % 2 else total + term
    return total


@lowering("Inverse", domain=MICROSOFT)
def inverse(x: Operand) -> Operand:
    expect_float(x)
    builder, size = x.builder, x.builder.equal(*x.shape[-2:])
    matrices, hidden = builder.dense(x), builder.hidden_axes(x)
    leading = (*(axis.size for axis in hidden), *x.shape[:-2])
    result = builder.new_buffer(x.dtype, (*leading, size, size))
    scratch = builder.new_buffer(FLOAT64, (size + PANEL, size + PANEL)), builder.new_buffer(INT64, (size,))
    arguments = (product(leading), size, matrices, result, *scratch)
    work = size * size * (size // 4 + 16)
    builder.call("inverse", inverse_kernel(builder.target, x.dtype), arguments, (result, *scratch), work)
    return builder.whole(result, hidden)
