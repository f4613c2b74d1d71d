"""Joins the nodes in which exporters spell out a decoder's attention, so that it can skip the keys ahead."""

from collections import Counter
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from onnxloom.graph.builder import make_node
from onnxloom.graph.model import PRIVATE, Graph, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.passes.purity import OwnOperators

# What lies between values and their product, where heads are joined or 16-bit floats widened.
_PASSING = ("Cast", "Identity", "Reshape", "Unsqueeze")


def with_masked_attention(graph: Graph, own_operators: OwnOperators) -> Graph:
    """The nodes that nothing reads any more are left for pruning."""
    if not any(node.is_op("Softmax") for node in graph.nodes):
        return graph
    matcher = _Matcher(graph, own_operators)
    return replace(graph, nodes=tuple(matcher.attention_ending_in(node) or node for node in graph.nodes))


class _Matcher:
    def __init__(self, graph: Graph, own_operators: OwnOperators) -> None:
        self._constants = graph.initializers
        built_in = (node for node in graph.nodes if (node.domain, node.op_type) not in own_operators)
        self._makers = {name: node for node in built_in for name in node.outputs}
        self._readers = Counter((*(name for node in graph.nodes for name in node.reads), *graph.output_names))

    def attention_ending_in(self, last: Node) -> Node | None:
        if not last.is_op("MatMul") or last.outputs[0] not in self._makers or not self._is_of_a_decoder(last.inputs[1]):
            return None
        guarded = self._guarded_value(last.inputs[0])
        softmax = self._maker(guarded, "Softmax", readers=2) if guarded else self._maker(last.inputs[0], "Softmax")
        if softmax is None or attribute_value(softmax, "axis") != -1:
            return None
        masking = self._maker(softmax.inputs[0], "Add")
        if masking is None or "broadcast" in masking.attributes:
            return None
        capped, mask = masking.inputs
        scaled, softcap = self._uncapped(capped)
        scores, scale = self._unscaled(scaled)
        first = self._maker(scores, "MatMul")
        if first is None:
            return None
        inputs = *first.inputs, last.inputs[1], mask
        settings = {"scale": scale, "softcap": softcap, "zero_nan": int(guarded is not None)}
        return make_node("MaskedAttention", inputs, last.outputs, 1, PRIVATE, last.name, **settings)

    def _is_of_a_decoder(self, name: str) -> bool:
        """Whether these values extend a past, or serve several heads each, as a decoder's do even without a past.

        An encoder has no keys to skip, and runs its rows in blocks.
        """
        while (node := self._makers.get(name)) and node.is_op(*_PASSING):
            name = node.inputs[0]
        return node is not None and (node.is_op("Concat", "Expand") or node.is_op("Prefix", domain=PRIVATE))

    def _maker(self, name: str, *op_types: str, readers: int = 1) -> Node | None:
        """The node that gives the value, if it is of such a type and nothing else needs its result."""
        node = self._makers.get(name)
        if node is None or self._readers[name] != readers:
            return None
        widens_weights = (
            "Softmax" in op_types and node.is_op("Cast") and attribute_value(node, "to") == TensorProto.FLOAT
        )
        if node.is_op("Identity") or (widens_weights and readers == 1):
            return self._maker(node.inputs[0], *op_types)
        return node if node.is_op(*op_types) else None

    def _guarded_value(self, name: str) -> str | None:
        """PyTorch's attention gives a weight of 0 in place of NaN."""
        choice = self._maker(name, "Where")
        test = choice and self._maker(choice.inputs[0], "IsNaN")
        if choice is None or test is None or test.inputs[0] != choice.inputs[2] or self._number(choice.inputs[1]) != 0:
            return None
        return choice.inputs[2]

    def _uncapped(self, name: str) -> tuple[str, float]:
        """The `x` and the `cap` of `tanh(x / cap) * cap`. A cap of 0 is none."""
        product = self._maker(name, "Mul")
        tanh = product and self._maker(product.inputs[0], "Tanh")
        quotient = tanh and self._maker(tanh.inputs[0], "Div")
        if product is None or quotient is None:
            return name, 0.0
        cap = self._number(product.inputs[1]) or 0.0
        return (quotient.inputs[0], cap) if 0 < cap < 2**20 and cap == self._number(quotient.inputs[1]) else (name, 0.0)

    def _unscaled(self, name: str) -> tuple[str, float]:
        """The value without a constant factor that shrinks it, and that factor."""
        node = self._maker(name, "Mul", "Div")
        number = node and self._number(node.inputs[1])
        if node is None or not number:
            return name, 1.0
        scale = number if node.is_op("Mul") else 1 / number
        return (node.inputs[0], scale) if 2**-20 < scale <= 1 else (name, 1.0)

    def _number(self, name: str) -> float | None:
        tensor = self._constants.get(name)
        if isinstance(tensor, np.ndarray) and tensor.dtype == np.float32 and tensor.shape in ((), (1,)):
            return float(tensor.item())
        return None
