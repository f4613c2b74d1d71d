"""Tail duplication: moves the nodes that follow from an If into each of its branches."""

from collections.abc import Sequence
from dataclasses import replace

from onnxloom.graph.builder import make_node
from onnxloom.graph.model import ML, Graph, Node, ValueInfo
from onnxloom.graph.rewrite import map_subgraphs


def sunk_into_branches(
    branch: Node, later: Sequence[Node], outputs: Sequence[str]
) -> tuple[list[Node], Node, list[Node]]:
    """The `later` nodes that do not need the If, the If with most of the others inside it, and the rest.

    Both branches then define the same names, and so does the If.
    """
    before, sunk, after = list[Node](), list[Node](), list[Node]()
    inside = dict.fromkeys(filter(None, branch.outputs))
    behind = set[str]()
    for node in later:
        needs_branch = any(name in inside for name in node.reads)
        # Maps are made outside native code.
        if not behind.isdisjoint(node.reads) or (needs_branch and node.is_op("ZipMap", domain=ML)):
            after.append(node)
            behind.update(filter(None, node.outputs))
        elif needs_branch:
            sunk.append(node)
            inside.update(dict.fromkeys(filter(None, node.outputs)))
        else:
            before.append(node)
    needed = {*outputs, *(name for node in after for name in node.reads)}
    results = tuple(name for name in inside if name in needed)

    def extended(graph: Graph) -> Graph:
        pairs = zip(graph.output_names, branch.outputs, strict=False)
        copies = (make_node("Identity", [own], [name], branch.version) for own, name in pairs if name)
        return replace(graph, nodes=(*graph.nodes, *copies, *sunk), outputs=tuple(map(ValueInfo, results)))

    return before, replace(map_subgraphs(branch, extended), outputs=results), after
