"""Where a node stands among nested subgraphs, in terms that the graph and its runs share."""

from collections.abc import Iterator
from typing import TypeAlias

from onnxloom.executable.plan import NodeLike
from onnxloom.graph.model import Graph, Node

# For each node that holds the subgraph, from the outside in: its first output, and the attribute's name.
Path: TypeAlias = tuple[tuple[str, str], ...]


def first_output(node: NodeLike) -> str:
    """It tells a node from the others of its graph, which the node's own name need not do."""
    return next(filter(None, node.outputs), "")


def node_label(node: NodeLike) -> str:
    return node.name or first_output(node)


def nodes_of(graph: Graph, path: Path = ()) -> Iterator[tuple[Node, Path]]:
    """Every node at any depth, with the path of its graph."""
    for node in graph.nodes:
        yield node, path
        for _, body, inner in subgraphs_of(node, path):
            yield from nodes_of(body, inner)


def subgraphs_of(node: Node, path: Path) -> Iterator[tuple[str, Graph, Path]]:
    """Each subgraph of the node at `path`, with the name of its attribute and its own path."""
    for name, attribute in node.attributes.items():
        for graph in attribute.graphs:
            yield name, graph, (*path, (first_output(node), name))
