"""Steps in proportion to each column's size, so that one rate suits incomes, ages and shares alike."""

from collections.abc import Iterator

import numpy as np

from onnxloom.graph.model import Graph, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.training.data.rows import Rows
from onnxloom.training.loss.objective import Objective
from onnxloom.training.model.outputs import constant_value
from onnxloom.values import Tensor

# Columns within this factor of 1, as standardized ones are, take the rate as it is.
_ORDINARY = 8
# A column below this is more likely rounding noise than a small unit.
_SMALLEST = 1e-6


def step_scales(objective: Objective, examples: Rows) -> dict[str, Tensor]:
    """For each weight that multiplies columns of `examples` of an unusual size, a factor for each of its numbers."""
    graph, found = objective.inference_model(objective.sizes.signature(examples, 1)).graph, {}
    names = {parameter.info.name: name for name, parameter in objective.parameters.items()}
    for node in _products(graph, examples):
        source, moves = _behind_moves(graph, node.inputs[1])
        factors = _factors(examples[node.inputs[0]])
        if source not in names or (factors == 1).all():
            continue
        weight = objective.parameters[names[source]].original
        positions = _moved(np.arange(weight.size).reshape(weight.shape), moves, graph)
        if node.is_op("Gemm") and attribute_value(node, "transB"):
            positions = positions.T
        if positions.ndim <= 2:
            scales = np.ones(weight.size, objective.dtype)
            scales[positions.reshape(len(factors), -1)] = factors[:, None]
            found[names[source]] = scales.reshape(weight.shape)
    return found


def _products(graph: Graph, examples: Rows) -> Iterator[Node]:
    for node in graph.nodes:
        is_product = node.is_op("MatMul") or (node.is_op("Gemm") and not attribute_value(node, "transA"))
        if is_product and node.inputs[0] in examples and examples[node.inputs[0]].ndim == 2:
            yield node


def _factors(columns: Tensor) -> Tensor:
    sizes = np.abs(columns).max(axis=0, where=np.isfinite(columns), initial=0).astype(np.float64)
    is_unusual = (sizes > _ORDINARY) | ((sizes < 1 / _ORDINARY) & (sizes > _SMALLEST))
    return 1 / np.where(is_unusual, sizes, 1)


def _behind_moves(graph: Graph, name: str) -> tuple[str, list[Node]]:
    """The value whose numbers `name` holds, and the nodes that bring them there, in order."""
    moves: list[Node] = []
    while node := graph.producers.get(name):
        is_reshape = node.is_op("Reshape") and constant_value(graph, node.inputs[1]) is not None
        if not (is_reshape or node.is_op("Cast", "Identity", "Transpose")):
            break
        name, moves = node.inputs[0], [node, *moves]
    return name, moves


def _moved(values: Tensor, moves: list[Node], graph: Graph) -> Tensor:
    for node in moves:
        if node.is_op("Transpose"):
            values = values.transpose(attribute_value(node, "perm"))
        elif node.is_op("Reshape"):
            shape = np.ravel(constant_value(graph, node.inputs[1])).tolist()  # type: ignore[arg-type]
            values = values.reshape([size or values.shape[axis] for axis, size in enumerate(shape)])
    return values
