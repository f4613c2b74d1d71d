"""Where a node stands among nested subgraphs, in terms that the graph and its runs share."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from onnxloom.executable.plan import NodeLike, Observer
from onnxloom.graph.model import Graph, Node
from onnxloom.values import Value

# For each node that holds the subgraph, from the outside in: its first output, and the attribute's name.
Path: TypeAlias = tuple[tuple[str, str], ...]
# Runs a session on fixed feeds under an observer, and gives the values that the run ends with.
ObservedRun: TypeAlias = Callable[[Observer], Mapping[str, Value]]


def first_output(node: NodeLike) -> str:
    """It tells a node from the others of its graph, which the node's own name need not do."""
    return next(filter(None, node.outputs), "")


def node_label(node: NodeLike) -> str:
    return node.name or first_output(node)


def subgraphs_of(node: Node, path: Path) -> Iterator[tuple[str, Graph, Path]]:
    """Each subgraph of the node at `path`, with the name of its attribute and its own path."""
    for name, attribute in node.attributes.items():
        for graph in attribute.graphs:
            yield name, graph, (*path, (first_output(node), name))
