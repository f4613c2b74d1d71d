"""Scattering with sums, which is the gradient of a Gather. Updates may collide, so they land one at a time."""

from onnxloom.compiler.formulas import (
    INT64,
    Expr,
    Index,
    Position,
    Stage,
    dense_strides,
    flat_index,
    index_value,
    product,
)
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.registry import axis_in, expect, expect_float, lowering, replaced
from onnxloom.compiler.routines.scatter import adding_kernel
from onnxloom.compiler.statements import Invoke
from onnxloom.dims import minimum


@lowering("ScatterElements")
def scatter_elements(x: Operand, indices: Operand, updates: Operand, *, axis: int, reduction: str = "none") -> Operand:
    builder, axis = x.builder, axis_in(axis, x.rank)
    expect_float(x)
    expect(reduction == "add", f"its reduction is {reduction!r}")
    expect(x.dtype == updates.dtype and indices.dtype.kind == "i", "the types of its inputs do not fit")
    expect(not builder.hidden_axes(x, indices, updates), "it is inside a loop that runs all at once")
    for other in range(x.rank):
        builder.equal(indices.shape[other], updates.shape[other])
        builder.at_most(minimum(product(indices.shape), 1) if other == axis else indices.shape[other], x.shape[other])

    def place(at: Position) -> Expr:
        picked = Index.of(Expr("checked", INT64, (indices.at(at).cast(INT64),), x.shape[axis]))
        return index_value(flat_index(replaced(at, axis, picked), dense_strides(x.shape)))

    sources = [builder.dense(operand) for operand in (x, builder.compute(indices.shape, place), updates)]
    size, count = product(x.shape), product(indices.shape)
    result = Stage(x.dtype, x.shape, max(stage.depth for stage in sources), dense=True)
    # As a single row, so that it is never cut into blocks.
    arguments = (1, size, count, *sources, result)
    call = Invoke(
        builder.node, "scatter", adding_kernel(builder.target, x.dtype), arguments, (result,), size + 4 * count
    )
    builder.blocks[result.depth].append(call)
    return builder.whole(result)
