"""Running totals, NonZero and Compress, in which each element depends on those before it."""

from dataclasses import replace
from functools import partial

import numpy as np

from onnxloom.compiler.formulas import BOOL, INT64, Expr, Position, dense_strides, index_value, product
from onnxloom.compiler.lowering.casts import cast_to
from onnxloom.compiler.lowering.chosen_axes import around_axis, chosen_axes
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.measuring import only_entry
from onnxloom.compiler.lowering.movement import concat, gather
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import Measure, axis_in, expect, expect_kind, lowering
from onnxloom.compiler.routines.running import running_kernel, true_positions_kernel
from onnxloom.dims import Size


def running_totals(kind: str, x: Operand, axis: int, exclusive: int = 0, reverse: int = 0) -> Operand:
    """`kind` names the operation that joins two elements."""
    builder = x.builder
    source = builder.dense(x)
    hidden = builder.hidden_axes(x)
    turns = [hidden_axis.size for hidden_axis in hidden]
    rows = product((*turns, *x.shape[:axis]))
    length = x.shape[axis]
    width = product(x.shape[axis + 1 :])
    result = builder.new_buffer(x.dtype, (*turns, *x.shape))
    kernel = running_kernel(builder.target, x.dtype, kind, bool(exclusive), bool(reverse))
    builder.call("running", kernel, (rows, length, width, source, result), (result,), length * (width + 3))
    return builder.whole(result, hidden)


def _cumulative(kind: str, x: Operand, axis: Operand, *, exclusive: int, reverse: int, measure: Measure) -> Operand:
    expect_kind(x, "fiu")
    builder = x.builder
    along = only_entry(axis, "axis")
    if isinstance(along, int):
        return running_totals(kind, x, axis_in(along, x.rank), exclusive, reverse)
    around = around_axis(x.shape, chosen_axes([along], x.rank), builder, measure)
    return builder.reshape(running_totals(kind, builder.reshape(x, around), 1, exclusive, reverse), x.shape)


lowering("CumSum")(partial(_cumulative, "add"))
lowering("CumProd")(partial(_cumulative, "mul"))


@lowering("LogCumSumExp")
def log_cumulative_sum_exp(x: Operand, *, axis: int) -> Operand:
    return cast_to(running_totals("log_add_exp", cast_to(x, FLOAT64), axis_in(axis, x.rank)), x.dtype)


def _true_positions(x: Operand, measure: Measure) -> Operand:
    """The flat positions of the elements that are not 0."""
    builder = x.builder
    size = product(x.shape)
    expect(not builder.batch_axes, "a size depends on data inside a loop that runs all at once")
    flags = builder.dense(x if x.dtype == BOOL else x.map(lambda v: v.cast(BOOL)))
    positions, count = builder.new_buffer(INT64, (size,)), builder.new_buffer(INT64, ())
    # As a single row, so that it is never cut into blocks.
    arguments = (1, size, flags, positions, count)
    builder.call("positions", true_positions_kernel(builder.target), arguments, (positions, count), size)
    found = builder.whole(positions).view([measure(builder.whole(count))], lambda at: at)
    return replace(found, limit=size)


@lowering("NonZero")
def non_zero(x: Operand, *, measure: Measure) -> Operand:
    positions = _true_positions(x, measure)
    if not x.rank:
        return positions.view((0, *positions.shape), lambda at: at[1:])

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
