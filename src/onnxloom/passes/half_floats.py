"""Keeps float32 between the nodes of a 16-bit graph, as onnxruntime does on a CPU. An explicit Cast still rounds."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from onnxloom.graph.builder import Names, make_node
from onnxloom.graph.element_types import HALVES, code_of
from onnxloom.graph.model import Graph, Node
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.opset.randomness import RANDOM_OPERATORS
from onnxloom.opset.schemas import attribute_value, schema_of
from onnxloom.passes.purity import OwnOperators
from onnxloom.shapes.inference import GraphShapes, infer_graph
from onnxloom.shapes.result import OnnxKind, ShapeResult
from onnxloom.values import DType

_HALF_CODES = frozenset(map(code_of, HALVES))
# What these give depends on the very type of an input, or has a type that an attribute sets.
_TYPED = (
    *("BitCast", "CastLike", "DequantizeLinear", "DequantizePacked", "EyeLike", "GatherBlockQuantized"),
    *("QuantizeLinear", *RANDOM_OPERATORS),
)


def with_wide_intermediates(graph: Graph, opset: int, own_operators: OwnOperators = ()) -> Graph:
    """Every value keeps its name and type, as a Cast of its float32 twin that is dead unless someone asks for it."""
    if not any(map(_mentions_halves, graph.walk())):
        return graph
    shapes = infer_graph(graph, lenient=True, rules=dict.fromkeys(own_operators, lambda *_, **__: None))
    return _Widener(Names(graph), opset, own_operators, shapes).graph(graph, shapes)


def _mentions_halves(graph: Graph) -> bool:
    values = [attribute.value for node in graph.nodes for attribute in node.attributes.values()]
    typed = (*graph.initializers.values(), *(info.type for info in graph.inputs), *values)
    codes = (node.attributes[name].value for node in graph.nodes for name in ("to", "dtype") if name in node.attributes)
    return any(getattr(x, "dtype", None) in HALVES for x in typed) or any(code in _HALF_CODES for code in codes)


class _Widener:
    def __init__(self, names: Names, opset: int, own_operators: OwnOperators, shapes: GraphShapes) -> None:
        self._names, self._opset, self._own_operators, self._shapes = names, opset, own_operators, shapes

    def graph(self, graph: Graph, results: Mapping[str, ShapeResult]) -> Graph:
        halves = {name: r.dtype for name, r in results.items() if r.dtype is not None and r.dtype in HALVES}
        reading = (node for node in graph.nodes if not halves.keys().isdisjoint(node.inputs))
        chosen = {node for node in reading if self._takes_float32(node, graph, results)}
        twins, nodes = dict[str, str](), list[Node]()
        for node in graph.nodes:
            if node in chosen:
                nodes += self._widened(node, halves, twins)
            else:
                nodes.append(map_subgraphs(node, lambda body: self.graph(body, self._shapes.of(body))))
        return replace(graph, nodes=tuple(nodes))

    def _takes_float32(self, node: Node, graph: Graph, results: Mapping[str, ShapeResult]) -> bool:
        if (node.domain, node.op_type) in self._own_operators or schema_of(node) is None or any(node.subgraphs):
            return False
        if node.is_op("Cast"):  # Only one to another type that is no wider asks for rounding.
            return results[node.outputs[0]].dtype in (results[node.inputs[0]].dtype, np.float32, np.float64)
        if node.op_type in _TYPED or attribute_value(node, "stash_type") in _HALF_CODES:
            return False
        # Widening a table of embeddings would cost more than the look-up.
        if node.is_op("Gather") and node.inputs[0] in graph.initializers:
            return False
        # A decoder's cache would be copied twice.
        if node.is_op("Concat") and node.inputs[0] in graph.input_names and node.outputs[0] in graph.output_names:
            return False
        found = (results.get(name, ShapeResult()) for name in (*node.inputs, *node.outputs) if name)
        return all(result.kind is OnnxKind.TENSOR and result.dtype is not None for result in found)

    def _widened(self, node: Node, halves: Mapping[str, DType], twins: dict[str, str]) -> Iterator[Node]:
        for name in filter(halves.__contains__, node.inputs):
            if name not in twins:
                twins[name] = self._names.fresh(f"{name}_float32")
                yield make_node("Cast", [name], [twins[name]], self._opset, to=TensorProto.FLOAT)
        made = {name: self._names.fresh(f"{name}_float32") for name in node.outputs if name in halves}
        twins |= made
        inputs, outputs = (tuple(twins.get(name, name) for name in names) for names in (node.inputs, node.outputs))
        is_done = node.is_op("Cast") and (made or attribute_value(node, "to") == TensorProto.FLOAT)
        node = replace(node, op_type="Identity", attributes={}) if is_done else node
        yield replace(node, inputs=inputs, outputs=outputs)
        for name, twin in made.items():
            yield make_node("Cast", [twin], [name], self._opset, to=code_of(halves[name]))
