"""Operators that are differentiated through their composite, or the function body in their schema."""

from onnxloom.composites.registry import Composite
from onnxloom.gradients.registry import Expansion, SweepStep
from onnxloom.gradients.upgrade import raised_graph
from onnxloom.opset.functions import composites, schema_body


def expand_schema_body(step: SweepStep) -> Expansion:
    tape, node = step.tape, step.node
    if isinstance(composite := composites.find(node), Composite):
        return Expansion(composite.expand(node, step.inputs))
    body = schema_body(node, [tape.facts.declared_type(name) if name else None for name in node.inputs])
    if body is None:
        raise ValueError("its function body needs element types or sizes that the model does not declare")
    return Expansion(tape.inline(raised_graph(body, tape.opset), step.inputs))
