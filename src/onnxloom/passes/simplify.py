"""The portable passes, whose result is still standard ONNX."""

from collections.abc import Mapping

from onnxloom.graph.model import Graph, Node
from onnxloom.graph.rewrite import with_unique_names
from onnxloom.opset.schemas import newest_opsets
from onnxloom.passes.fold import fold_constants, fold_shapes
from onnxloom.passes.hoist import hoist_invariants
from onnxloom.passes.masked_attention import with_masked_attention
from onnxloom.passes.prune import prune
from onnxloom.passes.purity import OwnOperators
from onnxloom.passes.repeats import merge_repeats
from onnxloom.passes.small_weights import lazily_widened, with_quantized_products
from onnxloom.passes.tokens import number_tokens


def simplify(
    graph: Graph, opsets: Mapping[str, int], own_operators: OwnOperators = (), *, for_compiler: bool = False
) -> Graph:
    """An equal graph with constants and fixed shapes folded, loops thinned, and no repeated or dead node.

    Constants become initializers, which a file may hold apart from its inputs from IR version 4 on. The compiler
    follows shapes by itself, widens the weights that its kernels cannot read narrow, and takes private operators.
    """
    graph = prune(with_unique_names(graph))
    if for_compiler:
        graph = _with_weights_prepared(graph, own_operators)
    else:
        graph = fold_constants(prune(fold_shapes(graph, own_operators)), own_operators)
    graph = hoist_invariants(graph, own_operators)
    graph = merge_repeats(graph, opsets.get("", newest_opsets()[""]), own_operators)
    if for_compiler:
        graph = with_masked_attention(number_tokens(graph, own_operators), own_operators)
    return prune(graph)


def _with_weights_prepared(graph: Graph, own_operators: OwnOperators) -> Graph:
    def is_widening(node: Node) -> bool:
        return node.is_op("DequantizeLinear") or (node.is_op("Cast") and node.inputs[0] in stored)

    stored = {name for name, tensor in graph.initializers.items() if "float16" in tensor.dtype.name}
    lazy = set[str]()
    if any(map(is_widening, graph.nodes)):
        graph = prune(with_quantized_products(fold_constants(graph, own_operators, kept=is_widening), own_operators))
        lazy = lazily_widened(graph, own_operators)
    return fold_constants(graph, own_operators, widen_weights=True, kept=lambda node: not lazy.isdisjoint(node.outputs))
