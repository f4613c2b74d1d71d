"""What a quantized file holds besides weights of floats: integer matrices, scales, and nodes that pass no gradient."""

from collections.abc import Iterable

from onnxloom.gradients.quantized import INTEGER_PRODUCTS, QUANTIZERS
from onnxloom.graph.model import Graph, Node
from onnxloom.opset.traits import Trait, source_of
from onnxloom.values import Tensor

# The input that holds an operator's integer weights.
_WEIGHT_AT = {
    **dict.fromkeys(("DequantizeLinear", "GatherBlockQuantized"), 0),
    **dict.fromkeys((*INTEGER_PRODUCTS, "MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"), 1),
    **dict.fromkeys(("QAttention", "DynamicQuantizeLSTM"), 1),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), 3),
}
_SCALE_AT = {"QuantizeLinear": 1, "DequantizeLinear": 1, "MatMulNBits": 2, "GatherBlockQuantized": 2}
_FUSED = (
    *("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "DynamicQuantizeLSTM", "QAttention", "QGemm"),
    *("QEmbedLayerNormalization", "NhwcMaxPool"),
)


def passes_no_gradient(node: Node) -> bool:
    """Whether it is a quantized operator that the straight-through estimator does not cover."""
    return node.op_type.startswith("QLinear") or node.op_type in _FUSED


def quantized_weights(root: Graph) -> dict[str, Tensor]:
    """The stored integer matrices and filters."""
    stored = {name: graph for graph in root.walk() for name in graph.initializers}
    found = {}
    for graph in root.walk():
        for node in graph.nodes:
            if node.op_type in _WEIGHT_AT:
                name = source_of(graph, node.inputs[_WEIGHT_AT[node.op_type]], Trait.MOVES)
                if name in stored and len(stored[name].initializers[name].shape) > 1:
                    found[name] = stored[name].constant(name)
    return found


def scale_values(nodes: Iterable[Node]) -> set[str]:
    """Those that quantizers read, and those that turn an integer product's result into floats."""
    found, sums = set(), set()
    for node in nodes:
        if node.op_type in _SCALE_AT:
            found.add(node.inputs[_SCALE_AT[node.op_type]])
        elif node.is_op(*INTEGER_PRODUCTS) or (node.is_op("Cast") and node.inputs[0] in sums):
            sums.add(node.outputs[0])
        elif node.is_op("Mul") and not sums.isdisjoint(node.inputs):
            found.update(set(node.inputs) - sums)
    return found


def unquantized(graph: Graph, name: str) -> str | None:
    """The floats that a quantizer made the integers `name` of."""
    node = graph.producers.get(name)
    return node.inputs[0] if node and node.op_type in QUANTIZERS else None
