"""What an operator's schema says of its outputs when nothing else is known."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx

from onnxloom.graph.element_types import dtype_of
from onnxloom.graph.model import MICROSOFT, Node
from onnxloom.opset.schemas import find_schema
from onnxloom.shapes.result import OnnxKind, ShapeResult
from onnxloom.values import DType

# A type variable with the types that it allows, or a fixed type.
_Formal = tuple[str, tuple[str, ...]]


def outputs_by_schema(node: Node, inputs: Sequence[ShapeResult | None]) -> list[ShapeResult]:
    """Tensors of unknown rank, with their dtypes where the schema fixes them or ties them to an input."""
    takes, gives = _formals(node.domain, node.op_type, node.version)
    if not gives:
        vendor = node.domain == MICROSOFT and find_schema(node.domain, node.op_type, node.version)
        return [ShapeResult.tensor(None) if vendor else ShapeResult()] * len(node.outputs)
    bound = {
        takes[min(position, len(takes) - 1)][0]: result.dtype
        for position, result in enumerate(inputs)
        if takes and result and result.kind is OnnxKind.TENSOR and result.dtype is not None
    }
    outputs = []
    for position in range(len(node.outputs)):
        variable, allowed = gives[min(position, len(gives) - 1)]
        if not all(name.startswith("tensor(") for name in allowed):
            outputs.append(ShapeResult())
        elif node.double_outputs and allowed == ("tensor(float)",):
            outputs.append(ShapeResult.tensor(np.float64))
        else:
            outputs.append(ShapeResult.tensor(_dtype(allowed[0]) if len(allowed) == 1 else bound.get(variable or "?")))
    return outputs


@cache
def _formals(domain: str, op_type: str, version: int) -> tuple[list[_Formal], list[_Formal]]:
    schema = find_schema(domain, op_type, version)
    if schema is None or schema.standard is None:
        return [], []
    takes, gives = (
        [(formal.type_str if formal.is_homogeneous else "", tuple(formal.types)) for formal in formals]
        for formals in (schema.standard.inputs, schema.standard.outputs)
    )
    return takes, gives


def _dtype(tensor_type: str) -> DType:
    return dtype_of(onnx.TensorProto.DataType.Value(tensor_type.removeprefix("tensor(").removesuffix(")").upper()))
