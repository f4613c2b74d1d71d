"""A weight's gradient in a step. That of an embedding holds only the rows that the batch has read."""

from dataclasses import dataclass

import numpy as np

from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import Graph
from onnxloom.opset.schemas import attribute_value
from onnxloom.opset.traits import Trait, source_of
from onnxloom.training.loss.arithmetic import Arithmetic
from onnxloom.training.model.outputs import constant_value


@dataclass(frozen=True)
class Gradient:
    """With `places`, row `i` of the weight has the gradient `values[places[i]]`, and unread rows share one of zeros."""

    values: str
    places: str | None = None

    def spread(self, calc: Arithmetic, values: str) -> str:
        """What was computed from `self.values`, in the weight's shape. The compiler fuses this into its one reader."""
        return calc("Gather", values, self.places) if self.places else values

    def without_row(self, calc: Arithmetic, row: int, width: int) -> "Gradient":
        """With zeros for that row of a matrix."""
        index = calc.integers(np.array([[row]]))
        place = calc("Gather", self.places, index) if self.places else index
        return Gradient(calc("ScatterND", self.values, place, np.zeros((1, width))), self.places)


def in_order(calc: Arithmetic, gradient: str, shape: tuple[int, ...]) -> Gradient:
    """Laid out as its weight is. The compiler is otherwise free to store it transposed, at a cost to every slot."""
    if len(shape) != 2 or 1 in shape:
        return Gradient(gradient)
    return Gradient(calc("Reshape", calc("Reshape", gradient, calc.integers([-1])), calc.integers(list(shape))))


def by_rows(calc: Arithmetic, graph: Graph, gradient: str, shape: tuple[int, ...]) -> Gradient:
    """`gradient` without its zeros, if `graph` makes it by adding rows to a table of them."""
    node = graph.producers.get(source_of(graph, gradient, Trait.COPIES))
    if not (node and node.is_op("ScatterND") and attribute_value(node, "reduction") == "add"):
        return Gradient(gradient)
    table, indices, updates = node.inputs
    if not (_is_zeros(graph, table) and _is_column(graph, indices)):
        return Gradient(gradient)
    one = calc.integers(np.array(1))
    read = calc("Reshape", indices, calc.integers([-1]))
    end = calc("Add", calc("Size", read), one)
    # A row that is read twice keeps one of its places, and both gradients are added there.
    nowhere = calc("ConstantOfShape", calc.integers([shape[0]]), value=np.zeros(1, np.int64))
    places = calc("ScatterElements", nowhere, read, calc("Range", one, end, one))
    sizes = calc("Concat", calc("Reshape", end, calc.integers([1])), calc.integers(list(shape[1:])), axis=0)
    rows = calc("Cast", updates, to=code_of(calc.dtype))
    sums = calc("ScatterND", calc("Expand", 0, sizes), calc("Gather", places, indices), rows, reduction="add")
    return Gradient(sums, places)


def _is_zeros(graph: Graph, name: str) -> bool:
    node = graph.producers.get(name)
    value = constant_value(graph, node.inputs[0]) if node and node.is_op("Expand") else None
    return value is not None and not value.any()


def _is_column(graph: Graph, name: str) -> bool:
    """Whether it is a vector with an axis added, as the gradient of Gather writes its indices."""
    node = graph.producers.get(name)
    axes = constant_value(graph, node.inputs[1]) if node and node.is_op("Unsqueeze") else None
    return axes is not None and axes.tolist() == [1]
