"""Low-rank adapters: `x @ A @ B * alpha / rank` is added to the result of a frozen matrix."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.graph.element_types import dtype_of
from onnxloom.graph.model import Graph, Model, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.training.model.naming import stored_source
from onnxloom.training.model.outputs import constant_value
from onnxloom.training.model.quantized import unquantized
from onnxloom.values import DType, Tensor, is_float

# From this version on, an initializer need not be an input too.
_LEAST_IR_VERSION = 4
_SUFFIXES = (".lora_A", ".lora_B")


@dataclass(frozen=True)
class Linear:
    """`result` is `source` times the stored `matrix`, which maps `shape[0]` features to `shape[1]`.

    `adapters` names its A and B. `is_plain` says that the matrix holds floats that nothing else reads, and then
    `is_transposed` and `factor` say how the product reads them.
    """

    matrix: str
    source: str
    result: str
    shape: tuple[int, int]
    dtype: DType
    is_plain: bool = False
    is_transposed: bool = False
    factor: float = 1.0
    adapters: tuple[str, ...] = ()


def linear_layers(graph: Graph) -> list[Linear]:
    """Those of the main graph, in its order."""
    reads = Counter([*graph.output_names, *(name for node in graph.nodes for name in node.reads)])
    found = (layer for node in graph.nodes for layer in _linear(graph, node, reads))
    names = Names(graph)
    return [
        replace(layer, adapters=tuple(names.fresh(layer.matrix + suffix) for suffix in _SUFFIXES))
        for layer in found
        if not any(suffix in layer.matrix for suffix in _SUFFIXES)
    ]


def first_adapters(layers: Sequence[Linear], rank: int) -> dict[str, Tensor]:
    """A is random, with the same draw in every fit, and B is zero, so training starts from the model as it is."""
    found: dict[str, Tensor] = {}
    for layer in layers:
        (a, b), (n_in, n_out) = layer.adapters, layer.shape
        draw = np.random.default_rng(zlib.crc32(a.encode())).uniform(-1, 1, (n_in, rank))
        found |= {a: draw / math.sqrt(n_in), b: np.zeros((rank, n_out))}
    return found


def with_adapters(model: Model, layers: Sequence[Linear], adapters: Mapping[str, Tensor], scale: float) -> Model:
    """With standard nodes beside each of `layers`."""
    if not layers:
        return model
    graph, by_result = model.graph, {layer.result: layer for layer in layers}
    builder = GraphBuilder(model.opsets, Names(graph))
    for node in graph.nodes:
        if (layer := by_result.get(node.outputs[0] if node.outputs else "")) is None:
            builder.nodes.append(node)
            continue
        frozen = builder.names.fresh(f"{layer.result}_frozen")
        builder.nodes.append(replace(node, outputs=(frozen,)))
        a, b = (builder.constant(adapters[name], layer.dtype, stem=name) for name in layer.adapters)
        narrow = builder.op("Mul", builder.op("MatMul", layer.source, a), builder.constant(scale, layer.dtype))
        builder.op("Add", frozen, builder.op("MatMul", narrow, b))
        builder.nodes[-1] = replace(builder.nodes[-1], outputs=(layer.result,))
    graph = replace(graph, nodes=tuple(builder.nodes), initializers={**graph.initializers, **builder.initializers})
    return replace(model, graph=graph, ir_version=max(model.ir_version, _LEAST_IR_VERSION))


def merged_matrix(graph: Graph, layer: Linear, adapters: Mapping[str, Tensor], scale: float) -> Tensor:
    """For a layer that `is_plain`."""
    a, b = (adapters[name] for name in layer.adapters)
    change = a @ b * (scale / layer.factor)
    return constant_value(graph, layer.matrix) + (change.T if layer.is_transposed else change)


def _linear(graph: Graph, node: Node, reads: Mapping[str, int]) -> Iterator[Linear]:
    if node.op_type == "MatMulNBits" and (scales := constant_value(graph, node.inputs[2])) is not None:
        shape = attribute_value(node, "K"), attribute_value(node, "N")
        yield Linear(node.inputs[1], node.inputs[0], node.outputs[0], shape, scales.dtype)
    elif node.is_op("MatMul", "Gemm") and not attribute_value(node, "transA", 0):
        yield from _float_product(graph, node, reads)
    elif node.is_op("Mul"):
        yield from _integer_product(graph, node)


def _float_product(graph: Graph, node: Node, reads: Mapping[str, int]) -> Iterator[Linear]:
    matrix = stored_source(graph, name := node.inputs[1])
    stored = constant_value(graph, matrix) if matrix else None
    if matrix is None or stored is None or stored.ndim != 2:
        return
    is_transposed, is_plain, dtype = bool(attribute_value(node, "transB", 0)), reads[matrix] == 1, None
    while name != matrix:
        step = graph.producers[name]
        is_plain &= reads[name] == 1 and step.is_op("Transpose", "Identity", "Cast")
        is_transposed ^= step.is_op("Transpose") and tuple(attribute_value(step, "perm") or (1, 0)) == (1, 0)
        if dtype is None and step.is_op("Cast"):
            dtype = dtype_of(attribute_value(step, "to"))
        elif dtype is None and step.op_type == "DequantizeLinear":
            dtype = getattr(constant_value(graph, step.inputs[1]), "dtype", np.dtype(np.float32))
        name = step.inputs[0]
    dtype, factor = stored.dtype if dtype is None else dtype, attribute_value(node, "alpha", 1.0)
    if is_float(dtype):
        n_in, n_out = stored.shape[::-1] if is_transposed else stored.shape
        is_plain = is_plain and is_float(stored.dtype) and factor != 0
        yield Linear(matrix, node.inputs[0], node.outputs[0], (n_in, n_out), dtype, is_plain, is_transposed, factor)


def _integer_product(graph: Graph, scaling: Node) -> Iterator[Linear]:
    """A quantizer, MatMulInteger, Cast and the Mul `scaling`."""
    for cast in filter(None, map(graph.producers.get, scaling.inputs)):
        product = graph.producers.get(cast.inputs[0]) if cast.is_op("Cast") else None
        if not (product and product.is_op("MatMulInteger")):
            continue
        source, stored = unquantized(graph, product.inputs[0]), constant_value(graph, product.inputs[1])
        if source and stored is not None and stored.ndim == 2:
            dtype = dtype_of(attribute_value(cast, "to"))
            yield Linear(product.inputs[1], source, scaling.outputs[0], (stored.shape[0], stored.shape[1]), dtype)
