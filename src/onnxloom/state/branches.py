"""Merged decoders, as optimum writes them: an If picks a branch for the prompt, or one that extends the past."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from onnxloom.graph.builder import make_node
from onnxloom.graph.model import Graph, Node, ValueInfo
from onnxloom.graph.order import ordered
from onnxloom.graph.rewrite import with_unique_names
from onnxloom.passes.purity import OwnOperators
from onnxloom.state.updates import find_updates


class Branches(NamedTuple):
    """`graphs` has the model as it is where the input `flag` is false, and where it is true."""

    flag: ValueInfo
    graphs: tuple[Graph, Graph]


def branches_of(graph: Graph, pairs: Mapping[str, str], own: OwnOperators) -> Branches | None:
    """If an input picks between branches, and one of them updates a cache."""
    flags = {info.name: info for info in graph.inputs if info.name not in pairs and info.name not in graph.initializers}
    graph = with_unique_names(graph)
    for node in graph.nodes:
        if node.is_op("If") and node.inputs[0] in flags and ("", "If") not in own:
            bodies = [node.attributes[name].value for name in ("else_branch", "then_branch")]
            if any(body.inputs or len(body.outputs) != len(node.outputs) for body in bodies):
                continue
            otherwise, then = (_inlined(graph, node, body) for body in bodies)
            if find_updates(then, pairs, own) or find_updates(otherwise, pairs, own):
                return Branches(flags[node.inputs[0]], (otherwise, then))
    return None


def _inlined(graph: Graph, node: Node, body: Graph) -> Graph:
    wires = zip(body.output_names, node.outputs, strict=True)
    ends = (make_node("Identity", [source], [name], node.version) for source, name in wires if name)
    return ordered(
        replace(
            graph,
            nodes=(*(other for other in graph.nodes if other is not node), *body.nodes, *ends),
            initializers={**graph.initializers, **body.initializers},
            value_info=(*graph.value_info, *body.value_info),
        )
    )
