"""Numbers the seeded random nodes, so that each has one sequence however often it is planned."""

import itertools
from dataclasses import replace

from onnxloom.graph.builder import make_attribute
from onnxloom.graph.model import Graph, Node
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.opset.randomness import STREAM, may_draw
from onnxloom.passes.purity import OwnOperators


def with_numbered_streams(graph: Graph, own_operators: OwnOperators, *, seed_all: bool) -> Graph:
    """With `seed_all`, the nodes that have no seed of their own are numbered too."""
    numbers = itertools.count()

    def numbered_node(node: Node) -> Node:
        is_own = (node.domain, node.op_type) in own_operators
        if may_draw(node) and not is_own and (seed_all or "seed" in node.attributes):
            return replace(node, attributes={**node.attributes, STREAM: make_attribute(next(numbers))})
        return map_subgraphs(node, numbered) if node.attributes else node

    def numbered(inner: Graph) -> Graph:
        nodes = tuple(map(numbered_node, inner.nodes))
        return inner if nodes == inner.nodes else replace(inner, nodes=nodes)

    return numbered(graph)
