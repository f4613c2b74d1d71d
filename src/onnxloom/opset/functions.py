"""Function bodies with their attributes bound: local functions, composites, and the bodies in operators' schemas."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from onnxloom.graph.load import read_function
from onnxloom.graph.model import Attribute, Function, Graph, Node
from onnxloom.graph.rewrite import map_subgraphs, redirect
from onnxloom.graph.save import write_node
from onnxloom.graph.type_protos import write_type
from onnxloom.opset.registry import Registry
from onnxloom.opset.schemas import attributes_of, newest_opsets, schema_of
from onnxloom.values import ValueType

# An entry takes a node and the types of its inputs, and gives a body.
composites = Registry("onnxloom.composites")


def bound_body(function: Function, call: Node) -> Graph:
    """The body as `call` runs it: references resolved, and omitted inputs omitted inside too.

    Its inputs are the function's first `len(call.inputs)`. Raises ValueError if the call does not fit.
    """
    body = function.body
    if len(call.inputs) > len(body.inputs) or len(call.outputs) > len(body.outputs):
        raise ValueError(f"the function takes {len(body.inputs)} inputs and gives {len(body.outputs)} outputs")
    values = {name: default for name, default in function.attributes.items() if default} | attributes_of(call)
    given = dict(zip(body.input_names, call.inputs, strict=False))
    omitted = {name: "" for name in body.input_names if not given.get(name)}
    nodes = tuple(redirect(node, omitted) for node in _resolve_references(body, values).nodes)
    return replace(body, nodes=nodes, inputs=body.inputs[: len(call.inputs)], outputs=body.outputs[: len(call.outputs)])


def _resolve_references(graph: Graph, values: Mapping[str, Attribute]) -> Graph:
    def resolve(node: Node) -> Node:
        node = map_subgraphs(node, lambda subgraph: _resolve_references(subgraph, values))
        if not any(attribute.reference for attribute in node.attributes.values()):
            return node
        resolved = {name: values.get(a.reference) if a.reference else a for name, a in node.attributes.items()}
        return replace(node, attributes={name: attribute for name, attribute in resolved.items() if attribute})

    return replace(graph, nodes=tuple(map(resolve, graph.nodes)))


def has_schema_body(node: Node) -> bool:
    """Whether the operator is defined by simpler ones, in its schema or as a composite."""
    if (schema := schema_of(node)) is None:
        return False
    standard = schema.standard
    in_schema = standard and (standard.has_function or standard.has_context_dependent_function)  # type: ignore[attr-defined]
    return bool(in_schema or composites.find(node))


def schema_body(node: Node, input_types: Sequence[ValueType | None]) -> Graph | None:
    """The bound body of `node`: its composite, or else the schema's, or None. Some depend on the inputs' types.

    The body's nodes may be of a later opset than `node`; each carries its own version. A composite raises ValueError
    if the node is invalid.
    """
    schema = schema_of(node)
    if schema and (composite := composites.find(node)):
        return composite(node, input_types)
    if schema is None or schema.standard is None:
        return None
    standard = schema.standard
    if fixed := standard.function_opset_versions:  # type: ignore[attr-defined]
        data = standard.get_function_with_opset_version(_nearest(fixed, node.version))  # type: ignore[attr-defined]
    elif dependent := standard.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        data = standard.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            _nearest(dependent, node.version),
            write_node(node, onnx.NodeProto()).SerializeToString(),
            [write_type(value_type, onnx.TypeProto()).SerializeToString() for value_type in input_types],
        )
    else:
        return None
    if not data:
        return None
    proto = onnx.FunctionProto.FromString(data)
    # A body made for one node lists every output of the operator, but computes only those that the node asks for.
    written = {*proto.input, *(name for inner in proto.node for name in inner.output)}
    proto.output[:] = [name if name in written else "" for name in proto.output]
    return bound_body(read_function(proto, newest_opsets()), node)


def _nearest(versions: Sequence[int], version: int) -> int:
    return max((candidate for candidate in versions if candidate <= version), default=min(versions))
