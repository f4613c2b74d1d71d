"""Moves what does not change from turn to turn out of the bodies of loops."""

from dataclasses import replace

from onnxloom.graph.model import Graph, Node
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.passes.purity import OwnOperators, is_pure

# A loop may make no turn, so only operators that no value can make fail or grow may run before it.
_HARMLESS = frozenset(
    """Abs Add And Concat Cos Equal Erf Exp Flatten Gemm Greater Identity Less Log MatMul Max Min Mul Neg Not Or Pow
    Reciprocal ReduceMean ReduceSum ReduceSumSquare Relu Shape Sigmoid Sin Softmax Sqrt Sub Tanh Transpose Unsqueeze
    Where""".split()  # noqa: SIM905
)


def hoist_invariants(graph: Graph, own_operators: OwnOperators = ()) -> Graph:
    """`graph`, whose names must be unique, with such nodes standing before their loop."""
    nodes: list[Node] = []
    initializers = dict(graph.initializers)

    def thinned(body: Graph) -> Graph:
        # A body's outputs must stay its own values.
        changing, kept, needed = {*body.input_names, *body.output_names}, [], set[str]()
        for node in body.nodes:
            steady = changing.isdisjoint((*node.reads, *filter(None, node.outputs)))
            if steady and not node.domain and node.op_type in _HARMLESS and is_pure(node, own_operators):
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
