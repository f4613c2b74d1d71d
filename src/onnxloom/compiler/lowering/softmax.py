"""Softmax and LogSoftmax."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from onnxloom.compiler.formulas import Expr
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.reduce import Axes, fold, total
from onnxloom.compiler.lowering.registry import axis_in, expect_float, lowering, pointwise


def _below_peak(x: Operand, peak: Operand) -> Operand:
    return pointwise(Expr.__sub__, x, peak)


def softmax(x: Operand, axes: Axes) -> Operand:
    powers = _below_peak(x, fold("max_of_numbers", x, axes)).map(lambda v: v.apply("exp_nonpositive"))
    # Only an empty axis sums to 0. A product over it is 0, and must stay so when it is scaled.
    inverse = fold("add", powers, axes).map(lambda v: 1 / v.apply("eq", 0).select(1, v))
    return replace(pointwise(Expr.__mul__, powers, inverse), factors=(powers, inverse) if x.rank - 1 in axes else None)


def _log_softmax(x: Operand, axes: Axes) -> Operand:
    """The largest term is exactly 1. Leaving it out of the sum keeps log-probabilities near zero accurate."""
    below = _below_peak(x, fold("max_of_numbers", x, axes))
    others = total(below.map(lambda v: v.apply("eq", 0).select(0, v.apply("exp_nonpositive"))), axes)
    peaks = total(below.map(lambda v: v.apply("eq", 0).cast(x.dtype)), axes)
    logarithm = pointwise(lambda rest, count: (rest + (count - 1)).apply("log1p"), others, peaks)
    return pointwise(Expr.__sub__, below, logarithm)


def _over_axes(function: Callable[[Operand, Axes], Operand], x: Operand, *, axis: int, opset: int) -> Operand:
    expect_float(x)
    axis = axis if axis == x.rank and opset < 13 else axis_in(axis, x.rank)
    return function(x, [axis] if opset >= 13 else range(axis, x.rank))


lowering("Softmax")(partial(_over_axes, softmax))
lowering("LogSoftmax")(partial(_over_axes, _log_softmax))
