"""onnxruntime's products of quantized matrices, each a MatMulInteger and a scaling."""

import numpy as np

from onnxloom.composites.registry import composite
from onnxloom.composites.values import Var
from onnxloom.graph.model import MICROSOFT


@composite("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Var,
    b: Var,
    a_scale: Var,
    b_scale: Var,
    a_zero: Var | None = None,
    b_zero: Var | None = None,
    bias: Var | None = None,
) -> Var:
    y = a.op("MatMulInteger", b, a_zero, b_zero).cast(np.float32) * (a_scale.widened() * b_scale.widened())
    return (y + (bias.widened() if bias else 0)).cast_like(a_scale)


@composite("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(a: Var, b: Var, b_scale: Var, b_zero: Var | None = None, bias: Var | None = None) -> Var:
    steps, scale, zero = a.widened().multi_op("DynamicQuantizeLinear", 3)
    return matmul_integer_to_float(steps, b, scale, b_scale, zero, b_zero, bias).cast_like(a)


@composite("QGemm", domain=MICROSOFT)
def gemm(
    a: Var,
    a_scale: Var,
    a_zero: Var,
    b: Var,
    b_scale: Var,
    b_zero: Var,
    c: Var | None = None,
    y_scale: Var | None = None,
    y_zero: Var | None = None,
    *,
    alpha: float,
    transA: int,
    transB: int,
) -> Var:
    if a.rank != 2 or b.rank != 2 or (y_scale is None) != (y_zero is None):
        raise ValueError("it needs two matrices, and both a scale and a zero point for its result or neither")
    sums = (a.swap() if transA else a).op("MatMulInteger", b.swap() if transB else b, a_zero, b_zero) + (c or 0)
    y = sums.cast(np.float32) * (a_scale * alpha * b_scale / (y_scale or 1))
    return y.op("QuantizeLinear", 1, y_zero) if y_zero else y
