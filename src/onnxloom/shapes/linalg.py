"""Matrix products and determinants."""

from collections import Counter
from collections.abc import Sequence

from onnxloom.dims import Size
from onnxloom.graph.model import MICROSOFT, PRIVATE
from onnxloom.shapes.context import Context
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


def product_shape(a: Sequence[Size], b: Sequence[Size], context: Context) -> tuple[Size, ...]:
    """The shape of a matrix product. A vector on either side loses its axis."""
    if not a or not b:
        raise ValueError("a scalar is no matrix")
    columns, rows = a[-1], b[max(len(b) - 2, 0)]
    if isinstance(columns, int) and isinstance(rows, int) and columns != rows:
        raise ValueError(f"{columns} columns stand against {rows} rows")
    context.equal(columns, rows)
    return (*context.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@rule("MatMul")
@rule("MatMulWithin", domain=PRIVATE)
def matmul(a: ShapeResult, b: ShapeResult, *_bounds: ShapeResult, context: Context) -> ShapeResult:
    return (b if a.dtype is None else a).like(product_shape(a.dims, b.dims, context))


@rule("Gemm")
def gemm(
    a: ShapeResult,
    b: ShapeResult,
    c: ShapeResult | None = None,
    *,
    beta: float,
    transA: int,
    transB: int,
    context: Context,
) -> ShapeResult:
    left = (*a.dims[:-2], *a.dims[:-3:-1]) if transA else a.dims
    if b.rank != 2:
        raise ValueError("B must be a matrix")
    shape = product_shape(left, b.dims[::-1] if transB else b.dims, context)
    if c and c.shape is not None and beta != 0:
        context.broadcast_to(c.shape, shape)
    return a.like(shape)


@rule("GroupedMatMul")
def grouped_matmul(
    x: ShapeResult,
    weights: ShapeResult,
    groups: ShapeResult,
    bias: ShapeResult | None = None,
    *,
    transB: int,
    context: Context,
) -> ShapeResult:
    if (x.rank, weights.rank, groups.rank) != (2, 3, 2):
        raise ValueError("it needs an input [M, K], a stack of weight matrices, and indices [M, S]")
    count, *matrix = weights.dims
    width = matrix[0 if transB else 1]
    if bias and bias.shape is not None:
        context.equal_shapes(bias.shape, (count, width))
    return x.like((context.equal(x.dims[0], groups.dims[0]), groups.dims[1], width))


@rule("Det")
def determinant(x: ShapeResult, *, context: Context) -> ShapeResult:
    if x.rank < 2:
        raise ValueError("it needs square matrices")
    context.equal(*x.dims[-2:])
    return x.like(x.dims[:-2])


@rule("Inverse", domain=MICROSOFT)
def inverse(x: ShapeResult, *, context: Context) -> ShapeResult:
    if x.rank < 2:
        raise ValueError("it needs square matrices")
    size = context.equal(*x.dims[-2:])
    return x.like((*x.dims[:-2], size, size))


@rule("Einsum")
def einsum(*operands: ShapeResult, equation: str, context: Context) -> ShapeResult:
    left, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ValueError(f"the equation has {len(terms)} terms for {len(operands)} inputs")
    # The sizes that each letter, and the ellipsis, stands for.
    sizes: dict[str, tuple[Size, ...]] = {".": ()}
    for term, operand in zip(terms, operands, strict=True):
        for label, shape in _labelled(term, operand.dims, context).items():
            sizes[label] = context.broadcast(sizes.get(label, ()), shape)
    if not arrow:
        output = "." + "".join(sorted(label for label, uses in Counter(left).items() if uses == 1 and label.isalpha()))
    if not sizes.keys() >= set(output):
        raise ValueError("the equation's output has a letter that no input has")
    return operands[0].like(size for label in output for size in sizes[label])


def _labelled(term: str, shape: Sequence[Size], context: Context) -> dict[str, tuple[Size, ...]]:
    spare = len(shape) - len(term.replace(".", ""))
    if spare < 0 or (spare and "." not in term):
        raise ValueError(f"a term of the equation does not fit rank {len(shape)}")
    labelled: dict[str, tuple[Size, ...]] = {}
    for label in term:
        width = spare if label == "." else 1
        labelled[label] = context.equal_shapes(labelled.get(label, shape[:width]), shape[:width])
        shape = shape[width:]
    return labelled
