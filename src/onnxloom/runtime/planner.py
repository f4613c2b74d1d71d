"""From a graph to a plan. All look-up and checking happens here, not in a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxloom.errors import ModelError, RunError, printable, quoted
from onnxloom.executable.plan import Plan, Step
from onnxloom.graph.builder import frozen
from onnxloom.graph.mapped import drop_pages
from onnxloom.graph.model import Graph, Node
from onnxloom.kernels.bodies import Runnable
from onnxloom.kernels.registry import Kernel, bind_kernel, invalid_node, kernel
from onnxloom.opset.functions import has_schema_body, schema_body
from onnxloom.opset.randomness import Streams, may_draw
from onnxloom.opset.schemas import schema_of
from onnxloom.opset.subgraphs import check_subgraphs
from onnxloom.runtime.bodies import with_bodies
from onnxloom.values import Value, type_of

Operators = Mapping[tuple[str, str], Kernel]
_MOST_CACHED_BODIES = 64


@dataclass(frozen=True)
class Planner:
    """Plans a graph as it is written, one step a node."""

    operators: Operators
    streams: Streams = field(default_factory=Streams, kw_only=True)

    def check_supported(self, graph: Graph) -> None:
        """Refuses all the unknown operators together."""
        unknown = {
            (node.domain, node.op_type, node.version): node
            for inner in graph.walk()
            for node in inner.nodes
            if self.function_for(node) is None and not has_schema_body(node)
        }
        if unknown:
            lines = [
                f"{printable(op_type[:80])} (domain {quoted(domain or 'ai.onnx')}, opset {version})"
                for domain, op_type, version in sorted(unknown)
            ]
            raise ModelError(
                f"Unsupported operators: {', '.join(lines[:40])}{', ...' if len(lines) > 40 else ''}. "
                f"The first is the {next(iter(unknown.values()))}. Supply kernels with `operators=`."
            )

    def function_for(self, node: Node) -> Kernel | None:
        return self.operators.get((node.domain, node.op_type)) or (kernel.find(node) if schema_of(node) else None)

    def plan(self, graph: Graph, steps: Iterable[Step] | None = None) -> Plan:
        """It takes the graph's inputs, then the outer names that it reads."""
        steps, inputs = [*(map(self.step, graph.nodes) if steps is None else steps)], graph.input_names
        read = {*graph.output_names, *(name for step in steps for name in step.input_names)}.difference(inputs)
        constants = {name: _constant(graph, name) for name in graph.initializers if name in read}
        return Plan((*inputs, *graph.outer_names), constants, steps, graph.output_names)

    def step(self, node: Node) -> Step:
        function = self.function_for(node)
        if function is None:
            return Step(_SchemaFunction(node, self), node.inputs, node.outputs, (node,), "function body")
        label = f"numpy:{getattr(function, '__name__', 'kernel')}"
        draws = may_draw(node) and (node.domain, node.op_type) not in self.operators
        bound = bind_kernel(function, node, stream=self.streams.of(node)) if draws else bind_kernel(function, node)
        bodies = [name for name, attribute in node.attributes.items() if attribute.graphs]
        if not bodies:
            return Step(bound, node.inputs, node.outputs, (node,), label)
        try:
            check_subgraphs(node)
        except ValueError as error:
            raise invalid_node(node, error) from None
        nested = with_bodies(bound, node, {name: self.plan_body(node, name) for name in bodies})
        return Step(nested, (*node.inputs, *node.captured), node.outputs, (node,), label, nested=True)

    def plan_body(self, node: Node, attribute: str) -> Runnable:
        return self.plan(node.attributes[attribute].value)


def _constant(graph: Graph, name: str) -> Value:
    try:
        if type(tensor := graph.constant(name)) is not np.ndarray:
            return tensor
        # NumPy would copy an array that is not aligned for every product.
        aligned = frozen(np.require(tensor, requirements="A"))
        drop_pages(tensor)
        return aligned
    except (ValueError, MemoryError) as error:
        raise ModelError(f"The sparse initializer {quoted(name)} cannot be made dense: {error}.") from None


class _SchemaFunction:
    """Runs an operator as its schema's function body, which may depend on the inputs' types and shapes."""

    def __init__(self, node: Node, planner: Planner) -> None:
        self._node, self._planner = node, Planner(planner.operators)
        self._plans: dict[Any, Plan] = {}

    def __call__(self, *inputs: Value) -> tuple[Value, ...]:
        types = tuple(None if value is None else type_of(value) for value in inputs)
        plan = self._plans.get(types) or self._plan(types)
        try:
            return tuple(plan.run(inputs))
        except RunError as error:
            # The node that the user knows is the one to blame.
            raise ValueError(f"in its function body, {error}") from error

    def _plan(self, types: Sequence[Any]) -> Plan:
        body = schema_body(self._node, types)
        if body is None:
            raise ValueError("the operator is not defined for these inputs and attributes")
        if len(self._plans) >= _MOST_CACHED_BODIES:
            self._plans.clear()
        plan = self._plans[types] = self._planner.plan(body)
        return plan
