"""Subgraphs as the callables that control-flow kernels take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloom.graph.model import Graph, Node
from onnxloom.graph.types import Tensor, TensorType, Value, ValueType
from onnxloom.kernels.registry import Kernel
from onnxloom.runtime.plan import Observer, Plan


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
        stacks = []
        for info in self.graph.outputs[first:]:
            declared = info.type if isinstance(info.type, TensorType) else TensorType(None)
            shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
            stacks.append(np.empty((0, *shape), declared.dtype or np.float32))
        return stacks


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
