"""Operators that only hand a value on."""

from onnxloom.graph.model import Node, SparseTensor
from onnxloom.kernels.constants import constant as constant_kernel
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("Identity")
def identity(x: ShapeResult) -> ShapeResult:
    return x


@rule("Constant")
def constant(*, node: Node) -> ShapeResult:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    stored = attributes.get("sparse_value")
    if isinstance(stored, SparseTensor) and not (result := ShapeResult.tensor(stored.dtype, stored.shape)).is_small:
        return result
    return ShapeResult.constant(constant_kernel(**attributes)())
