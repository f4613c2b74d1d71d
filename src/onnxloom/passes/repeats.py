"""Computes each value once: drops Identity nodes, and nodes that repeat an earlier one."""

from collections import ChainMap
from collections.abc import Hashable, MutableMapping
from dataclasses import replace

import numpy as np

from onnxloom.graph.builder import make_node
from onnxloom.graph.model import Attribute, Graph, Node
from onnxloom.graph.rewrite import map_subgraphs, redirect
from onnxloom.passes.purity import OwnOperators, is_pure

# Larger arrays count as equal only if they are the same object.
_LARGEST_COMPARED = 1024


def merge_repeats(graph: Graph, opset: int, own_operators: OwnOperators = ()) -> Graph:
    """`graph`, whose names must be unique. The outputs of every graph keep their names."""

    def merged(graph: Graph, outer: MutableMapping[Hashable, tuple[str, ...]]) -> Graph:
        seen, sources, nodes = ChainMap({}, outer), {}, []
        outputs, inputs = set(graph.output_names), set(graph.input_names)
        for name, tensor in graph.initializers.items():
            if name not in inputs and isinstance(tensor, np.ndarray):
                (sources[name],) = seen.setdefault(_array_key(tensor), (name,))
        sources = {name: source for name, source in sources.items() if name != source and name not in outputs}
        for node in graph.nodes:
            node = map_subgraphs(redirect(node, sources), lambda body: merged(body, seen))
            earlier = node.outputs
            if is_pure(node, own_operators):
                earlier = node.inputs if node.is_op("Identity") else seen.setdefault(_node_key(node), node.outputs)
            if earlier is node.outputs or (node.is_op("Identity") and node.outputs[0] in outputs):
                nodes.append(node)
                continue
            for name, source in zip(node.outputs, earlier, strict=True):
                if name in outputs:
                    nodes.append(make_node("Identity", [source], [name], opset, name=node.name))
                elif name:
                    sources[name] = source
        return replace(graph, nodes=tuple(nodes))

    return merged(graph, {})


def _node_key(node: Node) -> Hashable:
    attributes = frozenset((name, _attribute_key(attribute)) for name, attribute in node.attributes.items())
    wanted = tuple(map(bool, node.outputs))
    return node.domain, node.op_type, node.version, node.double_outputs, node.inputs, wanted, attributes


def _attribute_key(attribute: Attribute) -> Hashable:
    value = attribute.value
    if isinstance(value, np.ndarray):
        return _array_key(value)
    # The text of a float tells 0.0 from -0.0.
    return repr(value) if isinstance(value, int | float | str) else attribute


def _array_key(array: np.ndarray) -> Hashable:
    if array.size > _LARGEST_COMPARED or array.dtype.hasobject:
        return id(array)
    return array.dtype, array.shape, array.tobytes()
