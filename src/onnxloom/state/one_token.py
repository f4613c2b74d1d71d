"""Where only one token of a value is read, the work that leads to it is done for that token alone."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from onnxloom.composites.facts import Facts
from onnxloom.composites.tape import COMPOSITE_OPSET
from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.model import Graph, Node, ValueInfo
from onnxloom.graph.order import ordered
from onnxloom.graph.rewrite import redirect
from onnxloom.passes.purity import OwnOperators

_ELEMENT_WISE = ("Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh")
# Each row of the first input gives a row of the result.
_PRODUCTS = ("MatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "MatMulBnb4")
_RANK = 3


def with_last_token_only(graph: Graph, output: str, facts: Facts, own: OwnOperators) -> Graph:
    """A prompt needs the logits of its last token only, so the product with the vocabulary takes that one alone."""

    def is_by_token(node: Node) -> bool:
        is_known = node.is_op(*_ELEMENT_WISE) or is_product_by_token(node, facts)
        return is_known and (node.domain, node.op_type) not in own

    is_read = any(output in node.reads for node in graph.nodes)
    return graph if is_read else with_one_token(graph, output, -1, facts, is_by_token)


def with_one_token(graph: Graph, value: str, place: int, facts: Facts, is_by_token: Callable[[Node], bool]) -> Graph:
    """`value` is (batch, tokens, features), and gets only the token at `place`.

    So do the nodes on its way that are `is_by_token` and serve nothing else, whose values lose their meaning.
    """
    readers = Counter(name for node in graph.nodes for name in set(node.reads))
    readers.update(graph.output_names)

    def has_tokens(name: str) -> bool:
        shape = facts.shape(name) or ()
        return len(shape) > 1 and shape[-2] != 1

    def sources_of(node: Node) -> list[str]:
        return list(filter(has_tokens, dict.fromkeys(node.inputs[:1] if node.op_type in _PRODUCTS else node.inputs)))

    # For each value, how many of its readers need only the one token.
    content, shortened = Counter({value: readers[value]}), list[Node]()
    for node in reversed(graph.nodes):
        name = node.outputs[0] if node.outputs else ""
        if not (content[name] and content[name] == readers[name] and has_tokens(name)):
            continue
        are_known = all(facts.shape(source) is not None for source in node.inputs if source)
        is_square = node.op_type in _PRODUCTS and node.inputs[0] in node.inputs[1:]
        if are_known and len(facts.shape(name) or ()) == _RANK and is_by_token(node) and not is_square:
            shortened.append(node)
            content.update(sources_of(node))
    if not shortened:
        return graph
    builder, gone = GraphBuilder({"": COMPOSITE_OPSET}, Names(graph)), {node.outputs[0] for node in shortened}
    index = builder.constant([place], np.int64)

    @cache
    def one_of(name: str) -> str:
        return name if name in gone else builder.op("Gather", name, index, axis=-2)

    changed = {node: redirect(node, {name: one_of(name) for name in sources_of(node)}) for node in shortened}
    return ordered(
        replace(
            graph,
            nodes=(*(changed.get(node, node) for node in graph.nodes), *builder.nodes),
            initializers={**graph.initializers, **builder.initializers},
            outputs=tuple(ValueInfo(info.name) if info.name in gone else info for info in graph.outputs),
            value_info=tuple(info for info in graph.value_info if info.name not in gone),
        )
    )


def is_product_by_token(node: Node, facts: Facts) -> bool:
    shapes = [facts.shape(name) or () for name in node.inputs if name]
    # Only the weights may have more than one axis, for a scale or a zero point could be one of each row.
    has_row_settings = "Integer" in node.op_type and any(len(shape) > 1 for shape in shapes[2:])
    return node.op_type in _PRODUCTS and len(shapes[0]) == _RANK and len(shapes[1]) > 1 and not has_row_settings
