"""The products and convolutions that onnxruntime's optimizer fuses with their neighbours, and MatMulBnb4."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.composites.activations import named_activation
from onnxloom.composites.registry import composite, widened
from onnxloom.composites.values import Var, concat, differs
from onnxloom.graph.model import MICROSOFT
from onnxloom.opset.codebooks import CODEBOOKS


@composite("FusedGemm", domain=MICROSOFT)
@widened
def fused_gemm(a: Var, b: Var, c: Var | None = None, *, activation: str | None, **attributes: Any) -> Var:
    supplies = {name.removeprefix("activation_"): iter([attributes.pop(name)]) for name in [*attributes] if "_" in name}
    y = a.op("Gemm", b, c, **attributes)
    return named_activation(activation, supplies)(y) if activation else y


@composite("FusedConv", domain=MICROSOFT)
@widened
def fused_conv(
    x: Var,
    w: Var,
    bias: Var | None = None,
    addend: Var | None = None,
    *,
    activation: str | None,
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Var:
    y = x.op("Conv", w, bias, **geometry) + (addend or 0)
    supplies = dict.fromkeys(("alpha", "beta"), iter(activation_params))
    return named_activation(activation, supplies)(y) if activation else y


@composite("FusedMatMul", domain=MICROSOFT)
@widened
def fused_matmul(a: Var, b: Var, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int) -> Var:
    def arranged(x: Var, flip: int, batch_second: int) -> Var:
        if batch_second and x.rank > 1:
            x = x.transpose(*range(1, x.rank - 1), 0, x.rank - 1)
        return x.swap() if flip and x.rank > 1 else x

    return arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB) * alpha


@composite("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(a: Var, b: Var, largest: Var, *, K: int, N: int, block_size: int, quant_type: int, transB: int) -> Var:
    """The blocks run on from one row of weights into the next, and a byte's high half comes first."""
    if quant_type not in CODEBOOKS or min(K, N, block_size) < 1 or b.dtype != np.uint8:
        raise ValueError("it needs a quant_type of 0 (FP4) or 1 (NF4), positive sizes, and weights of uint8")
    count, blocks = K * N, -(-K * N // block_size)
    if differs(math.prod(b.shape), (count + 1) // 2) or differs(math.prod(largest.shape), blocks):
        raise ValueError(f"{N} rows of {K} weights need {(count + 1) // 2} bytes and {blocks} scales")
    wide, pairs = a.widened(), b.reshape(-1, 1)
    codes = concat([pairs / 16, pairs.op("BitwiseAnd", 15)], 1).reshape(-1).cast(np.int32)
    values = a.tape.constant(CODEBOOKS[quant_type], np.float32).op("Gather", codes).cast_like(wide)
    whole_blocks = values.pad([0, blocks * block_size - count - count % 2], None).reshape(blocks, block_size)
    weights = whole_blocks * largest.cast_like(wide).reshape(blocks, 1)
    weights = weights.reshape(-1).op("Slice", [0], [count]).reshape(N, K)
    return (wide @ (weights.swap() if transB else weights)).cast_like(a)
