"""Softmax and the normalisations. A variance is taken about the mean, so data far from the origin loses nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.reduce import Axes, fold, mean, total
from onnxloom.compiler.lowering.registry import along, axis_in, expect, expect_float, lowering, pointwise


def _below_peak(x: Operand, peak: Operand) -> Operand:
    return pointwise(Expr.__sub__, x, peak)


def _softmax(x: Operand, axes: Axes) -> Operand:
    powers = _below_peak(x, fold("max_of_numbers", x, axes)).map(lambda v: v.apply("decay"))
    # Only an empty axis sums to 0. A product over it is 0, and must stay so when it is scaled.
    inverse = fold("add", powers, axes).map(lambda v: 1 / v.apply("eq", 0).select(1, v))
    return replace(pointwise(Expr.__mul__, powers, inverse), factors=(powers, inverse) if x.rank - 1 in axes else None)


def _log_softmax(x: Operand, axes: Axes) -> Operand:
    """The largest term is exactly 1. Leaving it out of the sum keeps log-probabilities near zero accurate."""
    below = _below_peak(x, fold("max_of_numbers", x, axes))
    others = total(below.map(lambda v: v.apply("eq", 0).select(0, v.apply("decay"))), axes)
    peaks = total(below.map(lambda v: v.apply("eq", 0).cast(x.dtype)), axes)
    logarithm = pointwise(lambda rest, count: (rest + (count - 1)).apply("log1p"), others, peaks)
    return pointwise(Expr.__sub__, below, logarithm)


def _over_axes(function: Callable[[Operand, Axes], Operand], x: Operand, *, axis: int, opset: int) -> Operand:
    expect_float(x)
    axis = axis_in(axis, x.rank)
    return function(x, [axis] if opset >= 13 else range(axis, x.rank))


lowering("Softmax")(partial(_over_axes, _softmax))
lowering("LogSoftmax")(partial(_over_axes, _log_softmax))


def _inverse_deviation(deviations: Operand, axes: Axes, epsilon: float) -> Operand:
    return mean(deviations.map(lambda v: v * v), axes).map(lambda variance: 1 / (variance + epsilon).apply("sqrt"))


def _standardised(x: Operand, axes: Axes, epsilon: float) -> tuple[Operand, Operand, Operand]:
    centre = mean(x, axes)
    inverse = _inverse_deviation(pointwise(Expr.__sub__, x, centre), axes, epsilon)
    return pointwise(lambda v, c, i: (v - c) * i, x, centre, inverse), centre, inverse


def _affine(x: Operand, scale: Operand, bias: Operand | None) -> Operand:
    y = pointwise(Expr.__mul__, x, scale)
    y = y if bias is None else pointwise(Expr.__add__, y, bias)
    expect(y.shape == x.shape, "its scale or bias is larger than its input")
    return y


def _per_channel(x: Operand, parameters: Sequence[Operand]) -> list[Operand]:
    expect(x.rank >= 2, "its input has no channel axis")
    x.builder.equal(x.shape[1], *(size for parameter in parameters for size in parameter.shape))
    return [along(parameter, 1, x.rank) for parameter in parameters]


@lowering("LayerNormalization")
def layer_normalization(
    x: Operand, scale: Operand, bias: Operand | None = None, *, axis: int, epsilon: float
) -> tuple[Operand, ...]:
    y, *statistics = _standardised(x, range(axis_in(axis, x.rank), x.rank), epsilon)
    return _affine(y, scale, bias), *(statistic.map(lambda v: v.cast(FLOAT32)) for statistic in statistics)


@lowering("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(x: Operand, scale: Operand, *, axis: int, epsilon: float) -> Operand:
    inverse = _inverse_deviation(x, range(axis_in(axis, x.rank), x.rank), epsilon)
    return _affine(pointwise(Expr.__mul__, x, inverse), scale, None)


@lowering("BatchNormalization", since=7)
def batch_normalization(
    x: Operand, *parameters: Operand, epsilon: float, training_mode: int | None, spatial: int = 1, n_outputs: int
) -> Operand:
    expect_float(x)
    expect(spatial, "it has statistics for each position")
    expect(not training_mode and n_outputs == 1, "it is in training mode")
    scale, bias, centre, variance = _per_channel(x, parameters)
    scales, variances = parameters[0].known.array, parameters[3].known.array
    if scales is None or variances is None or scales.dtype != variances.dtype:
        gain = pointwise(lambda s, v: s / (v + epsilon).apply("sqrt"), scale, variance)
    else:
        with np.errstate(all="ignore"):
            gain = along(x.builder.constant(scales / np.sqrt(variances + epsilon)), 1, x.rank)
    return _affine(pointwise(Expr.__sub__, x, centre), gain, bias)
