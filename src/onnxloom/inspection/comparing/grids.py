"""Which values of a graph are quantized, and how far apart their steps lie."""

from typing import NamedTuple

import numpy as np

from onnxloom.graph.model import Graph, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.opset.traits import Trait, data_inputs, has_trait
from onnxloom.values import Tensor

# The position of the input that holds the result's scale. Its zero point follows.
_SCALE_AT = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearReduceMean"), 3),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool"), 3),
}
# These too give elements of their first input.
_SELECTING = ("Identity", "Pad", "MaxPool", "Resize")


class Grid(NamedTuple):
    """An integer q stands for `(q - zero) * scale`. Several scales lie along `axis`."""

    scale: Tensor
    zero: Tensor
    axis: int

    def step(self, rank: int) -> Tensor:
        return self._along(self.scale, rank)

    def dequantized(self, integers: Tensor) -> Tensor:
        zero = self._along(self.zero, integers.ndim)
        return ((integers.astype(np.float64) - zero) * self.step(integers.ndim)).astype(np.float32)

    def _along(self, numbers: Tensor, rank: int) -> Tensor:
        shape = () if numbers.size == 1 else (-1, *[1] * (rank - 1 - self.axis % rank))
        return numbers.astype(np.float64).reshape(shape)


def quantized_values(graph: Graph) -> dict[str, Grid | None]:
    """The integers that a run rounds. Each has its grid, unless that comes from data or is laid in blocks."""
    found: dict[str, Grid | None] = {}
    for node in graph.nodes:
        if node.is_op("DynamicQuantizeLinear"):
            found |= dict.fromkeys(filter(None, node.outputs[::2]))
        elif (at := _SCALE_AT.get(node.op_type)) is not None and any(node.inputs[at : at + 1]):
            found[node.outputs[0]] = _grid(graph, node, at)
        else:
            _pass_on(node, found)
    return found


def dequantized_values(graph: Graph) -> dict[str, Grid | None]:
    """The floats that stand for quantized values."""
    integers, found = quantized_values(graph), dict[str, Grid | None]()
    for node in graph.nodes:
        if node.op_type == "DequantizeLinear" and node.inputs[0] in integers:
            found[node.outputs[0]] = _grid(graph, node, 1)
        else:
            _pass_on(node, found)
    return found


def _pass_on(node: Node, found: dict[str, Grid | None]) -> None:
    moves_one = has_trait(node, Trait.MOVES) and data_inputs(node) == [node.inputs[0]]
    if (moves_one or node.op_type in _SELECTING) and node.inputs[0] in found:
        grid, outputs = found[node.inputs[0]], node.outputs if node.is_op("Split") else node.outputs[:1]
        found |= dict.fromkeys(outputs, grid if grid and grid.scale.size == 1 else None)


def _grid(graph: Graph, node: Node, at: int) -> Grid | None:
    scale_name, zero_name = (*node.inputs[at:], "")[:2]
    scale, zero = _stored(graph, scale_name), _stored(graph, zero_name) if zero_name else np.zeros(())
    if scale is None or zero is None or attribute_value(node, "block_size", 0):
        return None
    return Grid(scale, zero, attribute_value(node, "axis", 1))


def _stored(graph: Graph, name: str) -> Tensor | None:
    if name in graph.initializers:
        return graph.constant(name)
    node = graph.producers.get(name)
    if node is None or not node.is_op("Constant") or "sparse_value" in node.attributes:
        return None
    return np.asarray(next(iter(node.attributes.values())).value)
