"""Reductions along axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, INT64, Expr, Position, index_value, product, reduced
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.elementwise import FLOAT64, is_nan
from onnxloom.compiler.lowering.registry import (
    Integers,
    axis_in,
    expect_float,
    expect_kind,
    integers_in,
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
    expect_float(x)
    count = index_value(product(x.shape[axis] for axis in axes))
    return total(x, axes).map(lambda v: v / count.cast(x.dtype))


def sum_of_squares(x: Operand, axes: Axes) -> Operand:
    return total(x.map(lambda v: v * v), axes)


def _then(op: str, reduction: Reduction, x: Operand, axes: Axes) -> Operand:
    expect_float(x)
    return reduction(x, axes).map(lambda v: v.apply(op))


def _log_sum_exp(x: Operand, axes: Axes) -> Operand:
    expect_float(x)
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
    "ReduceL2": partial(_then, "sqrt", sum_of_squares),
    "ReduceLogSum": partial(_then, "log", total),
    "ReduceLogSumExp": _log_sum_exp,
}


def _without(x: Operand, axes: Axes) -> Operand:
    return replace(x, axes=tuple(axis for number, axis in enumerate(x.axes) if number not in axes))


def _reduce(
    reduction: Reduction, x: Operand, axes: Integers = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Operand:
    listed = integers_in(axes) or (() if noop_with_empty_axes else range(x.rank))
    chosen = sorted({axis_in(axis, x.rank) for axis in listed})
    result = reduction(x, chosen)
    return result if keepdims else _without(result, chosen)


def _position_of(kind: str, x: Operand, *, axis: int, keepdims: int, select_last_index: int = 0) -> Operand:
    """The extreme is found first, and then its place. NaN counts as the extreme, as in NumPy."""
    axis = axis_in(axis, x.rank)
    x.builder.at_most(1, x.shape[axis])
    extreme, size = fold(kind, x, [axis]), x.shape[axis]
    narrow = np.dtype(np.int32) if isinstance(size, int) and size < 2**31 else INT64

    def place(at: Position) -> Expr:
        found = x.at(at).apply("eq", extreme.at(at)).apply("or", is_nan(x.at(at)))
        return found.select(
            index_value(at[axis]).cast(narrow), index_value(0 if select_last_index else size - 1).cast(narrow)
        )

    first = fold("max" if select_last_index else "min", x.builder.compute(x.shape, place), [axis])
    result = replace(first.map(lambda v: v.cast(INT64)), limit=size)
    return result if keepdims else _without(result, [axis])


def _register_families() -> None:
    for op_type, reduction in _REDUCTIONS.items():
        lowering(op_type)(partial(_reduce, reduction))
    for op_type, kind in {"ArgMax": "max", "ArgMin": "min"}.items():
        lowering(op_type)(partial(_position_of, kind))


_register_families()
