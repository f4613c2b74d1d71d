"""The normalisations. A variance is taken about the mean, so data far from the origin loses nothing."""

from collections.abc import Iterable, Sequence

from onnxloom.composites.registry import Outputs, composite
from onnxloom.composites.values import Var, arange, nonzero, where, zeros_like
from onnxloom.graph.element_types import dtype_of
from onnxloom.graph.model import MICROSOFT

# Past this many terms, a window over channels is not written out.
_MOST_SHIFTS = 64


def _moments(x: Var, axes: Iterable[int]) -> tuple[Var, Var, Var]:
    """The deviations from the mean, the mean and the variance."""
    axes = list(axes)
    mean = x.reduce("ReduceMean", axes, keep=True)
    deviations = x - mean
    return deviations, mean, (deviations * deviations).reduce("ReduceMean", axes, keep=True)


def standardised(x: Var, axes: Iterable[int], epsilon: float) -> tuple[Var, Var, Var]:
    """Values of zero mean and unit variance, the mean and the inverse of the standard deviation."""
    _, mean, variance = _moments(wide := x.widened(), axes)
    inverse = 1 / (variance + epsilon).op("Sqrt")
    # Subtracting again is cheaper than storing the deviations.
    return ((wide - mean) * inverse).cast_like(x), mean, inverse


def trailing_axes(x: Var, axis: int) -> range:
    return range(axis, 0 if axis < 0 else x.rank)


def _per_channel(values: Var, x: Var) -> Var:
    return values.cast_like(x).unsqueeze(*range(1, x.rank - 1))


@composite("BatchNormalization")
def batch_normalization(
    x: Var,
    *parameters: Var,
    epsilon: float,
    momentum: float,
    training_mode: int | None,
    is_test: int = 0,
    spatial: int = 1,
    n_outputs: int,
) -> Outputs:
    # Unless it is `spatial`, each position is a channel of its own.
    data = x.widened() if spatial else x.widened().op("Flatten")
    scale, bias, *stored = (_per_channel(given if spatial else given.reshape(-1), data) for given in parameters)
    # Before opset 14, asking for the statistics is what selects training.
    is_training = n_outputs > 1 and not is_test if training_mode is None else training_mode
    if is_training:
        _, mean, variance = _moments(data, (axis for axis in range(data.rank) if axis != 1))
    else:
        mean, variance = stored
    y = ((data - mean) * (scale / (variance + epsilon).op("Sqrt")) + bias).reshape_like(x).cast_like(x)
    if n_outputs == 1:
        return (y,)
    running = [old * momentum + new * (1 - momentum) for old, new in zip(stored, (mean, variance), strict=True)]
    statistics = (*running, mean, variance)[: n_outputs - 1]
    return y, *(value.reshape_like(parameters[2]).cast_like(parameters[2]) for value in statistics)


@composite("InstanceNormalization")
def instance_normalization(x: Var, scale: Var, bias: Var, *, epsilon: float) -> Var:
    return standardised(x, range(2, x.rank), epsilon)[0] * _per_channel(scale, x) + _per_channel(bias, x)


@composite("GroupNormalization", since=21)
def group_normalization(x: Var, scale: Var, bias: Var, *, epsilon: float, num_groups: int) -> Var:
    if x.rank < 2 or num_groups < 1:
        raise ValueError(f"the channels do not divide into {num_groups} groups")
    groups = x.unsqueeze(2).reshape(0, num_groups, x.sizes([1]) / num_groups, *[0] * (x.rank - 2))
    y = standardised(groups, range(2, groups.rank), epsilon)[0].reshape_like(x)
    return y * _per_channel(scale, x) + _per_channel(bias, x)


@composite("LayerNormalization")
def layer_normalization(
    x: Var, scale: Var, bias: Var | None = None, *, axis: int, epsilon: float, stash_type: int
) -> Outputs:
    y, *statistics = standardised(x.widened(), trailing_axes(x, axis), epsilon)
    y = (y * scale.widened()).shaped_as(x)
    if bias:
        y = (y + bias.widened()).shaped_as(x)
    return y.cast_like(x), *(value.cast(dtype_of(stash_type)) for value in statistics)


@composite("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(x: Var, scale: Var, *, axis: int, epsilon: float) -> tuple[Var, Var]:
    wide = x.widened()
    power = (wide * wide).reduce("ReduceMean", trailing_axes(x, axis), keep=True)
    inverse = 1 / (power + epsilon).op("Sqrt")
    return (wide * inverse * scale.cast_like(wide)).cast_like(scale), inverse.cast("float32")


@composite("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Var, skip: Var, scale: Var, offset: Var | None = None, bias: Var | None = None, *, epsilon: float
) -> Outputs:
    summed = _skip_sum(x, skip, bias)
    y, *statistics = summed.multi_op(
        "LayerNormalization", 3, scale.widened(), offset and offset.widened(), epsilon=epsilon
    )
    return y.cast_like(x), *statistics, summed.cast_like(x)


@composite("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(x: Var, skip: Var, scale: Var, bias: Var | None = None, *, epsilon: float) -> Outputs:
    summed = _skip_sum(x, skip, bias)
    y, inverse = rms_normalization(summed, scale, axis=-1, epsilon=epsilon)
    return y, zeros_like(inverse), inverse, summed.cast_like(x)


def _skip_sum(x: Var, skip: Var, bias: Var | None) -> Var:
    return (x.widened() + skip.widened() + (bias.widened() if bias else 0)).shaped_as(x)


@composite("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Var, *, axes: Sequence[int], epsilon: float = 1e-9) -> Var:
    deviations, _, variance = _moments(x.widened(), axes or range(x.rank))
    return (deviations / (variance.op("Sqrt") + epsilon)).cast_like(x)


@composite("LpNormalization")
def lp_normalization(x: Var, *, axis: int, p: int) -> Var:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    return x / nonzero(x.reduce(f"ReduceL{p}", [axis], keep=True))


def _shifted_sums(x: Var, before: int, after: int) -> Var:
    """Of each channel and its neighbours, with a node for each."""
    padded = x.pad([before, after], [1])
    first, *others = (padded.op("Slice", [shift], x.sizes([1]) + shift, [1]) for shift in range(before + after + 1))
    return first.op("Sum", *others)


def _masked_sums(x: Var, before: int, after: int) -> Var:
    """The same from all pairs of channels, which takes no more for a wider window."""
    channels = arange(x.size(1))
    ahead = channels - channels.unsqueeze(1)
    is_near = (ahead > -before - 1).op("And", ahead < after + 1).reshape(0, 0, *[1] * (x.rank - 2))
    return where(is_near, x.unsqueeze(1), 0).sum([2])


@composite("LRN")
def local_response_normalization(x: Var, *, alpha: float, beta: float, bias: float, size: int) -> Var:
    if size < 1 or x.rank < 2:
        raise ValueError(f"it needs a channel axis and a positive size, and has size {size}")
    before, after = (size - 1) // 2, size // 2
    if isinstance(channels := x.shape[1], int):
        before, after = min(before, channels), min(after, channels)
    sums = (_shifted_sums if before + after < _MOST_SHIFTS else _masked_sums)(x * x, before, after)
    return x / (sums.shaped_as(x) * (alpha / size) + bias).op("Pow", beta)
