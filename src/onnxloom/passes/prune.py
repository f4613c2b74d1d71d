"""Drops what the outputs do not need."""

from dataclasses import replace

from onnxloom.graph.model import Graph
from onnxloom.graph.rewrite import map_subgraphs


def prune(graph: Graph) -> Graph:
    """`graph` without dead nodes and initializers, at any depth. Its inputs stay."""
    needed, nodes = set(graph.output_names), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node := map_subgraphs(node, prune))
            needed.update(node.reads)
    needed.update(graph.input_names)
    return replace(
        graph,
        nodes=tuple(reversed(nodes)),
        initializers={name: tensor for name, tensor in graph.initializers.items() if name in needed},
        value_info=tuple(info for info in graph.value_info if info.name in needed),
    )
