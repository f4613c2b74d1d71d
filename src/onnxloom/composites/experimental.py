"""The operators that ONNX called experimental and then dropped. Older Core ML and CNTK exports have them."""

from collections.abc import Sequence

import numpy as np

from onnxloom.composites.activations import affine, scaled_tanh
from onnxloom.composites.normalization import mean_variance_normalization
from onnxloom.composites.registry import composite
from onnxloom.composites.values import Var

composite("Affine")(affine)
composite("ScaledTanh")(scaled_tanh)


@composite("ParametricSoftplus")
def parametric_softplus(x: Var, *, alpha: float, beta: float) -> Var:
    return (x * beta).op("Softplus") * alpha


@composite("Scale")
def scaled(x: Var, *, scale: float) -> Var:
    return x * scale


@composite("ImageScaler")
def image_scaler(x: Var, *, scale: float, bias: Sequence[float] = ()) -> Var:
    return x * scale + (x.tape.constant(bias, np.float32).cast_like(x).reshape(x.sizes([1]), 1, 1) if bias else 0)


@composite("Crop")
def crop(x: Var, *, border: Sequence[int] = (), scale: Sequence[int] = ()) -> Var:
    """`scale` is the height and width to keep, in place of the right and bottom borders."""
    if x.rank != 4 or len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ValueError("it needs an input of rank 4, four borders, and a height and a width or neither")
    left, top, right, bottom = border
    kept = x.like(scale) if scale else x.sizes([2, 3]) - [top + bottom, left + right]
    # A slice would stop at the image's edge, and the Reshape refuses that.
    return x.op("Slice", [top, left], kept + x.like([top, left]), [2, 3]).reshape(0, 0, kept)


@composite("DynamicSlice")
def dynamic_slice(x: Var, starts: Var, ends: Var, axes: Var | None = None) -> Var:
    return x.op("Slice", starts, ends, axes)


@composite("MeanVarianceNormalization")
def early_normalization(x: Var, *, across_channels: int, normalize_variance: int) -> Var:
    axes = early_normalization_axes(across_channels)
    return mean_variance_normalization(x, axes=axes) if normalize_variance else x - x.reduce("ReduceMean", axes, True)


def early_normalization_axes(across_channels: int) -> list[int]:
    return [0, 1, 2, 3] if across_channels else [0, 2, 3]
