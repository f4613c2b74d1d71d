"""CumSum, CumProd, NonZero and Compress, in which each element depends on those before it."""

from dataclasses import replace
from functools import partial

import numpy as np

from onnxloom.compiler.formulas import BOOL, INT64, Expr, Position, dense_strides, index_value, product
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.control import counted
from onnxloom.compiler.lowering.movement import concat, gather
from onnxloom.compiler.lowering.registry import Measure, axis_in, expect, expect_kind, integers_in, lowering
from onnxloom.compiler.routines.running import running_kernel, true_positions_kernel
from onnxloom.dims import Size


def _running(kind: str, x: Operand, axis: Operand, *, exclusive: int, reverse: int) -> Operand:
    expect_kind(x, "fiu")
    expect(product(axis.shape) == 1, "its axis is not one number")
    builder, along = x.builder, axis_in(integers_in(axis)[0], x.rank)
    order, length = [*range(along), *range(along + 1, x.rank), along], x.shape[along]

    def in_order(rows: Operand) -> Operand:
        return rows.view(rows.shape, lambda at: [*at[:-1], counted(at[-1], length, reverse)])

    rows = in_order(x.transposed(order))
    source, hidden = builder.dense(rows), builder.hidden_axes(rows)
    leading = (*(hidden_axis.size for hidden_axis in hidden), *rows.shape[:-1])
    totals = builder.new_buffer(x.dtype, (*leading, length))
    kernel, arguments = running_kernel(builder.target, x.dtype, kind, bool(exclusive)), (length, source, totals)
    builder.call("running", kernel, (product(leading), *arguments), (totals,), 4 * length)
    return in_order(builder.whole(totals, hidden)).transposed(np.argsort(order).tolist())


lowering("CumSum")(partial(_running, "add"))
lowering("CumProd")(partial(_running, "mul"))


def _true_positions(x: Operand, measure: Measure) -> Operand:
    """The flat positions of the elements that are not 0."""
    builder, size = x.builder, product(x.shape)
    expect(not builder.depth and not builder.batch_axes, "a size inside a loop depends on data")
    flags = builder.dense(x if x.dtype == BOOL else x.map(lambda v: v.cast(BOOL)))
    positions, count = builder.new_buffer(INT64, (size,)), builder.new_buffer(INT64, ())
    # As a single row, so that it is never cut into blocks.
    arguments = (1, size, flags, positions, count)
    builder.call("positions", true_positions_kernel(builder.target), arguments, (positions, count), size)
    found = builder.whole(positions).view([measure(builder.whole(count))], lambda at: at)
    return replace(found, limit=size)


@lowering("NonZero")
def non_zero(x: Operand, *, measure: Measure) -> Operand:
    expect(x.rank, "its input is a scalar")
    positions = _true_positions(x, measure)

    def coordinate(stride: Size, size: Size, at: Position) -> Expr:
        step, period = (index_value(divisor).apply("max", 1) for divisor in (stride, size))
        return (positions.at(at) / step).apply("rem", period)

    rows = (
        x.builder.compute((1, *positions.shape), partial(coordinate, stride, size))
        for stride, size in zip(dense_strides(x.shape), x.shape, strict=True)
    )
    return concat(*rows, axis=0, builder=x.builder)


@lowering("Compress")
def compress(x: Operand, condition: Operand, *, axis: int | None, measure: Measure) -> Operand:
    expect(condition.rank == 1, "its condition is not a vector")
    known = condition.known.array
    positions = _true_positions(condition, measure) if known is None else x.builder.constant(np.flatnonzero(known))
    return gather(x.builder.reshape(x, [product(x.shape)]) if axis is None else x, positions, axis=axis or 0)
