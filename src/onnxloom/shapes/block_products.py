"""MatMulNBits."""

from typing import Any

from onnxloom.graph.model import MICROSOFT
from onnxloom.shapes.context import Context
from onnxloom.shapes.linalg import product_shape
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(a: ShapeResult, *_: Any, K: int, N: int, context: Context) -> ShapeResult:
    return a.like(product_shape(a.dims, (K, N), context))
