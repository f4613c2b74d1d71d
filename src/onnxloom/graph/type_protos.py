"""TypeProto to and from the graph's types."""

from typing import TypeVar

import onnx

from onnxloom.graph.element_types import code_of, dtype_of
from onnxloom.values import MapType, OpaqueType, OptionalType, SequenceType, TensorType, ValueType

T = TypeVar("T")


def readable(value: T | bytes) -> T | str:
    """Protobuf hands back bytes for a string field that is not UTF-8. In a mere note, that is no reason to refuse."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def read_type(proto: onnx.TypeProto) -> ValueType | None:
    kind = proto.WhichOneof("value")
    if kind is None:
        return None
    inner, denotation = getattr(proto, kind), readable(proto.denotation)
    if kind == "sequence_type":
        return SequenceType(read_type(inner.elem_type), denotation)
    if kind == "optional_type":
        return OptionalType(read_type(inner.elem_type), denotation)
    if kind == "map_type":
        return MapType(dtype_of(inner.key_type), read_type(inner.value_type), denotation)
    if kind == "opaque_type":
        return OpaqueType(readable(inner.domain), readable(inner.name), denotation)
    dims = inner.shape.dim
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else readable(dim.dim_param) or None for dim in dims)
    return TensorType(
        dtype_of(inner.elem_type) if inner.elem_type else None,
        shape if inner.HasField("shape") else None,
        kind == "sparse_tensor_type",
        denotation,
        tuple(readable(dim.denotation) for dim in dims) if any(dim.denotation for dim in dims) else (),
    )


def write_type(value_type: ValueType | None, proto: onnx.TypeProto) -> onnx.TypeProto:
    if value_type is None:
        return proto
    if value_type.denotation:
        proto.denotation = value_type.denotation
    if isinstance(value_type, SequenceType | OptionalType):
        container = proto.sequence_type if isinstance(value_type, SequenceType) else proto.optional_type
        container.SetInParent()
        write_type(value_type.element, container.elem_type)
    elif isinstance(value_type, MapType):
        proto.map_type.key_type = code_of(value_type.key)
        write_type(value_type.value, proto.map_type.value_type)
    elif isinstance(value_type, OpaqueType):
        proto.opaque_type.domain, proto.opaque_type.name = value_type.domain, value_type.name
    else:
        _write_tensor_type(value_type, proto)
    return proto


def _write_tensor_type(tensor_type: TensorType, proto: onnx.TypeProto) -> None:
    inner = proto.sparse_tensor_type if tensor_type.sparse else proto.tensor_type
    inner.elem_type = 0 if tensor_type.dtype is None else code_of(tensor_type.dtype)
    if tensor_type.shape is None:
        return
    inner.shape.SetInParent()
    for size in tensor_type.shape:
        dim = inner.shape.dim.add()
        if isinstance(size, str):
            dim.dim_param = size
        elif size is not None:
            dim.dim_value = size
    for dim, denotation in zip(inner.shape.dim, tensor_type.axis_denotations, strict=False):
        if denotation:
            dim.denotation = denotation
