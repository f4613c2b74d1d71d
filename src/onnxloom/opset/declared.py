"""Finds the ai.onnx.ml nodes that an export needs in float64, although their schemas give float32."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import ML, Graph, Node
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.opset.schemas import attribute_value, schema_of
from onnxloom.values import TensorType


def mark_double_outputs(graph: Graph) -> Graph:
    """Sets `double_outputs` where a float32 output is declared float64, or must have the type of a float64 value."""
    nodes = [map_subgraphs(node, mark_double_outputs) for node in graph.nodes]
    if any(node.domain == ML for node in nodes):
        doubles = _doubles(graph)
        nodes = [
            replace(node, double_outputs=True) if doubles.intersection(_float_outputs(node)) else node for node in nodes
        ]
    changed = any(new is not old for new, old in zip(nodes, graph.nodes, strict=True))
    return replace(graph, nodes=tuple(nodes)) if changed else graph


def _float_outputs(node: Node) -> list[str]:
    return [name for name, formal in _formal_types(node) if formal == "tensor(float)"] if node.domain == ML else []


def _formal_types(node: Node, inputs: bool = False) -> Iterator[tuple[str, str]]:
    """Each value of the node with its type in the schema: a variable such as T, or a fixed type."""
    schema = schema_of(node)
    if schema and schema.standard:
        formals = schema.standard.inputs if inputs else schema.standard.outputs
        for position, name in enumerate(node.inputs if inputs else node.outputs):
            if name and formals and (formal := formals[min(position, len(formals) - 1)]).is_homogeneous:
                yield name, formal.type_str


def _doubles(graph: Graph) -> set[str]:
    peers = defaultdict(list)
    found = {name for name, tensor in graph.initializers.items() if tensor.dtype == np.float64}
    found |= {name for name, t in graph.declared_types.items() if isinstance(t, TensorType) and t.dtype == np.float64}
    for node in graph.nodes:
        groups = defaultdict(list)
        for name, formal in (*_formal_types(node, inputs=True), *_formal_types(node)):
            if "(" not in formal:
                groups[formal].append(name)
                peers[name].append(groups[formal])
        if node.is_op("Cast") and attribute_value(node, "to") == code_of(np.float64):
            found.update(node.outputs)
    pending = list(found)
    while pending:
        for group in peers[pending.pop()]:
            pending += (fresh := set(group) - found)
            found |= fresh
    return found
