"""Operators that scale, fill in, pick and join numeric features."""

import math
from typing import Any

import numpy as np

from onnxloom.graph.model import ML, Node
from onnxloom.kernels.registry import Kernel, kernel, kernel_factory
from onnxloom.limits import check_tensor_size
from onnxloom.opset.ml_attributes import (
    FLOAT32,
    INT64,
    as_rows,
    check_lengths,
    read_choice,
    read_list,
    score_dtype,
    working_dtype,
)
from onnxloom.opset.schemas import attribute_value
from onnxloom.values import DType, Tensor

NORMS = ("MAX", "L1", "L2")


def per_feature(values: Tensor) -> Tensor:
    """A list with an entry for each feature, or a scalar if one entry serves them all."""
    return values.reshape(()) if values.size == 1 else values


def decode_scaler(node: Node) -> tuple[Tensor, Tensor]:
    """The offset and the scale."""
    offset, scale = read_list(node, "offset", FLOAT32), read_list(node, "scale", FLOAT32)
    if min(offset.size, scale.size) > 1:
        check_lengths(offset=offset, scale=scale)
    offset = offset if offset.size else np.zeros(1, FLOAT32)
    return per_feature(offset), per_feature(scale if scale.size else np.ones(1, FLOAT32))


def decode_imputer(node: Node) -> tuple[Any, Tensor]:
    """The value to replace, and its replacements."""
    floats, integers = read_list(node, "imputed_value_floats", FLOAT32), read_list(node, "imputed_value_int64s", INT64)
    if bool(floats.size) == bool(integers.size):
        raise ValueError("it needs exactly one of imputed_value_floats and imputed_value_int64s")
    if floats.size:
        return attribute_value(node, "replaced_value_float"), per_feature(floats)
    return attribute_value(node, "replaced_value_int64"), per_feature(integers)


def decode_widths(node: Node) -> list[int]:
    """How many columns a FeatureVectorizer takes from each input."""
    widths = read_list(node, "inputdimensions", INT64)
    check_lengths(inputdimensions=widths, **{"the list of inputs": node.inputs})
    if (widths < 0).any():
        raise ValueError("inputdimensions holds a negative size")
    return widths.tolist()


def _check_features(x: Tensor, name: str, values: Tensor) -> None:
    if values.ndim and x.shape[-1:] != values.shape:
        raise ValueError(f"it has {name} for {values.size} features, and the input has another number of columns")


@kernel_factory("Scaler", domain=ML)
def scaler(*, node: Node) -> Kernel:
    offset, scale = decode_scaler(node)

    def run(x: Tensor) -> Tensor:
        _check_features(x, "an offset", offset)
        _check_features(x, "a scale", scale)
        scaled = (x.astype(working_dtype(node, x.dtype), copy=False) - offset) * scale
        return scaled.astype(score_dtype(node), copy=False)

    return run


@kernel_factory("Normalizer", domain=ML)
def normalizer(*, node: Node) -> Kernel:
    norm = read_choice(node, "norm", NORMS)

    def run(x: Tensor) -> Tensor:
        rows = as_rows(x).astype(working_dtype(node, x.dtype), copy=False)
        if norm == "MAX":
            size = rows.max(axis=1, keepdims=True, initial=-np.inf)
        elif norm == "L1":
            size = np.abs(rows).sum(axis=1, keepdims=True)
        else:
            size = np.sqrt(np.square(rows).sum(axis=1, keepdims=True))
        return (rows / np.where(size == 0, 1, size)).astype(score_dtype(node), copy=False).reshape(x.shape)

    return run


@kernel("Binarizer", domain=ML)
def binarizer(x: Tensor, *, threshold: float) -> Tensor:
    return (x > threshold).astype(x.dtype)


@kernel_factory("Imputer", domain=ML)
def imputer(*, node: Node) -> Kernel:
    replaced, imputed = decode_imputer(node)

    def run(x: Tensor) -> Tensor:
        _check_features(x, "imputed values", imputed)
        return np.where(np.isnan(x) if math.isnan(replaced) else x == replaced, imputed.astype(x.dtype, copy=False), x)

    return run


@kernel("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    if not x.ndim:
        raise ValueError("a scalar has no features")
    # NumPy checks no index when there are no rows.
    if not x.size and indices.size and not -x.shape[-1] <= indices.min() <= indices.max() < x.shape[-1]:
        raise ValueError(f"an index is out of bounds for {x.shape[-1]} columns")
    return (x if x.ndim > 1 else x[None]).take(indices.reshape(-1), axis=-1)


@kernel_factory("FeatureVectorizer", domain=ML)
def feature_vectorizer(*, node: Node) -> Kernel:
    widths, dtype = decode_widths(node), score_dtype(node)

    def run(*inputs: Tensor) -> Tensor:
        parts = [_fitted(x, width, dtype) for x, width in zip(inputs, widths, strict=True)]
        return np.concatenate(parts, axis=1)

    return run


def _fitted(x: Tensor, width: int, dtype: DType) -> Tensor:
    """`x` as a matrix, cut or padded with zeros to `width` columns."""
    rows = x.reshape(len(x), math.prod(x.shape[1:])) if x.ndim > 1 else x.reshape(1, -1)
    fitted = np.zeros(check_tensor_size((len(rows), width), dtype), dtype)
    fitted[:, : rows.shape[1]] = rows[:, :width]
    return fitted
