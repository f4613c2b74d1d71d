"""Softmax, LogSoftmax and Hardmax."""

import math
from collections.abc import Callable

import numpy as np

from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widened
from onnxloom.opset.axes import positive_axis
from onnxloom.values import Tensor


@kernel("Softmax", since=13)
@widened
def softmax(x: Tensor, *, axis: int) -> Tensor:
    axis = positive_axis(axis, x.ndim)
    if not x.size:
        return x
    y = x - x.max(axis, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(axis, keepdims=True)
    return y


@kernel("LogSoftmax", since=13)
@widened
def log_softmax(x: Tensor, *, axis: int) -> Tensor:
    axis = positive_axis(axis, x.ndim)
    if not x.size:
        return x
    y = x - x.max(axis, keepdims=True)
    # The largest term is exactly 1. Leaving it out of the sum keeps log-probabilities near zero accurate.
    peaks = y == 0
    others = (np.exp(y) - peaks).sum(axis, keepdims=True)
    others += peaks.sum(axis, dtype=y.dtype, keepdims=True) - 1
    y -= np.log1p(others)
    return y


@kernel("Hardmax", since=13)
@widened
def hardmax(x: Tensor, *, axis: int) -> Tensor:
    axis = positive_axis(axis, x.ndim)
    y = np.zeros_like(x)
    if x.size:
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def _flattening(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Before opset 13, all the axes from `axis` on count as one."""

    def flattened(x: Tensor, *, axis: int) -> Tensor:
        axis = axis if axis == x.ndim else positive_axis(axis, x.ndim)
        rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
        return function(rows, axis=1).reshape(x.shape)

    flattened.__name__ = f"flattened_{function.__name__}"
    return flattened


kernel("Softmax")(_flattening(softmax))
kernel("LogSoftmax")(_flattening(log_softmax))
kernel("Hardmax")(_flattening(hardmax))
