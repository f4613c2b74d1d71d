"""Writing formulas as nodes."""

from dataclasses import dataclass

import numpy as np

from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import PRIVATE, Graph
from onnxloom.values import DType, Tensor

# Each node carries its own version, so these can stand beside a model's nodes of any opset.
OPSETS = {"": 21, PRIVATE: 1}


def builder_beside(graph: Graph) -> GraphBuilder:
    return GraphBuilder(OPSETS, Names(graph))


def working_dtype(dtype: DType) -> DType:
    """Half precision is too coarse to sum losses or small updates in."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


@dataclass(frozen=True)
class Arithmetic:
    """`calc("Mul", x, 0.5)` adds a node. Numbers and arrays become constants of type `dtype`."""

    builder: GraphBuilder
    dtype: DType

    def __call__(self, op_type: str, *operands: str | float | Tensor, **attributes: object) -> str:
        names = (item if isinstance(item, str) else self.builder.constant(item, self.dtype) for item in operands)
        return self.builder.op(op_type, *names, domain="", **attributes)

    def cast(self, value: str, source: DType) -> str:
        return value if source == self.dtype else self("Cast", value, to=code_of(self.dtype))

    def integers(self, values: Tensor | list[int]) -> str:
        return self.builder.constant(values, np.int64)
