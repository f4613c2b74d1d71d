"""The com.microsoft operators that onnxruntime's optimizer and quantizer leave in saved models."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.graph.model import MICROSOFT
from onnxloom.kernels.activations import gelu, swish
from onnxloom.kernels.conv import conv
from onnxloom.kernels.linalg import gemm, wide_product
from onnxloom.kernels.named_activations import named_activation
from onnxloom.kernels.normalization import layer_normalization, rms_normalization
from onnxloom.kernels.quantization import dynamic_quantize_linear, matmul_integer
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widen, widened
from onnxloom.values import Tensor


def _plus(x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else x + widen(addend)


@kernel("Gelu", "BiasGelu", domain=MICROSOFT)
@widened
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, bias), approximate="none")


@kernel("FastGelu", domain=MICROSOFT)
@widened
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_plus(x, bias), approximate="tanh")


kernel("QuickGelu", domain=MICROSOFT)(swish)


@kernel("FusedMatMul", domain=MICROSOFT)
@widened
def fused_matmul(
    a: Tensor, b: Tensor, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int
) -> Tensor:
    return wide_product(_oriented(a, transA, transBatchA), _oriented(b, transB, transBatchB)) * alpha


def _oriented(x: Tensor, transposed: int, batch_transposed: int) -> Tensor:
    if x.ndim < 2:
        return x
    x = np.moveaxis(x, 0, -2) if batch_transposed else x
    return x.swapaxes(-1, -2) if transposed else x


@kernel("FusedGemm", domain=MICROSOFT)
@widened
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    activation: str | None,
    **parameters: Any,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    supplies = {name.removeprefix("activation_"): iter([value]) for name, value in parameters.items()}
    return named_activation(activation, supplies)(y) if activation else y


@kernel("FusedConv", domain=MICROSOFT)
@widened
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str | None,
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = conv(x, w, bias, **attributes)
    if residual is not None:
        y += residual
    supplies = dict.fromkeys(("alpha", "beta"), iter(activation_params))
    return named_activation(activation, supplies)(y) if activation else y


def _skip_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    total = _plus(widen(x) + widen(skip), bias)
    if total.shape != x.shape:
        raise ValueError("the skip and the bias must broadcast to the input")
    return total


@kernel("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float
) -> tuple[Tensor, ...]:
    total = _skip_sum(x, skip, bias)
    y, mean, inverse = layer_normalization(total, gamma, beta, axis=-1, epsilon=epsilon, stash_type=1)
    return y.astype(x.dtype, copy=False), mean, inverse, total.astype(x.dtype, copy=False)


@kernel("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float
) -> tuple[Tensor, ...]:
    total = _skip_sum(x, skip, bias)
    y, inverse = rms_normalization(total, gamma, axis=-1, epsilon=epsilon)
    return y, np.zeros_like(inverse), inverse, total.astype(x.dtype, copy=False)


@kernel("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    y *= widen(a_scale) * widen(b_scale)
    return _plus(y, bias).astype(a_scale.dtype, copy=False)


@kernel("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    steps, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(steps, b, scale, b_scale, zero, b_zero, bias)


def _unpacked(packed: Tensor, bits: int, rows: int) -> Tensor:
    """The fields of each row's bytes, lowest bits first."""
    fields = [(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(rows, -1)


@kernel("MatMulNBits", domain=MICROSOFT)
@widened
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    bits: int,
    block_size: int,
    weight_prepacked: int,
) -> Tensor:
    if bits not in (2, 4, 8) or min(K, N, block_size) < 1 or weight_prepacked:
        raise ValueError("it needs 2, 4 or 8 bits, positive sizes, and weights that are not prepacked for a GPU")
    if not b.size:  # An omitted projection.
        return _plus(np.zeros_like(a, shape=(*a.shape[:-1], N)), bias)
    blocks = -(-K // block_size)
    if b.size * 8 != N * blocks * block_size * bits or scales.size != N * blocks:
        raise ValueError(f"the weights and scales are not {N} rows of {blocks} blocks of {block_size} values")
    if zeros is None:
        zeros = np.full_like(scales, 1 << (bits - 1))
    zeros = _unpacked(zeros, bits, N) if zeros.dtype == np.uint8 else zeros.reshape(N, blocks)
    block_of = np.arange(K) // block_size if groups is None else groups[:K]
    weights = _unpacked(b, bits, N)[:, :K].astype(a.dtype)
    weights -= zeros.take(block_of, 1)
    weights *= scales.reshape(N, blocks).take(block_of, 1)
    return _plus(wide_product(a, weights.T), bias)
