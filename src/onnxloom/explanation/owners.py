"""Finds, for each element of each value, the one column of the inputs on which it depends, if there is only one.

The model is run on one row, which shows every shape and constant. What no rule covers depends on all that it reads.
"""

from collections.abc import Collection, Mapping
from functools import reduce

import numpy as np

from onnxloom.explanation.reading import sized_by_values
from onnxloom.graph.model import ML, Graph, Node
from onnxloom.kernels.registry import bind_kernel, kernel
from onnxloom.opset.schemas import attribute_value
from onnxloom.opset.traits import Trait, data_positions, has_trait
from onnxloom.values import Tensor, Value

NOBODY, SEVERAL = -1, -2


class Probe:
    """Every value of a run on one row, and the `owners` of those that depend on the row.

    The `zeros` are values that are taken for constants. Of those in `unsteady`, another row may give another shape.
    If this row leaves one empty, `of_empty` has its owner.
    """

    def __init__(
        self, graph: Graph, values: Mapping[str, Value], players: Mapping[str, Tensor], zeros: Collection[str]
    ) -> None:
        self.graph, self._values, self.owners = graph, values, dict(players)
        self.unsteady, self.of_empty = sized_by_values(graph), dict[str, Tensor]()
        for node in graph.nodes:
            is_fixed_size = node.is_op("Shape", "Size") and node.inputs[0] not in self.unsteady
            is_constant = is_fixed_size or not set(node.outputs).isdisjoint(zeros)
            if not is_constant and not self.owners.keys().isdisjoint(node.reads):
                for name, owners in zip(node.outputs, self._owners_of(node), strict=False):
                    shape = self[name].shape if name and isinstance(self[name], np.ndarray) else ()
                    self.owners[name] = np.broadcast_to(owners, shape)
                self.owners.pop("", None)

    def __getitem__(self, name: str) -> Value:
        return self._values[name] if name in self._values else self.graph.constant(name)

    def moved(self, node: Node, marks: Mapping[str, Tensor]) -> tuple[Tensor, ...] | None:
        """If the node only moves elements: its outputs, with `marks` for those of its inputs, and else NOBODY."""
        if not (has_trait(node, Trait.MOVES) or node.is_op("Identity") or node.is_op("FeatureVectorizer", domain=ML)):
            return None
        arguments, data = [], data_positions(node)
        for position, name in enumerate(node.inputs):
            if position in data and isinstance(self[name], np.ndarray):
                # Counted from 0 for nobody, with which FeatureVectorizer pads.
                arguments.append(np.broadcast_to(marks.get(name, NOBODY), self[name].shape) - NOBODY)
            elif position in data or name in self.owners:
                return None
            else:
                arguments.append(self[name] if name else None)
        function = kernel.find(node)
        assert function is not None
        results = bind_kernel(function, node)(*arguments)
        several = results if isinstance(results, tuple | list) else (results,)
        return tuple(np.asarray(result).astype(np.int64) + NOBODY for result in several)

    def reduced_axes(self, node: Node) -> tuple[int, ...] | None:
        """None if the node is no reduction over known axes."""
        if node.is_op("ArgMax", "ArgMin"):
            return (attribute_value(node, "axis"),)
        if node.domain or not node.op_type.startswith("Reduce") or self.owners.keys() & node.inputs[1:]:
            return None
        axes = self[node.inputs[1]].tolist() if any(node.inputs[1:]) else attribute_value(node, "axes", ())
        every = () if attribute_value(node, "noop_with_empty_axes", 0) else range(self[node.inputs[0]].ndim)
        return tuple(axes or every)

    def _owners_of(self, node: Node) -> tuple[Tensor, ...]:
        read = [self.owners[name] for name in node.reads if name in self.owners]
        hidden = [self.of_empty[name] for name in node.reads if name in self.of_empty]
        overall = reduce(_joined, [*(_joined_along(owners, None) for owners in read), *hidden])
        for name in self.unsteady.intersection(node.outputs):
            if isinstance(self[name], np.ndarray) and not self[name].size:
                self.of_empty[name] = overall
        if overall != SEVERAL or hidden or node.is_op("Shape", "Size"):
            return (overall,) * len(node.outputs)
        if (moved := self.moved(node, self.owners)) is not None:
            return moved
        first, result = node.inputs[0] if node.inputs else "", self[next(filter(None, node.outputs))]
        if has_trait(node, Trait.ELEMENTWISE):
            return (reduce(_joined, read[:1] if node.op_type == "CastLike" and first in self.owners else read),)
        if node.is_op("OneHotEncoder", domain=ML):
            return (read[0][..., None],)
        if (axes := self.reduced_axes(node)) is not None:
            return (_joined_along(read[0], axes).reshape(result.shape),)
        if node.is_op("Gather") and first not in self.owners:
            # A look-up in a constant table.
            later = self[first].ndim - 1 - attribute_value(node, "axis") % self[first].ndim
            return (read[0].reshape(read[0].shape + (1,) * later),)
        return (overall,) * len(node.outputs)


def products_with_zero(graph: Graph) -> list[str]:
    """That is how the export of KBinsDiscretizer makes a constant column. It is one while its source is finite."""

    def is_zero(name: str) -> bool:
        return name in graph.initializers and graph.constant(name).size == 1 and not graph.constant(name).any()

    return [node.outputs[0] for node in graph.nodes if node.is_op("Mul") and any(map(is_zero, node.inputs))]


def _joined(a: Tensor, b: Tensor) -> Tensor:
    return np.where((a == b) | (b == NOBODY), a, np.where(a == NOBODY, b, SEVERAL))


def _joined_along(owners: Tensor, axes: tuple[int, ...] | None) -> Tensor:
    highest = owners.max(axes, initial=NOBODY, keepdims=axes is not None)
    agree = ((owners == highest) | (owners == NOBODY)).all(axes, keepdims=axes is not None)
    return np.where(agree, highest, SEVERAL)
