"""Widens a graph to float64, and keeps it standard ONNX.

Every float value keeps its name and becomes float64. Where an operator's schema has no float64, the node reads and
writes through casts.
"""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto

from onnxloom.graph.builder import Names, frozen, make_attribute, make_node
from onnxloom.graph.element_types import code_of, dtype_of
from onnxloom.graph.model import MICROSOFT, ML, Attribute, Graph, Node, SparseTensor, ValueInfo
from onnxloom.graph.rewrite import map_subgraphs, rename
from onnxloom.kernels.registry import invalid_node
from onnxloom.opset.functions import schema_body
from onnxloom.opset.schemas import attribute_value, find_schema, newest_opsets, schema_of
from onnxloom.passes.annotate import with_types
from onnxloom.passes.prune import prune
from onnxloom.values import DType, OptionalType, SequenceType, TensorType, ValueType

FLOAT64 = np.dtype(np.float64)
_NARROW_CODES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_NARROW = frozenset(map(dtype_of, _NARROW_CODES))
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# Attributes that mean float32 when they are left out, although the schema gives them no such default.
_FLOAT32_UNLESS_TOLD = {("SequenceEmpty", "dtype"), ("DequantizePacked", "output_dtype")}
# Their schemas list float64, but their tables, maps or bit patterns fix the type.
_FIXED_TYPES = {(ML, "LabelEncoder"), (ML, "DictVectorizer"), ("", "BitCast")}
# Operators with no schema of onnx's that take any float.
_ANY_FLOAT = {("", "LayerNormalization")} | {
    (MICROSOFT, op_type)
    for op_type in (
        *("BiasGelu", "CDist", "FastGelu", "FusedConv", "FusedGemm", "FusedMatMul"),
        *("Gelu", "QuickGelu", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
        *("Attention", "EmbedLayerNormalization", "GroupQueryAttention", "MultiHeadAttention", "RotaryEmbedding"),
        *("CausalConvWithState", "GatedAdd", "GatedRMSNorm", "LinearAttention", "LinearAttentionGate"),
        *("Inverse", "MatMulBnb4", "MoE", "MRotaryEmbedding", "QMoE", "SparseAttention"),
    )
}
# The ai.onnx.ml operators that become standard ones, with the first opset that has what they need in float64.
_EXPANDED_SINCE = {"Imputer": 11} | dict.fromkeys(
    (
        *("Scaler", "Normalizer", "Binarizer", "FeatureVectorizer"),
        *("LinearRegressor", "LinearClassifier", "SVMRegressor", "SVMClassifier"),
    ),
    9,
)


def widen_graph(graph: Graph, opset: int) -> Graph:
    """`graph` in float64. New nodes are of the default domain's `opset`."""
    return _Widening(Names(graph), opset).graph(graph, with_types(graph), ChainMap())


def _wide_type(value_type: ValueType | None) -> ValueType | None:
    if isinstance(value_type, SequenceType | OptionalType):
        return replace(value_type, element=_wide_type(value_type.element))
    narrow = isinstance(value_type, TensorType) and value_type.dtype in _NARROW
    return replace(value_type, dtype=FLOAT64) if narrow and isinstance(value_type, TensorType) else value_type


def _wide_value(value: Any) -> Any:
    if isinstance(value, SparseTensor):
        return replace(value, values=_wide_value(value.values))
    if isinstance(value, np.ndarray):
        return frozen(value, FLOAT64) if value.dtype in _NARROW else value
    return _wide_type(value) if isinstance(value, TensorType | SequenceType | OptionalType) else value


def _takes_float64(node: Node, side: str, position: int) -> bool:
    """Whether one of the node's "inputs" or "outputs" may be float64."""
    schema, key = schema_of(node), (node.domain, node.op_type)
    if schema is None or schema.standard is None or key in _FIXED_TYPES:
        return key in _ANY_FLOAT
    formals = getattr(schema.standard, side)
    return any("tensor(double)" in allowed for allowed in formals[min(position, len(formals) - 1)].types)


def _wide_attributes(node: Node) -> dict[str, Attribute]:
    """The attributes of a node whose result is now float64."""
    attributes = dict(node.attributes)
    if node.is_op("Constant"):
        for name in {"value_float", "value_floats"}.intersection(attributes):
            attributes["value"] = make_attribute(np.array(attributes.pop(name).value, FLOAT64))
    elif node.is_op("ConstantOfShape"):
        attributes.setdefault("value", make_attribute(np.zeros(1, FLOAT64)))
    for name in _TYPE_ATTRIBUTES:
        code = attribute_value(node, name)
        if code in _NARROW_CODES or (not code and (node.op_type, name) in _FLOAT32_UNLESS_TOLD):
            attributes[name] = make_attribute(TensorProto.DOUBLE)
    # A list of floats is float32 by definition.
    return {
        name: a if a.kind == AttributeProto.FLOATS else replace(a, value=_wide_value(a.value))
        for name, a in attributes.items()
    }


class _Widening:
    def __init__(self, names: Names, opset: int) -> None:
        self._names, self._opset = names, opset

    def graph(self, graph: Graph, typed: Graph, outer: ChainMap[str, ValueType]) -> Graph:
        """`typed` is `graph` with its types inferred, and `outer` has those of the names around it."""
        stored = {name: TensorType(tensor.dtype, tensor.shape) for name, tensor in graph.initializers.items()}
        types = outer.new_child({**stored, **typed.declared_types})
        initializers = {name: _wide_value(tensor) for name, tensor in graph.initializers.items()}
        nodes: list[Node] = []
        for node, twin in zip(graph.nodes, typed.nodes, strict=True):
            if expansion := self._expansion(node, types):
                nodes += expansion.nodes
                initializers |= expansion.initializers
            else:
                nodes += self._between_casts(self._with_wide_bodies(node, twin, types), types)

        def widened(infos: tuple[ValueInfo, ...]) -> tuple[ValueInfo, ...]:
            return tuple(replace(info, type=_wide_type(info.type)) for info in infos)

        return replace(
            graph,
            nodes=tuple(nodes),
            initializers=initializers,
            inputs=widened(graph.inputs),
            outputs=widened(graph.outputs),
            value_info=widened(graph.value_info),
        )

    def _with_wide_bodies(self, node: Node, twin: Node, types: ChainMap[str, ValueType]) -> Node:
        typed_bodies = twin.subgraphs
        return map_subgraphs(node, lambda body: self.graph(body, next(typed_bodies), types))

    def _between_casts(self, node: Node, types: Mapping[str, ValueType]) -> Iterator[Node]:
        def stays_narrow(side: str) -> dict[int, DType]:
            found = {position: types.get(name) for position, name in enumerate(getattr(node, side))}
            return {
                position: value_type.dtype
                for position, value_type in found.items()
                if isinstance(value_type, TensorType) and value_type.dtype in _NARROW
                if value_type.dtype is not None and not _takes_float64(node, side, position)
            }

        inputs, outputs, casts = list(node.inputs), list(node.outputs), []
        for position, dtype in stays_narrow("inputs").items():
            inputs[position] = self._names.fresh(f"{node.inputs[position]}_{dtype.name}")
            yield self._cast(node.inputs[position], inputs[position], dtype)
        for position, dtype in stays_narrow("outputs").items():
            outputs[position] = self._names.fresh(f"{node.outputs[position]}_{dtype.name}")
            casts.append(self._cast(outputs[position], node.outputs[position], FLOAT64))
        attributes = _wide_attributes(node) if outputs and _takes_float64(node, "outputs", 0) else node.attributes
        yield replace(node, inputs=tuple(inputs), outputs=tuple(outputs), attributes=attributes)
        yield from casts

    def _cast(self, source: str, target: str, dtype: DType) -> Node:
        return make_node("Cast", [source], [target], self._opset, to=code_of(dtype))

    def _expansion(self, node: Node, types: Mapping[str, ValueType]) -> Graph | None:
        """The node as standard operators of the model's opset, if they can say it."""
        if node.domain != ML or self._opset < _EXPANDED_SINCE.get(node.op_type, np.inf):
            return None
        try:
            body = schema_body(replace(node, double_outputs=True), [_wide_type(types.get(n)) for n in node.inputs])
        except ValueError as error:
            raise invalid_node(node, error) from None
        if body is None or any(part.domain or not find_schema("", part.op_type, self._opset) for part in body.nodes):
            return None
        outer = dict(zip((*body.input_names, *body.output_names), (*node.inputs, *node.outputs), strict=True))
        body = rename(body, lambda name: outer.get(name) or self._names.fresh(name))
        stem = node.name or node.op_type
        parts = (replace(n, version=self._opset, name=self._names.fresh(f"{stem}/{n.op_type}")) for n in body.nodes)
        nodes = tuple(_with_inputs_as_attributes(part, body) for part in parts)
        return prune(replace(body, nodes=nodes, outputs=tuple(ValueInfo(name) for name in node.outputs if name)))


def _with_inputs_as_attributes(node: Node, body: Graph) -> Node:
    """Older opsets take as attributes the axes and bounds that an expansion passes as constant inputs."""
    old, new = schema_of(node), find_schema("", node.op_type, newest_opsets()[""])
    assert old and new and new.standard
    most = old.inputs[-1]
    moved = {
        formal.name: make_attribute(np.asarray(body.initializers[name]).tolist())
        for formal, name in zip(new.standard.inputs[most:], node.inputs[most:], strict=False)
    }
    return replace(node, inputs=node.inputs[:most], attributes={**node.attributes, **moved})
