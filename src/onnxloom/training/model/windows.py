"""Images and signals that are too small for a network: a convolution or a pool leaves nothing of them."""

from dataclasses import replace

import numpy as np

from onnxloom.composites.facts import Facts
from onnxloom.graph.model import Graph, Node, ValueInfo
from onnxloom.training.data.rows import Rows
from onnxloom.training.errors import TrainingError
from onnxloom.values import Tensor, TensorType

_WINDOWS = ("Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool")


class LeastSizes:
    """Shapes are inferred only for samples that are shorter somewhere than each of those that have passed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._windows = [node for node in graph.nodes if node.is_op(*_WINDOWS)]
        self._passed: list[Tensor] = []

    def check(self, rows: Rows) -> None:
        sizes = np.array([size for values in rows.values() for size in values.shape[1:]])
        if not self._windows or any(sizes.shape == passed.shape and (sizes >= passed).all() for passed in self._passed):
            return
        types = {name: TensorType(values.dtype, values.shape) for name, values in rows.items()}
        inputs = tuple(ValueInfo(info.name, types.get(info.name, info.type)) for info in self._graph.inputs)
        facts = Facts(replace(self._graph, inputs=inputs))
        for node in self._windows:
            if _leaves_nothing(node, facts):
                shapes = {name: list(values.shape[1:]) for name, values in rows.items()}
                left = " x ".join(map(str, (facts.shape(node.inputs[0]) or ())[2:]))
                raise TrainingError(
                    f"Samples of the shapes {shapes} are too small for the model: the {node} gets {left}, which is "
                    "less than its window. Pad them, or scale them up."
                )
        self._passed.append(sizes)


def _leaves_nothing(node: Node, facts: Facts) -> bool:
    given = [facts.shape(name) for name in node.inputs if name]
    if not all(shape is not None and all(isinstance(size, int) for size in shape) for shape in given):
        return False
    result = facts.shape(node.outputs[0])
    return result is None or 0 in result[2:]
