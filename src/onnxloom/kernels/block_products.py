"""MatMulNBits: a product with weights that are packed in blocks of 2, 4 or 8 bits."""

import numpy as np

from onnxloom.graph.model import MICROSOFT
from onnxloom.kernels.linalg import wide_product
from onnxloom.kernels.registry import kernel
from onnxloom.kernels.widening import widen, widened
from onnxloom.values import Tensor


def _plus(x: Tensor, addend: Tensor | None) -> Tensor:
    return x if addend is None else x + widen(addend)


def unpacked(packed: Tensor, bits: int, rows: int) -> Tensor:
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
    if not b.size and min(K, N) > 0:  # An omitted projection.
        return _plus(np.zeros_like(a, shape=(*a.shape[:-1], N)), bias)
    fields, scales, zeros = decode_blocks(b, scales, zeros, K, N, bits, block_size, weight_prepacked)
    block_of = np.arange(K) // block_size if groups is None else groups[:K]
    weights = fields.reshape(N, -1)[:, :K].astype(a.dtype)
    weights -= zeros.take(block_of, 1)
    weights *= scales.take(block_of, 1)
    return _plus(wide_product(a, weights.T), bias)


def decode_blocks(
    b: Tensor, scales: Tensor, zeros: Tensor | None, K: int, N: int, bits: int, block_size: int, weight_prepacked: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights as [N, blocks, block_size] bytes, and the scale and zero point of each block."""
    if bits not in (2, 4, 8) or min(K, N, block_size) < 1 or weight_prepacked:
        raise ValueError("it needs 2, 4 or 8 bits, positive sizes, and weights that are not prepacked for a GPU")
    blocks = -(-K // block_size)
    if b.size * 8 != N * blocks * block_size * bits or scales.size != N * blocks:
        raise ValueError(f"the weights and scales are not {N} rows of {blocks} blocks of {block_size} values")
    if zeros is None:
        zeros = np.full_like(scales, 1 << (bits - 1))
    zeros = unpacked(zeros, bits, N)[:, :blocks] if zeros.dtype == np.uint8 else zeros
    return unpacked(b, bits, N).reshape(N, blocks, block_size), scales.reshape(N, blocks), zeros.reshape(N, blocks)
