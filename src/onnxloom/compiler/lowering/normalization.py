"""Softmax and the normalisations. A variance is taken about the mean, so data far from the origin loses nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxloom.compiler.formulas import FLOAT32, Expr, product
from onnxloom.compiler.lowering.builder import Operand
from onnxloom.compiler.lowering.casts import cast_to, native_type, widened
from onnxloom.compiler.lowering.reduce import Axes, fold, mean, total
from onnxloom.compiler.lowering.registry import along, axis_in, expect, expect_float, expect_shape, lowering, pointwise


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


def _inverse_deviation(deviations: Operand, axes: Axes, epsilon: float) -> Operand:
    return mean(deviations.map(lambda v: v * v), axes).map(lambda variance: 1 / (variance + epsilon).apply("sqrt"))


def _standardised(x: Operand, axes: Axes, epsilon: float) -> tuple[Operand, Operand, Operand]:
    centre = mean(x, axes)
    inverse = _inverse_deviation(pointwise(Expr.__sub__, x, centre), axes, epsilon)
    return pointwise(lambda v, c, i: (v - c) * i, x, centre, inverse), centre, inverse


def _affine(x: Operand, scale: Operand, bias: Operand | None) -> Operand:
    y = pointwise(Expr.__mul__, x, scale)
    y = y if bias is None else pointwise(Expr.__add__, y, bias)
    expect_shape(y, x.shape, "scale or bias")
    return y


def _per_channel(x: Operand, parameters: Sequence[Operand]) -> list[Operand]:
    expect(x.rank >= 2, "its input has no channel axis")
    x.builder.equal(x.shape[1], *(size for parameter in parameters for size in parameter.shape))
    return [along(parameter, 1, x.rank) for parameter in parameters]


@lowering("LayerNormalization")
def layer_normalization(
    x: Operand, scale: Operand, bias: Operand | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Operand, ...]:
    y, *statistics = _standardised(widened(x), range(axis_in(axis, x.rank), x.rank), epsilon)
    y = cast_to(_affine(y, widened(scale), bias and widened(bias)), x.dtype)
    return y, *(cast_to(statistic, native_type(stash_type)) for statistic in statistics)


@lowering("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(x: Operand, scale: Operand, *, axis: int, epsilon: float) -> tuple[Operand, Operand]:
    x = widened(x)
    inverse = _inverse_deviation(x, range(axis_in(axis, x.rank), x.rank), epsilon)
    y = _affine(pointwise(Expr.__mul__, x, inverse), cast_to(scale, x.dtype), None)
    return cast_to(y, scale.dtype), cast_to(inverse, FLOAT32)


@lowering("BatchNormalization")
def batch_normalization(
    x: Operand,
    *parameters: Operand,
    epsilon: float,
    momentum: float,
    training_mode: int | None,
    is_test: int = 0,
    spatial: int = 1,
    n_outputs: int,
) -> tuple[Operand, ...]:
    expect_float(x)
    builder, data = x.builder, x
    if x.rank == 1 or not spatial:
        data = builder.reshape(x, (*x.shape[:1], product(x.shape[1:])))
    vectors = parameters if spatial else [builder.reshape(given, [product(given.shape)]) for given in parameters]
    scale, bias, *old = (cast_to(vector, x.dtype) for vector in _per_channel(data, vectors))
    centre, variance = old
    # Before opset 14, asking for the statistics is what selects training.
    is_training = (n_outputs > 1 and not is_test) if training_mode is None else training_mode
    if is_training:
        axes = [0, *range(2, data.rank)]
        centre = mean(data, axes)
        variance = mean(pointwise(Expr.__sub__, data, centre).map(lambda v: v * v), axes)
    scales = vectors[0].known.array
    variances = vectors[3].known.array
    if is_training or scales is None or variances is None or not scales.dtype == variances.dtype == x.dtype:
        gain = pointwise(lambda s, v: s / (v + epsilon).apply("sqrt"), scale, variance)
    else:
        with np.errstate(all="ignore"):
            gain = along(builder.constant(scales / np.sqrt(variances + epsilon)), 1, data.rank)
    y = _affine(pointwise(Expr.__sub__, data, centre), gain, bias)
    y = y if data is x else builder.reshape(y, x.shape)
    if n_outputs == 1:
        return (y,)
    running = [
        pointwise(lambda before, now: before * momentum + now * (1 - momentum), *pair)
        for pair in zip(old, (centre, variance), strict=True)
    ]
    like = parameters[2]
    return y, *(cast_to(builder.reshape(given, like.shape), like.dtype) for given in (*running, centre, variance))
