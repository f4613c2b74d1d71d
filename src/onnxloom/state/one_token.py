"""Where only one token of a value is read, the work that leads to it is done for that token alone."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from onnxloom.composites.facts import Facts
from onnxloom.composites.tape import COMPOSITE_OPSET
from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.model import Graph, Node, ValueInfo
from onnxloom.graph.order import ordered
from onnxloom.graph.rewrite import redirect
from onnxloom.opset.schemas import attribute_value
from onnxloom.passes.purity import OwnOperators

_ELEMENT_WISE = ("Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh")
# Each row of the first input gives a row of the result.
_PRODUCTS = ("MatMul", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "MatMulBnb4")
_RANK = 3


class _Tokens(NamedTuple):
    """Their axis in a value, and in each of the values that it is made from. Axes count from the end."""

    axis: int
    sources: dict[str, int]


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
    Such a node mixes nothing but its last axis, or it is a Transpose or a Reshape.
    """
    shortened = _shortened(graph, value, facts, is_by_token) if len(facts.shape(value) or ()) == _RANK else {}
    if not shortened:
        return graph
    builder = GraphBuilder({"": COMPOSITE_OPSET}, Names(graph))
    index = builder.constant([place], np.int64)

    @cache
    def one_of(name: str, axis: int) -> str:
        return name if name in shortened else builder.op("Gather", name, index, axis=axis)

    @cache
    def count_of(name: str, axis: int) -> str:
        """How many tokens it had."""
        if name not in shortened:
            return builder.op("Shape", name, start=axis, end=axis + 1)
        counts = [count_of(*source) for source in shortened[name].sources.items()]
        return counts[0] if len(counts) == 1 else builder.op("Max", *counts)

    def changed(node: Node) -> Node:
        if node.is_op("Shape") and (name := node.inputs[0]) in shortened:
            axis = shortened[name].axis
            sizes = builder.op("Concat", count_of(name, axis), builder.constant([1] * (-axis - 1), np.int64), axis=0)
            return redirect(node, {name: builder.op("Expand", name, sizes)})
        if not node.outputs or node.outputs[0] not in shortened:
            return node
        axis, sources = shortened[node.outputs[0]]
        inputs = {name: one_of(name, own) for name, own in sources.items()}
        if node.is_op("Reshape"):
            is_tokens = builder.constant(np.arange(-len(facts.shape(node.outputs[0]) or ()), 0) == axis, np.bool_)
            inputs[node.inputs[1]] = builder.op("Where", is_tokens, builder.constant(1, np.int64), node.inputs[1])
        return redirect(node, inputs)

    nodes = [changed(node) for node in graph.nodes]
    return ordered(
        replace(
            graph,
            nodes=(*nodes, *builder.nodes),
            initializers={**graph.initializers, **builder.initializers},
            outputs=tuple(ValueInfo(info.name) if info.name in shortened else info for info in graph.outputs),
            value_info=tuple(info for info in graph.value_info if info.name not in shortened),
        )
    )


def _shortened(graph: Graph, value: str, facts: Facts, is_by_token: Callable[[Node], bool]) -> dict[str, _Tokens]:
    """The values of which only one token is needed."""
    readers = Counter(name for node in graph.nodes if not node.is_op("Shape") for name in set(node.reads))
    readers.update(graph.output_names)
    # For each value, how many of its readers need only the one token of each axis.
    content = defaultdict[str, Counter[int]](Counter, {value: Counter({-2: readers[value]})})
    shortened = {}
    for node in reversed(graph.nodes):
        if not node.outputs or (name := node.outputs[0]) not in content:
            continue
        ((axis, count),) = content[name].most_common(1)
        shape = facts.shape(name) or ()
        are_known = all(facts.shape(source) is not None for source in node.inputs if source)
        is_needless = count == readers[name] and len(shape) >= _RANK and shape[axis] != 1
        if is_needless and are_known and is_by_token(node) and (sources := _sources(node, axis, facts)):
            shortened[name] = _Tokens(axis, sources)
            for source, own in sources.items():
                content[source][own] += 1
    return shortened


def _sources(node: Node, axis: int, facts: Facts) -> dict[str, int]:
    """The inputs that the tokens on `axis` of its result come from, and their axis in each. Empty if they are mixed."""
    first = node.inputs[0]
    before, after = facts.shape(first) or (), facts.shape(node.outputs[0]) or ()
    position = len(after) + axis
    if node.op_type in _PRODUCTS:
        return {first: axis} if axis == -2 and first not in node.inputs[1:] else {}
    if node.is_op("Transpose"):
        own = (attribute_value(node, "perm") or range(len(after))[::-1])[position] - len(before)
    elif node.is_op("Reshape"):
        leading = after[: position + 1]
        own = position - len(before) if None not in leading and before[: position + 1] == leading else -1
    else:
        shapes = {name: facts.shape(name) or () for name in node.inputs if name}
        return {name: axis for name, shape in shapes.items() if len(shape) >= -axis and shape[axis] != 1}
    return {first: own} if own < -1 else {}


def is_product_by_token(node: Node, facts: Facts) -> bool:
    shapes = [facts.shape(name) or () for name in node.inputs if name]
    # Only the weights may have more than one axis, for a scale or a zero point could be one of each row.
    has_row_settings = "Integer" in node.op_type and any(len(shape) > 1 for shape in shapes[2:])
    return node.op_type in _PRODUCTS and len(shapes[0]) >= _RANK and len(shapes[1]) > 1 and not has_row_settings
