"""Inputs and outputs, described in onnxruntime's words."""

from dataclasses import replace

import onnx

from onnxloom.executable.signature import NodeArg
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.values import DType, MapType, OptionalType, SequenceType, TensorType, ValueType


def node_arg(info: ValueInfo) -> NodeArg:
    inner = info.type.element if isinstance(info.type, OptionalType) else info.type
    shape = inner.shape or () if isinstance(inner, TensorType) else ()
    return NodeArg(info.name, type_text(info.type), [None if size == -1 else size for size in shape])


def inferred_outputs(graph: Graph, opaque: list[tuple[str, str]]) -> tuple[NodeArg, ...]:
    """The outputs, with what inference adds to their declarations. Nothing is known of the `opaque` operators."""
    if all(map(_is_complete, graph.outputs)):
        return tuple(map(node_arg, graph.outputs))
    from onnxloom.shapes.inference import infer_graph

    results = infer_graph(graph, lenient=True, rules=dict.fromkeys(opaque, lambda *_, **__: None))
    names = {size for info in graph.inputs for size in node_arg(info).shape}
    types = (_filled(info.type, results[info.name].to_type(), names) for info in graph.outputs)
    return tuple(node_arg(ValueInfo(*pair)) for pair in zip(graph.output_names, types, strict=True))


def _is_complete(info: ValueInfo) -> bool:
    if not isinstance(declared := info.type, TensorType):
        return declared is not None
    sizes = (None,) if declared.shape is None else declared.shape
    return declared.dtype is not None and all(isinstance(size, int) and size >= 0 for size in sizes)


def _filled(declared: ValueType | None, inferred: ValueType | None, names: set[int | str | None]) -> ValueType | None:
    """A number is better than a name, and a declared name than an input's. A formula is told as an unknown size."""
    if not isinstance(inferred, TensorType) or not isinstance(declared, TensorType | None):
        return declared or inferred
    declared = declared or TensorType(None, sparse=inferred.sparse)
    shape = declared.shape
    if inferred.shape is not None and (shape is None or len(shape) == len(inferred.shape)):
        found = [size if isinstance(size, int) or size in names else None for size in inferred.shape]
        pairs = zip(shape or found, found, strict=True)
        shape = tuple(new if old in (None, -1) or (type(old), type(new)) == (str, int) else old for old, new in pairs)
    return replace(declared, dtype=inferred.dtype if declared.dtype is None else declared.dtype, shape=shape)


def type_text(value_type: ValueType | None) -> str:
    if isinstance(value_type, TensorType):
        return f"{'sparse_' * value_type.sparse}tensor({_element_text(value_type.dtype)})"
    if isinstance(value_type, SequenceType):
        return f"seq({type_text(value_type.element)})"
    if isinstance(value_type, OptionalType):
        return f"optional({type_text(value_type.element)})"
    if isinstance(value_type, MapType):
        return f"map({_element_text(value_type.key)},{type_text(value_type.value)})"
    return str(value_type or "undefined")


def _element_text(dtype: DType | None) -> str:
    return str(onnx.TensorProto.DataType.Name(0 if dtype is None else code_of(dtype))).lower()
