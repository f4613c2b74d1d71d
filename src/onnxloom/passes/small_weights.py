"""Keeps a network's weights small for the compiler, and finds the integer products that QDQ nodes stand for."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import MICROSOFT, Graph, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.passes.purity import OwnOperators
from onnxloom.values import Tensor

WIDENING = ("Cast", "DequantizeLinear")
_OPSETS = {"": 21, MICROSOFT: 1}
_FEWEST_WEIGHTS = 4096
# A longer sum of products of bytes could pass int32.
_MOST_TERMS = 1 << 15


def lazily_widened(graph: Graph, own_operators: OwnOperators) -> set[str]:
    """The widened weights that only matrix products and look-ups read. Those widen what they read for themselves."""
    readers, found = defaultdict[str, list[Node]](list), set[str]()
    for node in graph.nodes:
        for name in node.reads:
            readers[name].append(node)

    def suits(name: str) -> bool:
        return name not in graph.output_names and all(
            (node.domain, node.op_type) not in own_operators
            and (
                (node.is_op("MatMul", "Gemm") and node.inputs.index(name) == 1)
                or (node.is_op("Gather") and node.inputs[1] != name)
                or (node.is_op("Transpose", "Identity") and suits(node.outputs[0]))
            )
            for node in readers[name]
        )

    for node in graph.nodes:
        x = _constant(graph, node.inputs[0]) if node.is_op(*WIDENING) else None
        if x is not None and x.size >= _FEWEST_WEIGHTS and suits(node.outputs[0]):
            if node.is_op("Cast"):
                is_plain = "float16" in x.dtype.name and attribute_value(node, "to") == code_of(np.dtype(np.float32))
            else:
                parts = _dequantized(graph, node.outputs[0])
                is_plain = bool(parts and x.dtype.char in "bB" and parts.scale.dtype == np.float32 and not parts.block)
            found.update(node.outputs[:1] * is_plain)
    return found


class _Dequantized(NamedTuple):
    source: str
    scale: Tensor
    zero: Tensor | None
    axis: int
    block: int


def _constant(graph: Graph, name: str) -> Tensor | None:
    tensor = graph.initializers.get(name)
    return tensor if isinstance(tensor, np.ndarray) and name not in graph.input_names else None


def _dequantized(graph: Graph, name: str) -> _Dequantized | None:
    node = graph.producers.get(name)
    if node is None or not node.is_op("DequantizeLinear") or attribute_value(node, "output_dtype"):
        return None
    source, scale, zero = (*node.inputs, "")[:3]
    scales, zeros, axis = _constant(graph, scale), _constant(graph, zero), attribute_value(node, "axis")
    if scales is None or (zero and (zeros is None or zeros.size != scales.size)):
        return None
    return _Dequantized(source, scales, zeros, 1 if axis is None else axis, attribute_value(node, "block_size") or 0)


def with_quantized_products(graph: Graph, own_operators: OwnOperators) -> Graph:
    """The nodes that dequantize are left for pruning."""
    if not any(node.is_op("DequantizeLinear") for node in graph.nodes) or any(
        not domain for domain, _ in own_operators
    ):
        return graph
    builder, uses = GraphBuilder(_OPSETS, Names(graph)), Counter(name for node in graph.nodes for name in node.reads)
    for node in graph.nodes:
        count = len(builder.nodes)
        if node.is_op("Conv", "MatMul", "Gemm") and not attribute_value(node, "transA"):
            if result := _in_integers(graph, node, builder) or _in_blocks(graph, node, builder):
                builder.alias(_finished(node, result, builder), node.outputs[0])
                builder.nodes[count:] = (replace(part, name=node.name) for part in builder.nodes[count:])
                continue
        elif node.is_op("QuantizeLinear") and uses[node.inputs[0]] == 1 and node.inputs[0] not in graph.output_names:
            node = _dividing_nothing(graph, node, builder)
        builder.nodes.append(node)
    return replace(graph, nodes=tuple(builder.nodes), initializers={**graph.initializers, **builder.initializers})


def with_block_products(graph: Graph) -> Graph:
    """Only the products with weights in blocks or of 4 bits, whose gradients are those of the nodes they replace."""
    if not any(node.is_op("DequantizeLinear") for node in graph.nodes):
        return graph
    builder = GraphBuilder(_OPSETS, Names(graph))
    for node in graph.nodes:
        is_product = node.is_op("MatMul", "Gemm") and not attribute_value(node, "transA")
        if is_product and (result := _in_blocks(graph, node, builder)):
            builder.alias(_finished(node, result, builder), node.outputs[0])
        else:
            builder.nodes.append(node)
    return replace(graph, nodes=tuple(builder.nodes), initializers={**graph.initializers, **builder.initializers})


def _dividing_nothing(graph: Graph, node: Node, builder: GraphBuilder) -> Node:
    """A QuantizeLinear of an integer product, with its scale moved into the product's factors."""
    source, step, count = graph.producers.get(node.inputs[0]), _constant(graph, node.inputs[1]), len(builder.nodes)
    if source is None or not source.is_op("Conv", "MatMul") or step is None or step.dtype != np.float32:
        return node
    if (
        step.size != 1
        or not 2**-60 < step.item() < 2**60
        or not (steps := _in_integers(graph, source, builder, step.item()))
    ):
        return node
    builder.nodes[count:] = (replace(part, name=source.name) for part in builder.nodes[count:])
    return replace(node, inputs=(steps, builder.constant(np.ones_like(step)), *node.inputs[2:]))


def _in_integers(graph: Graph, node: Node, builder: GraphBuilder, step: float = 1) -> str | None:
    """The result, divided by `step`."""
    x, w = (_dequantized(graph, name) for name in node.inputs[:2])
    if not (x and w) or x.zero is None or x.scale.size != 1 or (weights := _constant(graph, w.source)) is None:
        return None
    is_conv, is_flipped = node.is_op("Conv"), bool(attribute_value(node, "transB"))
    outputs = 0 if is_conv or is_flipped else 1
    if (
        not (weights.ndim > 2 if is_conv else weights.ndim == 2)
        or not 0 < weights.size <= _MOST_TERMS * weights.shape[outputs]
    ):
        return None
    by_output = w.scale.shape == (weights.shape[outputs],) and w.axis % weights.ndim == outputs and not w.block
    are_bytes = x.zero.dtype.char in "bB" and weights.dtype.char in "bB"
    if not (are_bytes and x.scale.dtype == w.scale.dtype == np.float32 and (by_output or w.scale.size == 1)):
        return None
    zeros = builder.constant(x.zero.reshape(())), "" if w.zero is None else builder.constant(w.zero.reshape(-1))
    if is_conv:
        sums = builder.op("ConvInteger", x.source, w.source, *zeros, domain="", **node.attributes)
    else:
        sums = builder.op("MatMulInteger", x.source, builder.constant(weights.T) if is_flipped else w.source, *zeros)
    shape = (-1, *[1] * (weights.ndim - 2))
    scales = builder.constant((x.scale.reshape(()) * w.scale / step).reshape(shape if by_output else ()))
    y = builder.op("Mul", builder.op("Cast", sums, to=code_of(x.scale.dtype)), scales)
    if not is_conv or not (bias := "".join(node.inputs[2:])):
        return y
    bias = builder.op("Div", bias, builder.constant(step, np.float32))
    return builder.op("Add", y, builder.op("Reshape", bias, builder.constant(shape)))


def _in_blocks(graph: Graph, node: Node, builder: GraphBuilder) -> str | None:
    """Weights in blocks, or of 4 bits, as a MatMulNBits."""
    name, is_flipped = node.inputs[1], bool(attribute_value(node, "transB"))
    while (step := graph.producers.get(name)) and step.is_op("Transpose", "Cast"):
        if step.is_op("Cast") and attribute_value(step, "to") != code_of(np.dtype(np.float32)):
            return None
        name, is_flipped = (
            step.inputs[0],
            is_flipped ^ (step.is_op("Transpose") and attribute_value(step, "perm") != (0, 1)),
        )
    if node.is_op("Conv") or not (w := _dequantized(graph, name)) or (weights := _constant(graph, w.source)) is None:
        return None
    bits = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}.get(weights.dtype.name)
    if not bits or weights.ndim != 2 or not weights.size or (name == node.inputs[1] and w.scale.dtype != np.float32):
        return None
    weights, depth_axis = weights if is_flipped else weights.T, int(is_flipped)
    columns, depth = weights.shape
    if w.block and w.axis % 2 == depth_axis and w.block % 2 == 0:
        block, shape = w.block, (columns, -(-depth // w.block))
        scales, zeros = (x if x is None or is_flipped else x.T for x in (w.scale, w.zero))
        if scales is None or scales.shape != shape or (zeros is not None and zeros.shape != shape):
            return None
    elif (
        bits == 4 and not w.block and (w.scale.size == 1 or (w.axis % 2 != depth_axis and w.scale.shape == (columns,)))
    ):
        block, shape = depth + depth % 2, (columns, 1)
        scales, zeros = w.scale.reshape(-1, 1), None if w.zero is None else w.zero.reshape(-1, 1)
    else:
        return None
    shift, fields = (weights.dtype.name[0] == "i") << bits - 1, np.zeros((columns, shape[1] * block), np.uint8)
    fields[:, :depth] = weights.astype(np.int16) + shift
    packed = fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4
    origins = shift + (0 if zeros is None else zeros.astype(np.float32))
    tables = (np.broadcast_to(np.asarray(table, np.float32), shape) for table in (scales, origins))
    inputs = map(builder.constant, (packed.reshape(*shape, -1), *tables))
    return builder.op(
        "MatMulNBits", node.inputs[0], *inputs, domain=MICROSOFT, K=depth, N=columns, bits=bits, block_size=block
    )


def _finished(node: Node, product: str, builder: GraphBuilder) -> str:
    """With the factors and the bias of a Gemm."""
    if not node.is_op("Gemm"):
        return product

    def scaled(name: str, attribute: str) -> str:
        factor = attribute_value(node, attribute)
        return name if factor == 1 else builder.op("Mul", name, builder.constant(factor, np.float32))

    y, bias = scaled(product, "alpha"), "".join(node.inputs[2:])
    return builder.op("Add", y, scaled(bias, "beta")) if bias and attribute_value(node, "beta") else y
