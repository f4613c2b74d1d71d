"""Operators that make a tensor from a few numbers."""

import math

import numpy as np

from onnxloom.graph.element_types import dtype_of
from onnxloom.kernels.operands import check_same_dtype, integers
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import is_narrow
from onnxloom.limits import check_tensor_size
from onnxloom.values import Tensor, as_scalar, single


@kernel("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else as_scalar(value, "value")
    return np.full(check_tensor_size(integers(shape), fill.dtype), fill, fill.dtype)


@kernel("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None, k: int) -> Tensor:
    if x.ndim != 2:
        raise ValueError(f"it needs a matrix, not rank {x.ndim}")
    return np.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else dtype_of(dtype))


@kernel("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    check_same_dtype(start, limit, delta)
    first, last, step = single(start, "start"), single(limit, "limit"), single(delta, "delta")
    if step == 0 or not all(map(math.isfinite, (first, last, step))):
        raise ValueError(f"there is no range from {first} to {last} in steps of {step}")
    if start.dtype.kind in "iu":
        (count,) = check_tensor_size([max(-((first - last) // step), 0)], start.dtype)
        return (first + step * np.arange(count, dtype=np.int64)).astype(start.dtype, copy=False)
    working = (dtype_of(stash_type) if is_narrow(start) else start.dtype).type
    (count,) = check_tensor_size([max(math.ceil(float(working(last) - working(first)) / step), 0)], start.dtype)
    return (first + step * np.arange(count, dtype=np.float64)).astype(start.dtype, copy=False)
