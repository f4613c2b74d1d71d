"""The com.microsoft operators that onnxruntime's optimizer and quantizer leave in saved models."""

from typing import Any

import numpy as np

from onnxloom.dims import Size
from onnxloom.graph.model import MICROSOFT
from onnxloom.shapes.context import Context
from onnxloom.shapes.conv import conv
from onnxloom.shapes.elementwise import broadcast_together
from onnxloom.shapes.linalg import gemm, matmul, product_shape
from onnxloom.shapes.normalization import layer_normalization
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult

rule("FusedGemm", domain=MICROSOFT)(gemm)


@rule("Gelu", "BiasGelu", "FastGelu", "QuickGelu", domain=MICROSOFT)
def gelu(x: ShapeResult, bias: ShapeResult | None = None, *, context: Context) -> ShapeResult:
    return broadcast_together(x.dtype, (x, bias), context) if bias else x


@rule("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: ShapeResult, b: ShapeResult, *, transA: int, transB: int, transBatchA: int, transBatchB: int, context: Context
) -> ShapeResult:
    return a.like(
        product_shape(_oriented(a.dims, transA, transBatchA), _oriented(b.dims, transB, transBatchB), context)
    )


def _oriented(shape: tuple[Size, ...], transposed: int, batch_transposed: int) -> tuple[Size, ...]:
    if len(shape) < 2:
        return shape
    *batch, rows, columns = (*shape[1:-1], shape[0], shape[-1]) if batch_transposed else shape
    return (*batch, columns, rows) if transposed else (*batch, rows, columns)


@rule("FusedConv", domain=MICROSOFT)
def fused_conv(*inputs: Any, context: Context, **attributes: Any) -> ShapeResult:
    return conv(*inputs[:3], context=context, **attributes)


@rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization(x: ShapeResult, *others: ShapeResult | None, context: Context) -> tuple[ShapeResult, ...]:
    return *layer_normalization(x, *others, axis=-1, stash_type=1, context=context), x


@rule("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: ShapeResult, b: ShapeResult, scale: ShapeResult, *_: Any, context: Context
) -> ShapeResult:
    return matmul(a, b, context=context).astype(scale.dtype)


@rule("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(a: ShapeResult, b: ShapeResult, *_: Any, context: Context) -> ShapeResult:
    return matmul(a, b, context=context).astype(np.float32)


@rule("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(a: ShapeResult, *_: Any, K: int, N: int, context: Context) -> ShapeResult:
    return a.like(product_shape(a.dims, (K, N), context))
