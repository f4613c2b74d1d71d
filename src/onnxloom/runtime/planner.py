"""From a graph to a plan. All look-up and checking happens here, not in a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxloom.errors import ModelError, printable, quoted
from onnxloom.graph.model import Graph, Node
from onnxloom.kernels.registry import Kernel, bind_kernel, invalid_node, kernel
from onnxloom.opset.functions import has_schema_body, schema_body
from onnxloom.opset.schemas import schema_of
from onnxloom.opset.subgraphs import check_subgraphs
from onnxloom.runtime.bodies import with_bodies
from onnxloom.runtime.plan import ABSENT, DISCARD, Plan, Step
from onnxloom.values import Value, type_of

Operators = Mapping[tuple[str, str], Kernel]
_MOST_CACHED_BODIES = 64


class Call(NamedTuple):
    """A step whose values still have names."""

    kernel: Kernel
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    label: str
    nested: bool = False


@dataclass(frozen=True)
class Planner:
    """Plans a graph as it is written, one step a node."""

    operators: Operators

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

    def plan(self, graph: Graph) -> Plan:
        return assemble(graph, (*graph.input_names, *graph.outer_names), map(self.call, graph.nodes))

    def call(self, node: Node) -> Call:
        function = self.function_for(node)
        if function is None:
            return Call(_SchemaFunction(node, self), node.inputs, node.outputs, (node,), "function body")
        label = f"numpy:{getattr(function, '__name__', 'kernel')}"
        bound = bind_kernel(function, node)
        bodies = {name: attribute.value for name, attribute in node.attributes.items() if attribute.graphs}
        if not bodies:
            return Call(bound, node.inputs, node.outputs, (node,), label)
        try:
            check_subgraphs(node)
        except ValueError as error:
            raise invalid_node(node, error) from None
        nested = with_bodies(bound, node, {name: (body, self.plan_body(node, body)) for name, body in bodies.items()})
        return Call(nested, (*node.inputs, *node.captured), node.outputs, (node,), label, nested=True)

    def plan_body(self, node: Node, body: Graph) -> Plan:
        return self.plan(body)


def assemble(graph: Graph, input_names: tuple[str, ...], calls: Iterable[Call]) -> Plan:
    """Gives each name a slot, and frees it after its last use. `graph` supplies the constants and the outputs."""
    calls = list(calls)
    slots = {name: index for index, name in enumerate(input_names, DISCARD + 1)}
    first_own = DISCARD + 1 + len(input_names)
    last_use = {name: index for index, call in enumerate(calls) for name in (*call.inputs, *call.outputs)}
    last_use |= dict.fromkeys(graph.output_names, len(calls))
    initial: list[Value] = []
    for name in last_use:
        if name and name not in slots:
            slots[name] = first_own + len(initial)
            initial.append(_constant(graph, name) if name in graph.initializers else None)
    steps = (
        Step(
            call.kernel,
            tuple(slots.get(name, ABSENT) for name in call.inputs),
            tuple(slots.get(name, DISCARD) for name in call.outputs),
            tuple({slots.get(name, DISCARD) for name in (*call.inputs, *call.outputs) if last_use[name] == index}),
            call.nodes,
            call.inputs,
            call.outputs,
            call.label,
            call.nested,
        )
        for index, call in enumerate(calls)
    )
    return Plan(tuple(steps), tuple(initial), input_names, tuple(slots.get(n, ABSENT) for n in graph.output_names))


def _constant(graph: Graph, name: str) -> Value:
    try:
        return graph.constant(name)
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
        return tuple(plan.run(inputs))

    def _plan(self, types: Sequence[Any]) -> Plan:
        body = schema_body(self._node, types)
        if body is None:
            raise ValueError("the operator is not defined for these inputs and attributes")
        if len(self._plans) >= _MOST_CACHED_BODIES:
            self._plans.clear()
        plan = self._plans[types] = self._planner.plan(body)
        return plan
