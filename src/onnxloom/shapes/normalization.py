"""Normalisations, which keep the shape of their input."""

import numpy as np

from onnxloom.graph.element_types import dtype_of
from onnxloom.opset.axes import positive_axes, positive_axis
from onnxloom.shapes.context import Context
from onnxloom.shapes.layout import channels_first, require_shape
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("BatchNormalization", "InstanceNormalization")
def by_channel(x: ShapeResult, *parameters: ShapeResult, spatial: int = 1, context: Context) -> tuple[ShapeResult, ...]:
    if spatial and x.shape is not None:
        for parameter in parameters:
            require_shape(context, parameter, x.shape[1] if x.rank > 1 else 1)
    # In training, the statistics are like the mean that was given.
    return x, *parameters[2:3] * 4


@rule("GroupNormalization")
def group_normalization(
    x: ShapeResult, scale: ShapeResult, bias: ShapeResult, *, num_groups: int, opset: int, context: Context
) -> ShapeResult:
    _, channels, _ = channels_first(x)
    context.divisible(channels, num_groups)
    if opset >= 21:
        require_shape(context, scale, channels)
        require_shape(context, bias, channels)
    return x


def _statistic(x: ShapeResult, parameters: tuple[ShapeResult | None, ...], axis: int, context: Context) -> ShapeResult:
    """One value for each slice that is normalised."""
    if x.shape is None:
        return x
    for parameter in parameters:
        if parameter and parameter.shape is not None:
            context.broadcast_to(parameter.shape, x.shape)
    kept = x.shape[: positive_axis(axis, x.rank)]
    return x.like(kept + (1,) * (x.rank - len(kept)))


@rule("LayerNormalization")
def layer_normalization(
    x: ShapeResult, *parameters: ShapeResult | None, axis: int, stash_type: int, context: Context
) -> tuple[ShapeResult, ...]:
    statistic = _statistic(x, parameters, axis, context).astype(dtype_of(stash_type))
    return x, statistic, statistic


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(x: ShapeResult, scale: ShapeResult, *, axis: int, context: Context) -> tuple[ShapeResult, ...]:
    return x.astype(scale.dtype), _statistic(x, (scale,), axis, context).astype(np.float32)


@rule("LpNormalization", "MeanVarianceNormalization", "LRN")
def along_axes(x: ShapeResult, *, axis: int = 1, axes: tuple[int, ...] | None) -> ShapeResult:
    positive_axes((axis,) if axes is None else axes, x.rank)
    return x
