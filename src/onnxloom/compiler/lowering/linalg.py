"""Matrix products, as sums of products. The loop generator gives them their tiles and packs their weights."""

import re
from functools import reduce

from onnxloom.compiler.formulas import Expr, Index, Position, as_quotient, indices_of, parts_of, reduced
from onnxloom.compiler.lowering.builder import Builder, Operand
from onnxloom.compiler.lowering.registry import expect, expect_float, expect_kind, lowering, pointwise
from onnxloom.dims import Size


@lowering("MatMul")
def matmul(a: Operand, b: Operand) -> Operand:
    expect(a.rank and b.rank, "an input of it is a scalar")
    expect_kind(a, "fiu")
    # Scaling the result costs less than a scaled copy of an operand. A factor is the same along the summed axis.
    if a.factors and a.rank > 2 and b.rank > 1:
        return pointwise(Expr.__mul__, matmul(a.factors[0], b), a.factors[1])
    if b.factors and b.factors[1].rank == 0:
        return pointwise(Expr.__mul__, matmul(a, b.factors[0]), b.factors[1])
    if a.rank == b.rank and (repeats := _repeated_batch(b)) and a.shape[repeats[0]] == b.shape[repeats[0]]:
        return _by_group(a, b, *repeats)
    builder, rows, columns = a.builder, a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    batch, inner = builder.broadcast(a.shape[:-2], b.shape[:-2]), builder.equal(a.shape[-1], b.shape[-min(b.rank, 2)])

    def element(at: Position) -> Expr:
        outer, row, column = at[: len(batch)], at[len(batch) : len(batch) + len(rows)], at[len(batch) + len(rows) :]
        return reduced("add", [inner], lambda k: a.at([*outer, *row, *k]) * b.at([*outer, *k, *column]))

    return builder.compute((*batch, *rows, *columns), element)


def _repeated_batch(b: Operand) -> tuple[int, int] | None:
    """A batch axis along which each matrix stands several times in a row, and how many."""
    terms = (term for part in parts_of(b.value) for index in indices_of(part) for term in index.terms)
    for index, count in filter(None, map(as_quotient, terms)):
        for place, axis in enumerate(b.axes[:-2]):
            if index == Index.of(axis) and axis.size % count == 0:
                return place, count
    return None


def _by_group(a: Operand, b: Operand, place: int, count: int) -> Operand:
    """With an axis for the members of a group, which then share their reads of `b`."""
    size = b.shape[place]
    y = matmul(*(x.builder.reshape(x, (*x.shape[:place], size // count, count, *x.shape[place + 1 :])) for x in (a, b)))
    return a.builder.reshape(y, (*y.shape[:place], size, *y.shape[place + 2 :]))


def _flipped(x: Operand, flip: int) -> Operand:
    return x.transposed([*range(x.rank - 2), x.rank - 1, x.rank - 2]) if flip and x.rank > 1 else x


def _scaled(x: Operand, factor: float) -> Operand:
    return x if factor == 1 else x.map(lambda v: v * factor)


@lowering("Gemm")
def gemm(
    a: Operand, b: Operand, c: Operand | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Operand:
    expect_float(a)
    expect(a.rank == b.rank == 2, "its inputs are not matrices")
    y = _scaled(matmul(_flipped(a, transA), _flipped(b, transB)), alpha)
    result = y if c is None or beta == 0 else pointwise(Expr.__add__, y, _scaled(c, beta))
    expect(result.shape == y.shape, "its bias is larger than the product")
    return result


@lowering("Einsum")
def einsum(*inputs: Operand, equation: str, builder: Builder) -> Operand:
    """Of one or two operands, with the output spelled out. More would need an order to contract them in."""
    equation = equation.replace(" ", "")
    expect(len(inputs) <= 2, "it has more than two inputs")
    expect(re.fullmatch(r"[a-zA-Z,]*->[a-zA-Z]*", equation), "its equation has an ellipsis, or leaves out the output")
    expect_kind(inputs[0], "fiu")
    terms, output = equation.split("->")
    expect(list(map(len, terms.split(","))) == [x.rank for x in inputs], "its equation does not fit its inputs")
    pairs = list(zip(terms.split(","), inputs, strict=True))
    sizes: dict[str, Size] = {}
    for letters, x in pairs:
        for letter, size in zip(letters, x.shape, strict=True):
            (sizes[letter],) = builder.broadcast([sizes.get(letter, 1)], [size])
    summed = [letter for letter in sizes if letter not in output]
    expect(len(output) + len(summed) == len(sizes), "its output repeats a letter, or has one that no input has")

    def term(position: Position) -> Expr:
        index = dict(zip((*output, *summed), position, strict=True))
        return reduce(Expr.__mul__, (x.at([index[letter] for letter in letters]) for letters, x in pairs))

    extent = [sizes[letter] for letter in summed]
    return builder.compute(
        [sizes[letter] for letter in output], lambda at: reduced("add", extent, lambda k: term([*at, *k]))
    )
