"""Activation functions."""

import math

import numpy as np

from onnxloom.kernels.operands import check_broadcasts_to, check_same_dtype, chosen
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widened
from onnxloom.values import Tensor


@kernel("Relu")
def relu(x: Tensor) -> Tensor:
    return np.maximum(x.dtype.type(0), x)


@kernel("LeakyRelu")
@widened
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return np.where(x < 0, x * alpha, x)


@kernel("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    check_same_dtype(x, slope)
    check_broadcasts_to(slope, x.shape, "slope")
    return np.where(x < 0, x * slope, x)


@kernel("PRelu")
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    by_channel = slope.shape == x.shape[1:2]
    return prelu(x, slope.reshape(slope.shape + (1,) * (x.ndim - 2)) if by_channel else slope)


@kernel("ThresholdedRelu")
@widened
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return np.where(x > alpha, x, 0)


@kernel("Elu")
@widened
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return np.where(x < 0, alpha * np.expm1(x), x)


@kernel("Selu")
@widened
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@kernel("Celu")
@widened
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@kernel("Sigmoid")
@widened
def sigmoid(x: Tensor) -> Tensor:
    # Neither exponential can overflow, and the smallest results keep their precision.
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


@kernel("HardSigmoid")
@widened
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return np.clip(alpha * x + beta, 0, 1)


@kernel("HardSwish")
@widened
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@kernel("Swish")
@widened
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return x * sigmoid(alpha * x)


@kernel("Softplus")
@widened
def softplus(x: Tensor) -> Tensor:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@kernel("Softsign")
@widened
def softsign(x: Tensor) -> Tensor:
    return x / (1 + np.abs(x))


@kernel("Mish")
@widened
def mish(x: Tensor) -> Tensor:
    return x * np.tanh(softplus(x))


def _normal_cdf(x: Tensor) -> Tensor:
    from scipy import special

    return special.ndtr(x)


def _normal_cdf_by_tanh(x: Tensor) -> Tensor:
    return 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


@kernel("Gelu")
@widened
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return x * chosen({"none": _normal_cdf, "tanh": _normal_cdf_by_tanh}, approximate, "approximation")(x)


@kernel("Shrink")
@widened
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    if x.dtype.kind in "iu" and bias == int(bias):
        # Arithmetic in floats would lose the low bits of large integers.
        bias = np.int64(bias).astype(x.dtype)
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype, copy=False)
