"""From a path, bytes or a ModelProto to a `Model`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto

from onnxloom.errors import ModelError, quoted
from onnxloom.graph.mapped import SMALLEST_MAPPED, Bytes, ExternalFiles, Mapper, files_beside, model_file
from onnxloom.graph.model import Attribute, Function, Graph, Model, Node, SparseTensor, ValueInfo
from onnxloom.graph.order import check_closed, ordered
from onnxloom.graph.tensors import external_entries, read_sparse, read_tensor
from onnxloom.graph.type_protos import read_type, readable
from onnxloom.graph.wire import OWN_BYTES, without_large_tensors
from onnxloom.limits import MAX_SUBGRAPH_DEPTH
from onnxloom.values import Tensor, decode_text, is_float

ModelSource: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_NOTES = ("doc_string", "metadata_props")
_MODEL_NOTES = (
    *_NOTES,
    *("producer_name", "producer_version", "domain", "model_version", "training_info", "configuration"),
)
ATTRIBUTE_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.TYPE_PROTO: "tp",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.TYPE_PROTOS: "type_protos",
}
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the model with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    **{bytes([0x80, protocol]): "a Python pickle" for protocol in range(2, 6)},
    b"\x89HDF": "an HDF5 file, such as a Keras model",
    b"GGUF": "a GGUF file",
    b"<": "a web page or XML",
    b"{": "JSON",
}
_HOLDERS_OF_TENSORS = frozenset(
    ("GraphProto", "FunctionProto", "NodeProto", "AttributeProto", "SparseTensorProto", "TensorProto")
)
_TEXT_HEADER = re.compile(rb"\s*<\s*[a-z_]+\s*:\s*[\d\"\[]")


def load_model(
    source: ModelSource | Model, files: ExternalFiles | None = None, *, mapper: Mapper | None = None
) -> Model:
    """Reads a model and checks its structure. Operators are not looked at.

    Its tensors are its own, but for those of the large external files that a `mapper` maps.
    """
    if isinstance(source, Model):
        return source
    if isinstance(source, onnx.ModelProto):
        return _read_model(source, files or files_beside(None))
    if isinstance(source, bytes | bytearray | memoryview):
        data = np.frombuffer(bytes(source), np.uint8)
        return read_model(parse_thinly(data, "The data"), data.view(_Copying), files or files_beside(None))
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"A model is a path, bytes or a ModelProto, not {type(source).__name__}.")
    file = model_file(path := Path(source))
    return read_model(parse_thinly(file, quoted(path)), file, files_beside(path, mapper))


def parse_thinly(data: Bytes, label: str) -> onnx.ModelProto:
    """The message without its large tensors, which `read_model` then takes from the same bytes."""
    return parse_model(data[:].tobytes() if data.size < SMALLEST_MAPPED else without_large_tensors(data), label)


def read_model(proto: onnx.ModelProto, data: Bytes, files: ExternalFiles) -> Model:
    """Its large tensors are slices of `data` and of the files."""
    is_thinned = data.size >= SMALLEST_MAPPED
    return _read_model(proto, lambda location: data if is_thinned and location == OWN_BYTES else files(location))


class _Copying(np.ndarray):
    """Bytes whose slices are copies, which are aligned and do not keep the whole alive."""

    def __getitem__(self, key: Any) -> Any:
        return self.view(np.ndarray)[key].copy()


def external_locations(proto: onnx.ModelProto) -> list[str]:
    """Of the files that hold its tensors."""

    def locations(message: Any) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            if message.data_location == onnx.TensorProto.EXTERNAL:
                yield external_entries(message).get("location", "")
            return
        for field, value in message.ListFields():
            if field.message_type and field.message_type.name in _HOLDERS_OF_TENSORS:
                for item in [value] if isinstance(value, Message) else value:
                    yield from locations(item)

    return sorted(set(locations(proto)) - {OWN_BYTES})


def parse_model(data: bytes, label: str) -> onnx.ModelProto:
    try:
        proto = onnx.ModelProto.FromString(data)
        if proto.HasField("graph"):
            return proto
        cause = "it has no graph" if data else "it is empty"
    except DecodeError:
        cause = "it cannot be parsed, so it is truncated, damaged, nested too deep or in another format"
    cause = next((f"it is {what}" for start, what in _OTHER_FORMATS.items() if data.startswith(start)), cause)
    if data[4:8] == b"ORTM":
        cause = "it is in onnxruntime's own format; use the .onnx file that it was made from"
    if _TEXT_HEADER.match(data):
        cause = "it is in ONNX's text syntax; convert it with `onnx.parser.parse_model`"
    raise ModelError(f"{label} is not an ONNX model: {cause}.")


def _read_model(proto: onnx.ModelProto, files: ExternalFiles) -> Model:
    if not proto.HasField("graph"):
        raise ModelError("The model has no graph.")
    # Before IR version 3 there were no opset imports.
    opsets = _read_opsets(proto.opset_import) or ({"": 1} if 0 < proto.ir_version < 3 else {})
    functions = [read_function(function, opsets, files) for function in proto.functions]
    by_key = {(function.domain, function.name, function.overload): function for function in functions}
    if len(by_key) < len(functions):
        raise ModelError("Two local functions have the same domain, name and overload.")
    graph = Reader(opsets, files).graph(proto.graph)
    check_closed(graph, "the graph")
    return Model(graph, opsets, proto.ir_version, by_key, _annotations(proto, _MODEL_NOTES))


def read_function(proto: onnx.FunctionProto, outer: Mapping[str, int], files: ExternalFiles | None = None) -> Function:
    opsets = _read_opsets(proto.opset_import)
    reader = Reader({**outer, **opsets}, files)
    attributes: dict[str, Attribute | None] = dict.fromkeys(map(_text, proto.attribute))
    with _blaming(f"The function {quoted(proto.name)}"):
        attributes |= {_text(attribute.name): reader.attribute(attribute) for attribute in proto.attribute_proto}
    body = Graph(
        tuple(map(reader.node, proto.node)),
        tuple(ValueInfo(_text(name)) for name in proto.input),
        tuple(ValueInfo(_text(name)) for name in proto.output),
        value_info=tuple(map(read_value_info, proto.value_info)),
        name=_text(proto.name),
    )
    check_closed(body, f"the function {quoted(proto.name)}")
    notes = _annotations(proto, _NOTES)
    return Function(body.name, _domain(proto.domain), _text(proto.overload), ordered(body), attributes, opsets, notes)


def read_value_info(proto: onnx.ValueInfoProto) -> ValueInfo:
    with _blaming(f"The type of {quoted(proto.name)}"):
        return ValueInfo(_text(proto.name), read_type(proto.type), _annotations(proto, _NOTES))


@dataclass(frozen=True)
class Reader:
    """Reads the parts of one graph, under its opsets. A node of a domain that is not imported gets version 0."""

    opsets: Mapping[str, int]
    files: ExternalFiles | None = None
    depth: int = 0

    def graph(self, proto: onnx.GraphProto) -> Graph:
        if self.depth > MAX_SUBGRAPH_DEPTH:
            raise ModelError(f"Subgraphs are nested past the limit of {MAX_SUBGRAPH_DEPTH} levels.")
        initializers: dict[str, Tensor | SparseTensor] = {}
        notes = {}
        for stored in (*proto.initializer, *proto.sparse_initializer):
            dense = isinstance(stored, onnx.TensorProto)
            named = stored if dense else stored.values
            with _blaming(f"The initializer {quoted(named.name)}"):
                tensor = (read_tensor if dense else read_sparse)(stored, self.files)
            if not _is_same(initializers.setdefault(_text(named.name), tensor), tensor):
                raise ModelError(
                    f"The initializer {quoted(named.name)} is defined more than once, with other contents."
                )
            if annotations := _annotations(named, _NOTES):
                notes[named.name] = annotations
        graph = Graph(
            tuple(map(self.node, proto.node)),
            tuple(map(read_value_info, proto.input)),
            tuple(map(read_value_info, proto.output)),
            initializers,
            tuple(map(read_value_info, proto.value_info)),
            _text(proto.name),
            _annotations(proto, (*_NOTES, "quantization_annotation")),
            notes,
        )
        return ordered(graph)

    def node(self, proto: onnx.NodeProto) -> Node:
        domain, attributes = _domain(proto.domain), dict[str, Attribute]()
        node = Node(
            _text(proto.op_type),
            tuple(map(_text, proto.input)),
            tuple(map(_text, proto.output)),
            attributes,
            self.opsets.get(domain, 0),
            domain,
            _text(proto.name),
            _text(proto.overload),
            annotations=_annotations(proto, (*_NOTES, "device_configurations")),
        )
        for attribute in proto.attribute:
            try:
                if attribute.name in attributes:
                    raise ValueError("it is given more than once")
                attributes[_text(attribute.name)] = self.attribute(attribute)
            except ValueError as error:
                raise ModelError(f"The attribute {quoted(attribute.name)} of the {node} is invalid: {error}.") from None
        return node

    def attribute(self, proto: AttributeProto) -> Attribute:
        notes = _annotations(proto, ("doc_string",))
        if proto.ref_attr_name:
            return Attribute(proto.type, None, _text(proto.ref_attr_name), notes)
        if proto.type not in ATTRIBUTE_FIELDS:
            raise ValueError("it has no type")
        if proto.type == AttributeProto.TENSOR and (tensor_notes := _annotations(proto.t, (*_NOTES, "name"))):
            notes += AttributeProto(t=onnx.TensorProto.FromString(tensor_notes)).SerializeToString()
        return Attribute(proto.type, self._value(proto.type, getattr(proto, ATTRIBUTE_FIELDS[proto.type])), "", notes)

    def _value(self, kind: int, stored: Any) -> Any:
        if kind in (AttributeProto.INTS, AttributeProto.FLOATS):
            array = np.array(stored, np.int64 if kind == AttributeProto.INTS else np.float32)
            array.flags.writeable = False
            return array
        if kind == AttributeProto.STRINGS:
            # A forest repeats a few strings a million times.
            items = stored[:]
            return tuple(map({item: decode_text(item) for item in set(items)}.__getitem__, items))
        if kind in (AttributeProto.TENSORS, AttributeProto.GRAPHS, AttributeProto.SPARSE_TENSORS):
            return tuple(map(self._item, stored))
        return tuple(map(read_type, stored)) if kind == AttributeProto.TYPE_PROTOS else self._item(stored)

    def _item(self, stored: Any) -> Any:
        if isinstance(stored, int | float):
            return stored
        if isinstance(stored, bytes):
            return decode_text(stored)
        if isinstance(stored, onnx.TensorProto):
            return read_tensor(stored, self.files)
        if isinstance(stored, onnx.SparseTensorProto):
            return read_sparse(stored, self.files)
        if isinstance(stored, onnx.GraphProto):
            return replace(self, depth=self.depth + 1).graph(stored)
        return read_type(stored)


def _is_same(first: Tensor | SparseTensor, second: Tensor | SparseTensor) -> bool:
    if first is second or isinstance(first, SparseTensor) or isinstance(second, SparseTensor):
        return first is second
    return first.dtype == second.dtype and np.array_equal(first, second, equal_nan=is_float(first.dtype))


def _text(name: str | bytes) -> str:
    # Protobuf hands back bytes for a string field that is not UTF-8.
    if isinstance(name, bytes):
        raise ModelError(f"The model is damaged: the name {name[:60]!r} is not UTF-8 text.")
    return name


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    # Converters list a domain twice now and then; the specification binds nodes to the highest version.
    opsets: dict[str, int] = {}
    for entry in imports:
        opsets[_domain(entry.domain)] = max(entry.version, opsets.get(_domain(entry.domain), 0))
    return opsets


def _annotations(proto: Any, fields: tuple[str, ...]) -> bytes:
    present = {name: readable(value) for name in fields if (value := getattr(proto, name))}
    return type(proto)(**present).SerializeToString() if present else b""


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ModelError(f"{subject} is invalid: {error}.") from None
