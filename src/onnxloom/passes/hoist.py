"""Moves what does not change from turn to turn out of the bodies of loops."""

from dataclasses import replace

from onnxloom.graph.model import Graph, Node
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.opset.traits import Trait, has_trait
from onnxloom.passes.purity import OwnOperators, is_pure


def hoist_invariants(graph: Graph, own_operators: OwnOperators = ()) -> Graph:
    """`graph`, whose names must be unique, with such nodes standing before their loop."""
    nodes: list[Node] = []
    initializers = dict(graph.initializers)

    def thinned(body: Graph) -> Graph:
        # A body's outputs must stay its own values.
        changing, kept, needed = {*body.input_names, *body.output_names}, [], set[str]()
        for node in body.nodes:
            steady = changing.isdisjoint((*node.reads, *filter(None, node.outputs)))
            # The loop may make no turn.
            if steady and has_trait(node, Trait.SPECULATABLE) and is_pure(node, own_operators):
                nodes.append(node)
                needed.update(node.reads)
            else:
                kept.append(node)
                changing.update(node.outputs)
        initializers.update({name: tensor for name, tensor in body.initializers.items() if name in needed})
        own = {name: tensor for name, tensor in body.initializers.items() if name not in needed}
        return replace(body, nodes=tuple(kept), initializers=own)

    for node in graph.nodes:
        node = map_subgraphs(node, lambda body: hoist_invariants(body, own_operators))
        loops = node.is_op("Loop", "Scan", "SequenceMap") and ("", node.op_type) not in own_operators
        node = map_subgraphs(node, thinned) if loops else node
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), initializers=initializers)
