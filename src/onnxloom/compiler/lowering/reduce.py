"""Reductions along axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, INT64, Expr, Position, index_value, product, reduced
from onnxloom.compiler.lowering.casts import converted
from onnxloom.compiler.lowering.chosen_axes import chosen_axes, without_axes
from onnxloom.compiler.lowering.elementwise import FLOAT64, is_nan
from onnxloom.compiler.lowering.measuring import Entry, entries_in, measured
from onnxloom.compiler.lowering.movement import concat
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import (
    Integers,
    Measure,
    axis_in,
    expect,
    expect_kind,
    lowering,
    pointwise,
)

Axes: TypeAlias = Sequence[int]
# Reduces a tensor over some axes, and keeps them with size 1.
Reduction: TypeAlias = Callable[[Operand, Axes], Operand]

# A float32 sum of more terms, or of an unknown number, is kept in float64.
_LONGEST_NARROW_SUM = 4096


def fold(kind: str, x: Operand, axes: Axes) -> Operand:
    def element(at: Position) -> Expr:
        def term(inner: Position) -> Expr:
            moved = dict(zip(axes, inner, strict=True))
            return x.at([moved.get(axis, index) for axis, index in enumerate(at)])

        return reduced(kind, [x.shape[axis] for axis in axes], term)

    return x.builder.compute([1 if axis in axes else size for axis, size in enumerate(x.shape)], element)


def total(x: Operand, axes: Axes) -> Operand:
    expect_kind(x, "fiu")
    count = product(x.shape[axis] for axis in axes)
    if x.dtype != FLOAT32 or (isinstance(count, int) and count <= _LONGEST_NARROW_SUM):
        return fold("add", x, axes)
    return fold("add", x.map(lambda v: v.cast(FLOAT64)), axes).map(lambda v: v.cast(FLOAT32))


def mean(x: Operand, axes: Axes) -> Operand:
    """That of integers is rounded toward zero."""
    count = index_value(product(x.shape[axis] for axis in axes))
    if x.dtype.kind == "f":
        return total(x, axes).map(lambda v: v / count.cast(x.dtype))
    expect_kind(x, "iu")
    wide = np.dtype(f"{x.dtype.kind}8")
    return total(x.map(lambda v: v.cast(wide)), axes).map(
        lambda v: (v / count.apply("max", 1).cast(wide)).cast(x.dtype)
    )


def sum_of_squares(x: Operand, axes: Axes) -> Operand:
    return total(x.map(lambda v: v * v), axes)


def _then(op: str, reduction: Reduction, x: Operand, axes: Axes) -> Operand:
    return reduction(x, axes).map(lambda v: v.apply(op))


def _in_floats(reduction: Reduction, x: Operand, axes: Axes) -> Operand:
    expect_kind(x, "fiu")
    if x.dtype.kind == "f":
        return reduction(x, axes)
    return reduction(x.map(lambda v: v.cast(FLOAT64)), axes).map(lambda v: converted(v, x.dtype))


def _log_sum_exp(x: Operand, axes: Axes) -> Operand:
    shift = fold("max", x, axes).map(lambda v: (v.apply("abs") < math.inf).select(v, 0))
    logarithm = _then("log", total, pointwise(lambda v, s: (v - s).apply("exp"), x, shift), axes)
    return pointwise(Expr.__add__, logarithm, shift)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": total,
    "ReduceMean": mean,
    "ReduceSumSquare": sum_of_squares,
    "ReduceProd": partial(fold, "mul"),
    "ReduceMax": partial(fold, "max"),
    "ReduceMin": partial(fold, "min"),
    "ReduceL1": lambda x, axes: total(x.map(lambda v: v.apply("abs")), axes),
    "ReduceL2": partial(_in_floats, partial(_then, "sqrt", sum_of_squares)),
    "ReduceLogSum": partial(_in_floats, partial(_then, "log", total)),
    "ReduceLogSumExp": partial(_in_floats, _log_sum_exp),
}


def _without(x: Operand, axes: Axes) -> Operand:
    return replace(x, axes=tuple(axis for number, axis in enumerate(x.axes) if number not in axes))


def _reduce(
    reduction: Reduction,
    x: Operand,
    axes: Integers = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
    measure: Measure,
) -> Operand:
    listed = entries_in(axes) or (() if noop_with_empty_axes else range(x.rank))
    constants = [axis for axis in listed if isinstance(axis, int)]
    if len(constants) < len(listed):
        return _over_axes_from_data(reduction, x, listed, keepdims, measure)
    chosen = sorted({axis_in(axis, x.rank) for axis in constants})
    result = reduction(x, chosen)
    return result if keepdims else _without(result, chosen)


def _over_axes_from_data(
    reduction: Reduction, x: Operand, axes: Sequence[Entry], keepdims: int, measure: Measure
) -> Operand:
    """Each axis becomes one that is kept and one that is reduced, and one of the two has size 1.

    Vectors run along the last axis, so there is a kernel that reduces it and one that keeps it. One has no work.
    """
    expect(x.rank, "its input has no axis")
    builder = x.builder
    is_chosen = chosen_axes(axes, x.rank)
    last = x.rank - 1
    pairs = list(zip(is_chosen[:-1], map(index_value, x.shape[:-1]), strict=True))
    kept = [measured(flag.select(1, size), builder, measure) for flag, size in pairs]
    joined = [measured(flag.select(size, 1), builder, measure) for flag, size in pairs]

    def variant(results: Expr, *, reduces_last: bool) -> Operand:
        def source(at: Position) -> Position:
            return [*(at[axis] + at[x.rank + axis] for axis in range(last)), at[-1 if reduces_last else last]]

        shape = (*kept, measured(results, builder, measure), *joined, x.shape[-1] if reduces_last else 1)
        inner = range(x.rank, 2 * x.rank)
        return _without(reduction(x.view(shape, source), inner), inner)

    across = variant(is_chosen[-1].cast(INT64), reduces_last=True)
    along = variant(is_chosen[-1].select(0, index_value(x.shape[-1])), reduces_last=False)
    result = concat(across, along, axis=last, builder=builder)
    if keepdims:
        return result
    return builder.reshape(result, without_axes(x.shape, is_chosen, len(axes), builder, measure))


def _first_extreme(kind: str, x: Operand, axis: int, *, from_last: int = 0) -> Operand:
    """The extreme is found first, and then its place. NaN counts as the extreme, as in NumPy."""
    extreme = fold(kind, x, [axis])
    size = x.shape[axis]
    narrow = np.dtype(np.int32) if isinstance(size, int) and size < 2**31 else INT64

    def place(at: Position) -> Expr:
        found = x.at(at).apply("eq", extreme.at(at)).apply("or", is_nan(x.at(at)))
        return found.select(index_value(at[axis]).cast(narrow), index_value(0 if from_last else size - 1).cast(narrow))

    return fold("max" if from_last else "min", x.builder.compute(x.shape, place), [axis])


def _position_of(kind: str, x: Operand, *, axis: int, keepdims: int, select_last_index: int = 0) -> Operand:
    axis = axis_in(axis, x.rank)
    x.builder.at_most(1, x.shape[axis])
    first = _first_extreme(kind, x, axis, from_last=select_last_index)
    result = replace(first.map(lambda v: v.cast(INT64)), limit=x.shape[axis])
    return result if keepdims else _without(result, [axis])


@lowering("Hardmax", since=13)
def hardmax(x: Operand, *, axis: int) -> Operand:
    axis = axis_in(axis, x.rank)
    first = _first_extreme("max", x, axis)
    return x.builder.compute(
        x.shape, lambda at: index_value(at[axis]).cast(first.dtype).apply("eq", first.at(at)).cast(x.dtype)
    )


@lowering("Hardmax")
def flat_hardmax(x: Operand, *, axis: int) -> Operand:
    axis = axis if axis == x.rank else axis_in(axis, x.rank)
    rows = x.builder.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))
    return x.builder.reshape(hardmax(rows, axis=1), x.shape)


def _register_families() -> None:
    for op_type, reduction in _REDUCTIONS.items():
        lowering(op_type)(partial(_reduce, reduction))
    for op_type, kind in {"ArgMax": "max", "ArgMin": "min"}.items():
        lowering(op_type)(partial(_position_of, kind))


_register_families()
