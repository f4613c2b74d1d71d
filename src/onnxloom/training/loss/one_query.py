"""Attention with one query needs no keys and no values: `q (x W)'` is `(q W') x'`, and `p (x W)` is `(p x) W`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxloom.composites.facts import Facts
from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.model import Graph, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.training.loss.arithmetic import OPSETS

# The orders in which a product takes the axes (batch, tokens, heads, features of a head).
_KEYS, _VALUES = (0, 2, 3, 1), (0, 2, 1, 3)


class _Heads(NamedTuple):
    """`(states @ weights + bias) * factors`, cut into heads of the `sizes` (count, features), with axes in `order`."""

    states: str
    weights: str
    bias: str | None
    factors: list[str]
    sizes: tuple[int, int]
    order: tuple[int, ...]


def without_keys_and_values(graph: Graph) -> Graph:
    """The nodes that made them stay, for whatever else reads them or their shapes."""
    facts, builder = Facts(graph), GraphBuilder(OPSETS, Names(graph))
    for node in graph.nodes:
        rows = facts.shape(node.inputs[0]) or () if node.is_op("MatMul") else ()
        if len(rows) == 4 and rows[2] == 1 and (heads := _heads_of(graph, facts, node.inputs[1])):
            builder.alias(_product(builder, node.inputs[0], heads), node.outputs[0])
        else:
            builder.nodes.append(node)
    return replace(graph, nodes=tuple(builder.nodes), initializers={**graph.initializers, **builder.initializers})


def _heads_of(graph: Graph, facts: Facts, name: str) -> _Heads | None:
    order: tuple[int, ...] = (0, 1, 2, 3)
    factors: list[str] = []
    while (node := graph.producers.get(name)) and len(facts.shape(name) or ()) == 4:
        if node.is_op("Transpose") and (permutation := attribute_value(node, "perm")):
            name, order = node.inputs[0], tuple(permutation[axis] for axis in order)
        elif node.is_op("Mul") and facts.shape(node.inputs[1]) in ((), (1,)):
            name, factors = node.inputs[0], [*factors, node.inputs[1]]
        else:
            break
    if not (node and node.is_op("Reshape") and order in (_KEYS, _VALUES)):
        return None
    whole, cut = facts.shape(node.inputs[0]) or (), facts.shape(name) or ()
    if (len(whole), len(cut)) != (3, 4) or None in cut or whole[:2] != cut[:2]:
        return None
    product, bias = _without_bias(graph, facts, node.inputs[0])
    if not (product and product.is_op("MatMul") and all(isinstance(size, int) and size for size in cut[2:])):
        return None
    states, weights = product.inputs
    is_layer = (facts.shape(weights) or ())[1:] == whole[2:] and len(facts.shape(states) or ()) == 3
    return _Heads(states, weights, bias, factors, cut[2:], order) if is_layer else None


def _without_bias(graph: Graph, facts: Facts, name: str) -> tuple[Node | None, str | None]:
    """The node that makes `name` but for a bias, and that bias."""
    node = graph.producers.get(name)
    if node and node.is_op("Add"):
        for value, bias in (node.inputs, node.inputs[::-1]):
            if facts.shape(bias) == (facts.shape(name) or ())[-1:]:
                return graph.producers.get(value), bias
    return node, None


def _product(builder: GraphBuilder, row: str, heads: _Heads) -> str:
    """`row` is (batch, heads, 1, terms). All heads meet the states in one product, and all samples the weights."""
    op, (count, width) = builder.op, heads.sizes

    def moved(name: str, *order: int) -> str:
        return op("Transpose", name, perm=list(order))

    def integers(*values: int) -> str:
        return builder.constant(values, np.int64)

    weights = op("Reshape", heads.weights, integers(1, -1, count, width))
    states = op("Unsqueeze", heads.states, integers(1))
    bias = heads.bias and op("Reshape", heads.bias, integers(count, 1, width))
    if heads.order == _KEYS:
        sought = op("MatMul", moved(row, 2, 1, 0, 3), moved(weights, 0, 2, 3, 1))
        result = moved(op("MatMul", states, moved(sought, 2, 0, 3, 1)), 0, 3, 1, 2)
        offset = bias and op("ReduceSum", op("Mul", row, bias), integers(3))
    else:
        mixed = op("MatMul", moved(row, 0, 2, 1, 3), states)
        result = moved(op("MatMul", moved(mixed, 1, 2, 0, 3), moved(weights, 0, 2, 1, 3)), 2, 1, 0, 3)
        offset = bias and op("Mul", op("ReduceSum", row, integers(3)), bias)
    result = op("Add", result, offset) if offset else result
    for factor in heads.factors:
        result = op("Mul", result, factor)
    return result
