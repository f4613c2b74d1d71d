"""The portable passes, whose result is still standard ONNX."""

from collections.abc import Mapping

from onnxloom.graph.model import Graph
from onnxloom.graph.rewrite import with_unique_names
from onnxloom.opset.schemas import newest_opsets
from onnxloom.passes.fold import fold_constants, fold_shapes
from onnxloom.passes.hoist import hoist_invariants
from onnxloom.passes.prune import prune
from onnxloom.passes.purity import OwnOperators
from onnxloom.passes.repeats import merge_repeats
from onnxloom.passes.tokens import number_tokens


def simplify(
    graph: Graph, opsets: Mapping[str, int], own_operators: OwnOperators = (), *, for_compiler: bool = False
) -> Graph:
    """An equal graph with constants and fixed shapes folded, loops thinned, and no repeated or dead node.

    Constants become initializers, which a file may hold apart from its inputs from IR version 4 on. The compiler
    follows shapes by itself, would rather have fast weights than small ones, and takes private operators.
    """
    graph = prune(with_unique_names(graph))
    if not for_compiler:
        graph = prune(fold_shapes(graph, own_operators))
    graph = fold_constants(graph, own_operators, widen_weights=for_compiler)
    graph = hoist_invariants(graph, own_operators)
    graph = merge_repeats(graph, opsets.get("", newest_opsets()[""]), own_operators)
    return prune(number_tokens(graph, own_operators) if for_compiler else graph)
