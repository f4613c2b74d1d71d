"""The normalisations, each restated as means and arithmetic."""

from collections.abc import Iterable, Sequence

from onnxloom.gradients.registry import Gradients, expansion
from onnxloom.gradients.values import Var, nonzero
from onnxloom.graph.element_types import dtype_of


def _moments(x: Var, axes: Iterable[int]) -> tuple[Var, Var, Var]:
    """The deviations from the mean, the mean and the variance."""
    axes = list(axes)
    mean = x.reduce("ReduceMean", axes, keep=True)
    deviations = x - mean
    return deviations, mean, (deviations * deviations).reduce("ReduceMean", axes, keep=True)


def _standardised(x: Var, axes: Iterable[int], epsilon: float) -> tuple[Var, Var, Var]:
    """Values of zero mean and unit variance, the mean and the inverse of the standard deviation."""
    deviations, mean, variance = _moments(x.widened(), axes)
    inverse = 1 / (variance + epsilon).op("Sqrt")
    return (deviations * inverse).cast_like(x), mean, inverse


def _trailing_axes(x: Var, axis: int) -> range:
    return range(axis, 0 if axis < 0 else x.rank)


def _per_channel(values: Var, x: Var) -> Var:
    return values.cast_like(x).unsqueeze(*range(1, x.rank - 1))


@expansion("BatchNormalization")
def batch_normalization(
    x: Var, scale: Var, bias: Var, mean: Var, variance: Var, *, epsilon: float, momentum: float, training_mode: int
) -> Gradients:
    wide, running = x.widened(), []
    if training_mode:
        deviations, *batch = _moments(wide, (axis for axis in range(x.rank) if axis != 1))
        pairs = zip((mean, variance), batch, strict=True)
        running = [old * momentum + new.reshape_like(old).cast_like(old) * (1 - momentum) for old, new in pairs]
        spread = batch[1]
    else:
        deviations, spread = wide - _per_channel(mean, wide), _per_channel(variance, wide)
    gain = _per_channel(scale, wide) / (spread + epsilon).op("Sqrt")
    return (deviations * gain + _per_channel(bias, wide)).cast_like(x), *running


@expansion("InstanceNormalization")
def instance_normalization(x: Var, scale: Var, bias: Var, *, epsilon: float) -> Var:
    return _standardised(x, range(2, x.rank), epsilon)[0] * _per_channel(scale, x) + _per_channel(bias, x)


@expansion("GroupNormalization")
def group_normalization(x: Var, scale: Var, bias: Var, *, epsilon: float, num_groups: int) -> Var:
    groups = x.reshape(0, num_groups, x.sizes(range(1, x.rank)).reduce("ReduceProd", keep=True) / num_groups)
    return _standardised(groups, [2], epsilon)[0].reshape_like(x) * _per_channel(scale, x) + _per_channel(bias, x)


@expansion("LayerNormalization")
def layer_normalization(
    x: Var, scale: Var, bias: Var | None = None, *, axis: int, epsilon: float, stash_type: int
) -> Gradients:
    y, *statistics = _standardised(x, _trailing_axes(x, axis), epsilon)
    y = (y * scale).shaped_as(x)
    return (y + bias).shaped_as(x) if bias else y, *(value.cast(dtype_of(stash_type)) for value in statistics)


@expansion("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(x: Var, scale: Var, *, axis: int, epsilon: float) -> tuple[Var, Var]:
    wide = x.widened()
    power = (wide * wide).reduce("ReduceMean", _trailing_axes(x, axis), keep=True)
    inverse = 1 / (power + epsilon).op("Sqrt")
    return (wide * inverse).cast_like(scale) * scale, inverse.cast("float32")


@expansion("MeanVarianceNormalization")
def mean_variance_normalization(x: Var, *, axes: Sequence[int], epsilon: float = 1e-9) -> Var:
    deviations, _, variance = _moments(x.widened(), axes or range(x.rank))
    return (deviations / (variance.op("Sqrt") + epsilon)).cast_like(x)


@expansion("LpNormalization")
def lp_normalization(x: Var, *, axis: int, p: int) -> Var:
    return x / nonzero(x.reduce("ReduceL1" if p == 1 else "ReduceL2", [axis], keep=True))


@expansion("LRN")
def local_response_normalization(x: Var, *, alpha: float, beta: float, bias: float, size: int) -> Var:
    squares = x * x
    shifted = [squares.pad([-shift, shift], [1]) for shift in range(-((size - 1) // 2), size // 2 + 1)]
    return x / (shifted[0].op("Sum", *shifted[1:]).shaped_as(x) * (alpha / size) + bias).op("Pow", beta)
