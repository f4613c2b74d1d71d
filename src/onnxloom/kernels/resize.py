"""Resize and Upsample, one axis at a time."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from onnxloom.kernels.interpolation import cubic_weight
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widen
from onnxloom.limits import check_tensor_size
from onnxloom.opset.axes import positive_axes
from onnxloom.opset.resizing import TIE_RESOLUTION, common_ratio, rounded_size, scaled_size
from onnxloom.values import STRING, DType, Tensor

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CROP = "tf_crop_and_resize"


class Stretch(NamedTuple):
    """What happens to one axis. The scale is a Fraction where it comes from sizes."""

    axis: int
    old: int
    new: int
    scale: Fraction | float
    start: float = 0.0
    end: float = 1.0

    def positions(self, transformation: str, nearest: bool) -> Tensor:
        """Where each output element lies on the input's axis."""
        index, last = np.arange(self.new, dtype=np.float64), self.old - 1
        match transformation:
            case "asymmetric":
                return self._unscaled(index, nearest)
            case "tf_half_pixel_for_nn":
                return self._unscaled(index + 0.5, nearest)
            case "half_pixel":
                return self._unscaled(index + 0.5, nearest) - 0.5
            case "pytorch_half_pixel":
                return self._unscaled(index + 0.5, nearest) - 0.5 if self.new > 1 else index
            case "half_pixel_symmetric":
                return (index + 0.5 - self.new / 2) / float(self.scale) + last / 2
            case "align_corners":
                return index * last / max(self.new - 1, 1)
            case "tf_crop_and_resize" if self.new > 1:
                return self.start * last + index * (self.end - self.start) * last / (self.new - 1)
            case "tf_crop_and_resize":
                return index + (self.start + self.end) * last / 2
        raise ValueError(f"{transformation!r} is not a value of coordinate_transformation_mode")

    def _unscaled(self, index: Tensor, nearest: bool) -> Tensor:
        if isinstance(self.scale, Fraction):
            return index * self.scale.denominator / self.scale.numerator
        # Rounding to float32 undoes the scale's own rounding, which would tip a tie: 1 / float32(1/3) is 3.
        return (index / self.scale).astype(np.float32).astype(np.float64) if nearest else index / self.scale


def _stretches(
    x: Tensor, roi: Tensor | None, scales: Tensor | None, sizes: Tensor | None, axes: Sequence[int], policy: str
) -> list[Stretch]:
    axes = positive_axes(axes or range(x.ndim), x.ndim)
    given = [values.tolist() for values in (scales, sizes) if values is not None and values.size]
    if len(given) != 1 or np.shape(given[0]) != (len(axes),):
        raise ValueError(f"it needs either scales or sizes, with one value for each of {len(axes)} axes")
    bounds = [0.0] * len(axes) + [1.0] * len(axes) if roi is None or not roi.size else roi.tolist()
    if len(bounds) != 2 * len(axes):
        raise ValueError(f"roi needs {2 * len(axes)} values")
    starts, ends = bounds[: len(axes)], bounds[len(axes) :]
    old, new = [x.shape[axis] for axis in axes], given[0]
    if sizes is None or not sizes.size:
        factors = given[0]
        new = [scaled_size(size, factor) for size, factor in zip(old, factors, strict=True)]
    elif policy == "stretch":
        factors = [Fraction(after, before or 1) for before, after in zip(old, new, strict=True)]
    else:
        factors = [common_ratio(old, new, policy)] * len(axes)
        new = [rounded_size(size, factors[0]) for size in old]
    return list(map(Stretch, axes, old, new, factors, starts, ends))


@kernel("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    nearest_mode: str,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0.0,
    **filtering: Any,
) -> Tensor:
    if mode not in ("nearest", "linear", "cubic") or nearest_mode not in _ROUNDINGS:
        raise ValueError(f"the modes {mode!r} and {nearest_mode!r} are not both known")
    cropping = coordinate_transformation_mode == _CROP
    stretches = _stretches(x, roi if cropping else None, scales, sizes, axes, keep_aspect_ratio_policy)
    shape = check_tensor_size((dict(enumerate(x.shape)) | {s.axis: s.new for s in stretches}).values(), x.dtype)
    if 0 in shape:
        return np.empty_like(x, shape=shape)
    if not x.size:
        raise ValueError(f"an empty tensor cannot be resized to {list(shape)}")
    y = x if mode == "nearest" else _interpolable(x)
    outside = []
    # Shrinking first leaves less work for the other axes.
    for stretch in sorted(stretches, key=lambda stretch: stretch.scale):
        if (stretch.scale, stretch.start, stretch.end) == (1, 0, 1):
            continue
        positions = stretch.positions(coordinate_transformation_mode, mode == "nearest")
        if cropping:
            rounded = positions.astype(np.float32)
            outside.append((slice(None),) * stretch.axis + ((rounded < 0) | (rounded > stretch.old - 1),))
            positions = np.clip(positions, 0, stretch.old - 1)
        if mode == "nearest":
            y = y.take(np.clip(_ROUNDINGS[nearest_mode](positions), 0, stretch.old - 1).astype(np.intp), stretch.axis)
        else:
            y = _weighted_sum(y, stretch.axis, *_filter_taps(stretch, positions, mode, **filtering))
    for region in outside:
        y[region] = "" if y.dtype == STRING else extrapolation_value
    return _restored(y, x.dtype)


def _interpolable(x: Tensor) -> Tensor:
    if x.dtype == STRING:
        raise ValueError("strings can only be resized with the mode 'nearest'")
    return x.astype(np.float64) if x.dtype.kind in "iub" else widen(x)


def _restored(y: Tensor, dtype: DType) -> Tensor:
    if dtype.kind in "iub" and y.dtype != dtype:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        whole = np.rint(np.rint(y * TIE_RESOLUTION) / TIE_RESOLUTION)
        y = np.clip(whole, low, high if float(high) == high else math.nextafter(high, 0))
    return y.astype(dtype, copy=False)


def _filter_taps(
    stretch: Stretch,
    positions: Tensor,
    mode: str,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
) -> tuple[Tensor, Tensor]:
    """Indices and weights, both of shape (taps, outputs)."""
    sharpness = min(float(stretch.scale), 1.0) if antialias else 1.0
    radius = math.ceil((1 if mode == "linear" else 2) / sharpness)
    indices = np.floor(positions).astype(np.intp) + np.arange(1 - radius, radius + 1)[:, None]
    distances = np.abs(indices - positions) * sharpness
    weights = np.maximum(1 - distances, 0) if mode == "linear" else cubic_weight(distances, cubic_coeff_a)
    if exclude_outside:
        weights[(indices < 0) | (indices >= stretch.old)] = 0
    # A tap of no weight reads the nearest pixel, so that it cannot bring in a NaN from further off.
    indices = np.where(weights == 0, np.rint(positions).astype(np.intp), indices)
    return np.clip(indices, 0, stretch.old - 1), weights / weights.sum(0)


def _weighted_sum(x: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    weights = np.asarray(weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1)), x.dtype, like=x)
    total = x.take(indices[0], axis)
    total *= weights[0]
    for index, weight in zip(indices[1:], weights[1:], strict=True):
        term = x.take(index, axis)
        term *= weight
        total += term
    return total


@kernel("Resize")
@kernel("Upsample", since=7)
def upsample(x: Tensor, scales: Tensor | Sequence[float], *, mode: str) -> Tensor:
    """The early form has no choice of coordinates. Its 'nearest' rounds down when it enlarges, and up otherwise."""
    factors = np.asarray(scales, np.float32)
    settings = {"coordinate_transformation_mode": "asymmetric", "mode": "linear" if mode == "bilinear" else mode}
    smaller = resize(x, None, np.minimum(factors, 1), nearest_mode="ceil", **settings)  # type: ignore[arg-type]
    return resize(smaller, None, np.maximum(factors, 1), nearest_mode="floor", **settings)  # type: ignore[arg-type]


@kernel("Upsample")
def upsample_image(x: Tensor, *, height_scale: float, width_scale: float, mode: str) -> Tensor:
    return upsample(x, (1, 1, height_scale, width_scale), mode=mode)
