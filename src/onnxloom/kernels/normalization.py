"""Normalisation over a batch, an instance, a layer, a group or neighbouring channels."""

import math

import numpy as np

from onnxloom.graph.element_types import dtype_of
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widen, widened
from onnxloom.opset.axes import positive_axes, positive_axis
from onnxloom.values import Tensor


def _mean(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The deviations from the mean, the mean and the variance."""
    mean = _mean(x, axes)
    deviations = x - mean
    return deviations, mean, _mean(deviations * deviations, axes)


def _standardised(x: Tensor, axes: tuple[int, ...], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """A new array of zero mean and unit variance, the mean and the inverse of the standard deviation."""
    y, mean, variance = _moments(x, axes)
    inverse = 1 / np.sqrt(variance + epsilon)
    y *= inverse
    return y, mean, inverse


def _trailing_axes(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(range(positive_axis(axis, rank), rank))


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel of `x`, shaped to broadcast against it."""
    channels = x.shape[1] if x.ndim > 1 else 1
    if values.shape != (channels,):
        raise ValueError(f"{channels} channels need as many parameters, not a tensor of shape {list(values.shape)}")
    return values.reshape((channels,) + (1,) * (x.ndim - 2))


@kernel("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int | None,
    is_test: int = 0,
    spatial: int = 1,
    n_outputs: int,
) -> Tensor | tuple[Tensor, ...]:
    # Before opset 14, asking for the statistics is what selects training.
    training = n_outputs > 1 and not is_test if training_mode is None else training_mode
    data = widen(x) if spatial else widen(x).reshape(len(x), math.prod(x.shape[1:]))
    gain, offset, old_mean, old_variance = (
        per_channel(widen(values if spatial else values.ravel()), data) for values in (scale, bias, mean, variance)
    )
    if training:
        y, batch_mean, batch_variance = _moments(data, tuple(axis for axis in range(data.ndim) if axis != 1))
    else:
        y, batch_mean, batch_variance = data - old_mean, old_mean, old_variance
    y *= gain / np.sqrt(batch_variance + epsilon)
    y += offset
    y = y.reshape(x.shape).astype(x.dtype, copy=False)
    if n_outputs == 1:
        return y
    running_mean = old_mean * momentum + batch_mean * (1 - momentum)
    running_variance = old_variance * momentum + batch_variance * (1 - momentum)
    statistics = running_mean, running_variance, batch_mean, batch_variance
    return y, *(values.reshape(mean.shape).astype(mean.dtype) for values in statistics)


@kernel("InstanceNormalization")
@widened
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    y, _, _ = _standardised(x, tuple(range(2, x.ndim)), epsilon)
    y *= per_channel(scale, x)
    y += per_channel(bias, x)
    return y


@kernel("GroupNormalization")
@widened
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, opset: int
) -> Tensor:
    if x.ndim < 2 or num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"the channels do not divide into {num_groups} groups")
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    y = _standardised(groups, (2,), epsilon)[0].reshape(x.shape)
    if opset < 21:  # The parameters were one to a group.
        scale, bias = (np.repeat(values, x.shape[1] // num_groups) for values in (scale, bias))
    y *= per_channel(scale, x)
    y += per_channel(bias, x)
    return y


@kernel("LayerNormalization")
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, inverse = _standardised(widen(x), _trailing_axes(axis, x.ndim), epsilon)
    y *= widen(scale)
    if bias is not None:
        y += widen(bias)
    stash = dtype_of(stash_type)
    return y.astype(x.dtype, copy=False), mean.astype(stash, copy=False), inverse.astype(stash, copy=False)


@kernel("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result, and the inverse of the root mean square, which only onnxruntime's operator gives."""
    x = widen(x)
    inverse = 1 / np.sqrt(_mean(x * x, _trailing_axes(axis, x.ndim)) + epsilon)
    y = x * inverse
    y *= widen(scale)
    return y.astype(scale.dtype, copy=False), inverse.astype(np.float32, copy=False)


@kernel("MeanVarianceNormalization", since=9)
@widened
def mean_variance_normalization(x: Tensor, *, axes: tuple[int, ...], epsilon: float = 1e-9) -> Tensor:
    deviations, _, variance = _moments(x, positive_axes(axes or range(x.ndim), x.ndim))
    return deviations / (np.sqrt(variance) + epsilon)


@kernel("LpNormalization")
@widened
def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    axis = positive_axis(axis, x.ndim)
    norm = np.abs(x).sum(axis, keepdims=True) if p == 1 else np.sqrt((x * x).sum(axis, keepdims=True))
    return np.where(norm == 0, 0, x / norm)


@kernel("LRN")
@widened
def local_response_normalization(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    if size < 1 or x.ndim < 2:
        raise ValueError(f"it needs a channel axis and a positive size, and has size {size}")
    squares = x * x
    sums = squares.copy()
    for distance in range(1, min(size // 2 + 1, x.shape[1])):
        sums[:, :-distance] += squares[:, distance:]
        if distance <= (size - 1) // 2:
            sums[:, distance:] += squares[:, :-distance]
    return x / (bias + alpha / size * sums) ** beta
