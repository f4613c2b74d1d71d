"""A prompt needs the logits of its last token only, so the product with the vocabulary takes that one alone."""

from collections import Counter
from dataclasses import replace

import numpy as np

from onnxloom.composites.facts import Facts
from onnxloom.composites.tape import COMPOSITE_OPSET
from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.model import Graph, Node, ValueInfo
from onnxloom.graph.order import ordered
from onnxloom.passes.purity import OwnOperators

_ELEMENT_WISE = ("Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh")
# Each row of the first input gives a row of the result.
_PRODUCTS = ("MatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "MatMulBnb4")
_RANK = 3


def with_last_token_only(graph: Graph, output: str, facts: Facts, own: OwnOperators) -> Graph:
    """`output` is (batch, tokens, vocabulary), and gets one token. The values on its way lose their meaning."""
    readers = Counter(name for node in graph.nodes for name in set(node.reads))
    readers.update(graph.output_names)
    builder, changed = GraphBuilder({"": COMPOSITE_OPSET}, Names(graph)), dict[Node, Node]()
    last = builder.constant([-1], np.int64)

    def has_tokens(name: str) -> bool:
        shape = facts.shape(name) or ()
        return len(shape) > 1 and shape[-2] != 1

    def shortened(name: str) -> str:
        node = graph.producers.get(name)
        if node is None or readers[name] > 1 or (node.domain, node.op_type) in own or not _is_by_token(node, facts):
            return builder.op("Gather", name, last, axis=-2)
        by_token = node.inputs if node.is_op(*_ELEMENT_WISE) else node.inputs[:1]
        sources = {source: shortened(source) for source in dict.fromkeys(by_token) if has_tokens(source)}
        changed[node] = replace(node, inputs=tuple(sources.get(source, source) for source in node.inputs))
        return name

    if not has_tokens(output) or shortened(output) != output:
        return graph
    gone = {node.outputs[0] for node in changed}
    return ordered(
        replace(
            graph,
            nodes=(*(changed.get(node, node) for node in graph.nodes), *builder.nodes),
            initializers={**graph.initializers, **builder.initializers},
            outputs=tuple(ValueInfo(info.name) if info.name in gone else info for info in graph.outputs),
            value_info=tuple(info for info in graph.value_info if info.name not in gone),
        )
    )


def _is_by_token(node: Node, facts: Facts) -> bool:
    shapes = [facts.shape(name) for name in node.inputs if name]
    if None in shapes or len(facts.shape(node.outputs[0]) or ()) != _RANK:
        return False
    if node.is_op(*_ELEMENT_WISE):
        return True
    # Only the weights may have more than one axis, for a scale or a zero point could be one of each row.
    has_row_settings = "Integer" in node.op_type and any(len(shape or ()) > 1 for shape in shapes[2:])
    return (
        node.op_type in _PRODUCTS
        and len(shapes[0] or ()) == _RANK
        and len(shapes[1] or ()) > 1
        and not has_row_settings
    )
