"""From a `Model` back to a ModelProto, a file, or state for a pickle."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto

from onnxloom.files import replacing
from onnxloom.graph.load import ATTRIBUTE_FIELDS, load_model
from onnxloom.graph.model import Attribute, Function, Graph, Model, Node, SparseTensor, ValueInfo
from onnxloom.graph.tensors import ExternalStore, write_sparse, write_tensor
from onnxloom.graph.type_protos import write_type
from onnxloom.values import Tensor, encode_text

# Protobuf stops at 2 GiB; the rest is room for the graph itself.
LARGEST_INLINE_BYTES = 1800 << 20
_EXTERNAL_ALIGNMENT = 4096


def to_proto(model: Model, store: ExternalStore | None = None) -> onnx.ModelProto:
    proto = onnx.ModelProto.FromString(model.annotations)
    proto.ir_version = model.ir_version
    _write_opsets(model.opsets, proto)
    write_graph(model.graph, proto.graph, store)
    for function in model.functions.values():
        _write_function(function, proto.functions.add(), store)
    return proto


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes atomically. Past protobuf's limit the tensors go to a data file beside the model."""
    path = Path(path)
    if sum(tensor.nbytes for tensor in _tensors(model)) <= LARGEST_INLINE_BYTES:
        proto = to_proto(model)
    else:
        proto = _save_tensors_beside(model, path)
    with replacing(path) as temporary:
        temporary.write_bytes(proto.SerializeToString())


def _save_tensors_beside(model: Model, path: Path) -> onnx.ModelProto:
    # Named after its content, so that the earlier model keeps its own data until the new one is in place.
    digest = hashlib.sha256()
    for tensor in _tensors(model):
        if not tensor.dtype.hasobject:
            digest.update(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
    location = f"{path.name}.{digest.hexdigest()[:8]}.data"
    with replacing(path.with_name(location), like=path) as temporary, temporary.open("wb") as file:

        def store(raw: Tensor) -> tuple[str, int]:
            offset = file.seek(-file.tell() % _EXTERNAL_ALIGNMENT, os.SEEK_CUR)
            file.write(raw.data)
            return location, offset

        return to_proto(model, store)


def _tensors(model: Model) -> Iterator[Tensor]:
    for root in (model.graph, *(function.body for function in model.functions.values())):
        for graph in root.walk():
            attributes = (attribute.value for node in graph.nodes for attribute in node.attributes.values())
            for value in (*graph.initializers.values(), *attributes):
                if isinstance(value, SparseTensor):
                    yield from (value.values, value.indices)
                elif isinstance(value, np.ndarray):
                    yield value


def to_portable(model: Model) -> tuple[bytes, list[Tensor]]:
    """The model as ONNX bytes and the raw bytes of its large tensors: plain data of any size, for pickles."""
    blobs: list[Tensor] = []

    def store(raw: Tensor) -> tuple[str, int]:
        blobs.append(raw)
        return str(len(blobs) - 1), 0

    return to_proto(model, store).SerializeToString(), blobs


def from_portable(data: bytes, blobs: list[Tensor]) -> Model:
    return load_model(data, lambda location: blobs[int(location)])


def write_graph(graph: Graph, proto: onnx.GraphProto, store: ExternalStore | None = None) -> onnx.GraphProto:
    proto.MergeFromString(graph.annotations)
    proto.name = graph.name
    for node in graph.nodes:
        write_node(node, proto.node.add(), store)
    for name, tensor in graph.initializers.items():
        if isinstance(tensor, SparseTensor):
            write_sparse(tensor, sparse := proto.sparse_initializer.add(), store)
            named = sparse.values
        else:
            write_tensor(tensor, named := proto.initializer.add(), store)
        named.name = name
        named.MergeFromString(graph.initializer_annotations.get(name, b""))
    for infos, field in ((graph.inputs, proto.input), (graph.outputs, proto.output)):
        field.extend(map(_value_info, infos))
    proto.value_info.extend(map(_value_info, graph.value_info))
    return proto


def write_node(node: Node, proto: onnx.NodeProto, store: ExternalStore | None = None) -> onnx.NodeProto:
    proto.MergeFromString(node.annotations)
    proto.op_type = node.op_type
    proto.input.extend(node.inputs)
    proto.output.extend(node.outputs)
    for field in ("name", "domain", "overload"):
        if value := getattr(node, field):
            setattr(proto, field, value)
    for name, attribute in node.attributes.items():
        _write_attribute(attribute, proto.attribute.add(name=name), store)
    return proto


def _write_attribute(attribute: Attribute, proto: AttributeProto, store: ExternalStore | None) -> None:
    proto.MergeFromString(attribute.annotations)
    proto.type = kind = attribute.kind  # type: ignore[assignment]
    if attribute.reference:
        proto.ref_attr_name = attribute.reference
        return
    field, value = ATTRIBUTE_FIELDS[proto.type], attribute.value
    if kind in (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING):
        setattr(proto, field, encode_text(value) if kind == AttributeProto.STRING else value)
    elif kind in (AttributeProto.INTS, AttributeProto.FLOATS):
        getattr(proto, field).extend(value.tolist())
    elif kind == AttributeProto.STRINGS:
        proto.strings.extend(map(encode_text, value))
    elif isinstance(value, tuple):
        for item in value:
            _write_message(item, getattr(proto, field).add(), store)
    else:
        _write_message(value, getattr(proto, field), store)


def _write_message(value: Any, proto: Any, store: ExternalStore | None) -> None:
    if isinstance(value, np.ndarray):
        write_tensor(value, proto, store)
    elif isinstance(value, SparseTensor):
        write_sparse(value, proto, store)
    elif isinstance(value, Graph):
        write_graph(value, proto, store)
    else:
        write_type(value, proto)


def _write_function(function: Function, proto: onnx.FunctionProto, store: ExternalStore | None) -> None:
    proto.MergeFromString(function.annotations)
    proto.name, proto.domain = function.name, function.domain
    if function.overload:
        proto.overload = function.overload
    proto.input.extend(function.body.input_names)
    proto.output.extend(function.body.output_names)
    proto.value_info.extend(map(_value_info, function.body.value_info))
    _write_opsets(function.opsets, proto)
    for name, default in function.attributes.items():
        if default is None:
            proto.attribute.append(name)
        else:
            _write_attribute(default, proto.attribute_proto.add(name=name), store)
    for node in function.body.nodes:
        write_node(node, proto.node.add(), store)


def _write_opsets(opsets: Mapping[str, int], proto: onnx.ModelProto | onnx.FunctionProto) -> None:
    for domain, version in opsets.items():
        proto.opset_import.add(domain=domain, version=version)


def _value_info(info: ValueInfo) -> onnx.ValueInfoProto:
    proto = onnx.ValueInfoProto.FromString(info.annotations)
    proto.name = info.name
    write_type(info.type, proto.type)
    return proto
