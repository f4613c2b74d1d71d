"""Subgraphs as the callables that control-flow kernels take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloom.graph.model import Graph, Node
from onnxloom.kernels.registry import Kernel
from onnxloom.runtime.plan import Observer, Plan
from onnxloom.shapes.inference import infer_graph
from onnxloom.shapes.result import OnnxKind, ShapeResult
from onnxloom.values import Tensor, Value, ValueType


@dataclass(slots=True)
class _Body:
    attribute: str
    graph: Graph
    plan: Plan
    outer_values: list[Value]
    observer: Observer | None

    def __call__(self, *inputs: Value) -> list[Value]:
        values = [*inputs, *self.outer_values]
        if self.observer is None:
            return self.plan.run(values)
        self.observer.begin_body(self.attribute, self.plan, values)
        results = self.plan.run(values, self.observer)
        self.observer.end_body()
        return results

    def empty_stacks(self, input_types: Sequence[ValueType | None], first: int) -> list[Tensor]:
        known = dict(zip(self.graph.input_names, map(_described, input_types), strict=True))
        known |= zip(self.graph.outer_names, map(ShapeResult.from_value, self.outer_values), strict=True)
        inferred = infer_graph(self.graph, known, lenient=True)
        return [_empty_stack(inferred[i.name], ShapeResult.from_type(i.type)) for i in self.graph.outputs[first:]]


def _described(value_type: ValueType | None) -> ShapeResult:
    """A sequence has the type of its first item, which says nothing of the other items' shapes."""
    result = ShapeResult.from_type(value_type)
    return result if result.kind is OnnxKind.TENSOR else result.without_shape()


def _empty_stack(inferred: ShapeResult, declared: ShapeResult) -> Tensor:
    """The declared type fills in what inference leaves open. A size that neither tells is 0."""
    dtype = next((result.dtype for result in (inferred, declared) if result.dtype is not None), np.float32)
    shape = declared.shape or () if inferred.shape is None else inferred.shape
    hints = declared.shape if declared.shape is not None and len(declared.shape) == len(shape) else shape
    sizes = (next((size for size in pair if isinstance(size, int)), 0) for pair in zip(shape, hints, strict=True))
    return np.empty((0, *sizes), dtype)


def with_bodies(kernel: Kernel, node: Node, bodies: Mapping[str, tuple[Graph, Plan]]) -> Kernel:
    """`kernel` as a function of the node's inputs followed by the values that its subgraphs capture."""
    count = len(node.inputs)
    position = {name: count + index for index, name in enumerate(node.captured)}
    wiring = [(name, graph, plan, [position[n] for n in graph.outer_names]) for name, (graph, plan) in bodies.items()]

    def run(*values: Value, observer: Observer | None = None) -> Any:
        bound = {
            name: _Body(name, graph, plan, [values[index] for index in outer], observer)
            for name, graph, plan, outer in wiring
        }
        return kernel(*values[:count], **bound)

    return run
