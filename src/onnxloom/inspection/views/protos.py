"""Protobuf messages as plain Python data, and arrays as bytes."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike
from onnx import AttributeProto

from onnxloom.errors import FeedError, ModelError, quoted
from onnxloom.graph.element_types import dtype_of
from onnxloom.graph.load import ATTRIBUTE_FIELDS, parse_model
from onnxloom.graph.mapped import ExternalFiles, files_beside
from onnxloom.graph.model import SparseTensor
from onnxloom.graph.tensors import read_sparse, read_tensor, write_tensor
from onnxloom.graph.type_protos import read_type
from onnxloom.values import (
    STRING,
    MapType,
    OpaqueType,
    SequenceType,
    Tensor,
    TensorType,
    ValueType,
    decode_text,
    dtype_name,
    is_float,
)

Data = dict[str, Any]


def to_bytes(array: ArrayLike, name: str = "") -> bytes:
    """`array` as a serialized TensorProto, which is what the files of a test_data_set folder hold."""
    proto = onnx.TensorProto(name=name or None)
    try:
        array = np.asarray(array)
        if array.dtype == STRING and not all(isinstance(item, str | bytes) for item in array.flat):
            raise ValueError("an array of objects must hold only text")
        write_tensor(array, proto)
    except ValueError as error:
        raise FeedError(f"The value cannot be stored as a tensor: {error}.") from None
    return proto.SerializeToString()


def from_bytes(data: bytes) -> Tensor:
    """The array in a serialized TensorProto. Strings come as an array of objects."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise FeedError(f"from_bytes takes bytes, not {type(data).__name__}.")
    try:
        return read_tensor(onnx.TensorProto.FromString(bytes(data))).copy()
    except (DecodeError, ValueError) as error:
        cause = "it cannot be parsed" if isinstance(error, DecodeError) else error
        raise FeedError(f"The data is not a serialized tensor: {cause}.") from None


def describe(proto: Any) -> Data:
    """A model, graph, function, node, attribute, tensor, sparse tensor, value info or type as dicts and lists.

    A tensor's "value" is an array, and a sparse tensor's a SciPy COO array. A model may also be a path or bytes.
    """
    files = None
    if isinstance(proto, str | os.PathLike):
        path = Path(proto)
        try:
            proto, files = parse_model(path.read_bytes(), quoted(path)), files_beside(path)
        except OSError as error:
            raise ModelError(f"Cannot read the model {quoted(path)}: {error.strerror}.") from None
    elif isinstance(proto, bytes):
        proto = parse_model(proto, "The data")
    if type(proto) not in _DESCRIBERS:
        kinds = ", ".join(kind.__name__ for kind in _DESCRIBERS)
        raise ModelError(f"describe takes one of {kinds}, not {type(proto).__name__}.")
    return _Describer(files).message(proto)


def _type_data(value_type: ValueType | None) -> Data:
    if value_type is None:
        return {"type": "?", "kind": None}
    data: Data = {"type": str(value_type)}
    if isinstance(value_type, TensorType):
        return data | {
            "kind": "sparse_tensor" if value_type.sparse else "tensor",
            "dtype": None if value_type.dtype is None else dtype_name(value_type.dtype),
            "shape": None if value_type.shape is None else list(value_type.shape),
        }
    if isinstance(value_type, MapType):
        return data | {"kind": "map", "key": dtype_name(value_type.key), "value": _type_data(value_type.value)}
    if isinstance(value_type, OpaqueType):
        return data | {"kind": "opaque"}
    kind = "sequence" if isinstance(value_type, SequenceType) else "optional"
    return data | {"kind": kind, "element": _type_data(value_type.element)}


def _coo_array(tensor: SparseTensor) -> Any:
    """SciPy has no rank 0, and no dtypes beyond NumPy's own: those are widened, which changes no value."""
    from scipy.sparse import coo_array

    values, indices, shape = tensor.values, tensor.indices, tensor.shape or (1,)
    if not tensor.shape or not values.size:
        indices = np.zeros((values.size, len(shape)), np.int64)
    coordinates = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
    if values.dtype == STRING:
        # SciPy refuses to build an array of text, but holds one.
        array = coo_array((np.ones(values.size), coordinates), shape, copy=True)
        array.data = values.copy()
        return array
    if values.dtype == np.float16 or values.dtype.type.__module__ != "numpy":
        values = values.astype(np.float32 if is_float(values.dtype) else np.int8)
    return coo_array((values, coordinates), shape, copy=True)


def _notes(proto: Any, *fields: str) -> Data:
    """Those of the optional fields that are set."""
    notes = {name: value for name in (*fields, "doc_string") if (value := getattr(proto, name))}
    metadata = {entry.key: entry.value for entry in getattr(proto, "metadata_props", ())}
    return notes | ({"metadata": metadata} if metadata else {})


def _opsets(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {entry.domain: entry.version for entry in sorted(proto.opset_import, key=lambda entry: entry.version)}


@dataclass(frozen=True)
class _Describer:
    """Reads messages as they stand, so that a model which cannot run can still be looked at."""

    files: ExternalFiles | None

    def message(self, proto: Any) -> Data:
        try:
            return _DESCRIBERS[type(proto)](self, proto)
        except ValueError as error:
            subject = f"{type(proto).__name__} {quoted(getattr(proto, 'name', ''))}".removesuffix(" ''")
            raise ModelError(f"The {subject} is invalid: {error}.") from None

    def each(self, *lists: Any) -> list[Data]:
        return [self.message(proto) for protos in lists for proto in protos]

    def model(self, proto: onnx.ModelProto) -> Data:
        return {
            "ir_version": proto.ir_version,
            "opsets": _opsets(proto),
            **_notes(proto, "producer_name", "producer_version", "domain", "model_version"),
            "graph": self.graph(proto.graph),
            "functions": self.each(proto.functions),
        }

    def graph(self, proto: onnx.GraphProto) -> Data:
        return {
            "name": proto.name,
            **_notes(proto),
            "inputs": self.each(proto.input),
            "outputs": self.each(proto.output),
            "initializers": self.each(proto.initializer, proto.sparse_initializer),
            "nodes": self.each(proto.node),
            "value_info": self.each(proto.value_info),
        }

    def function(self, proto: onnx.FunctionProto) -> Data:
        return {
            "name": proto.name,
            "domain": proto.domain,
            **_notes(proto, "overload"),
            "opsets": _opsets(proto),
            "inputs": list(proto.input),
            "outputs": list(proto.output),
            "attributes": dict.fromkeys(proto.attribute) | self._attribute_values(proto.attribute_proto),
            "nodes": self.each(proto.node),
            "value_info": self.each(proto.value_info),
        }

    def node(self, proto: onnx.NodeProto) -> Data:
        return {
            "name": proto.name,
            "op_type": proto.op_type,
            "domain": proto.domain,
            **_notes(proto, "overload"),
            "inputs": list(proto.input),
            "outputs": list(proto.output),
            "attributes": self._attribute_values(proto.attribute),
        }

    def _attribute_values(self, attributes: Any) -> Data:
        return {data["name"]: data["value"] for data in self.each(attributes)}

    def attribute(self, proto: AttributeProto) -> Data:
        kind = AttributeProto.AttributeType.Name(proto.type).lower()
        return {"name": proto.name, "type": kind, **_notes(proto), "value": self._attribute_value(proto)}

    def _attribute_value(self, proto: AttributeProto) -> Any:
        if proto.ref_attr_name:
            return {"reference": proto.ref_attr_name}
        if proto.type not in ATTRIBUTE_FIELDS:
            raise ValueError("it has no type")
        stored = getattr(proto, ATTRIBUTE_FIELDS[proto.type])
        if proto.type in (AttributeProto.INT, AttributeProto.FLOAT):
            return stored
        if proto.type in (AttributeProto.INTS, AttributeProto.FLOATS):
            return stored[:]
        if proto.type in (AttributeProto.STRING, AttributeProto.STRINGS):
            return decode_text(stored) if isinstance(stored, bytes) else [*map(decode_text, stored)]
        return self.message(stored) if type(stored) in _DESCRIBERS else self.each(stored)

    def tensor(self, proto: onnx.TensorProto) -> Data:
        data = {"name": proto.name, **_type_data(TensorType(dtype_of(proto.data_type), tuple(proto.dims)))}
        data |= _notes(proto)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            data["external_data"] = {entry.key: entry.value for entry in proto.external_data}
        return data | {"value": None if "external_data" in data and not self.files else read_tensor(proto, self.files)}

    def sparse_tensor(self, proto: onnx.SparseTensorProto) -> Data:
        tensor = read_sparse(proto, self.files)
        if tensor.indices.ndim == 1 and math.prod(tensor.shape) > np.iinfo(np.int64).max:
            raise ValueError(f"its dims {list(tensor.shape)} are too large for flat indices")
        type_data = _type_data(TensorType(tensor.dtype, tensor.shape, sparse=True))
        return {"name": proto.values.name, **type_data, "value": _coo_array(tensor)}

    def value_info(self, proto: onnx.ValueInfoProto) -> Data:
        return {"name": proto.name, **self.type(proto.type), **_notes(proto)}

    def type(self, proto: onnx.TypeProto) -> Data:
        return _type_data(read_type(proto))


_DESCRIBERS: dict[type, Callable[[_Describer, Any], Data]] = {
    onnx.ModelProto: _Describer.model,
    onnx.GraphProto: _Describer.graph,
    onnx.FunctionProto: _Describer.function,
    onnx.NodeProto: _Describer.node,
    onnx.AttributeProto: _Describer.attribute,
    onnx.TensorProto: _Describer.tensor,
    onnx.SparseTensorProto: _Describer.sparse_tensor,
    onnx.ValueInfoProto: _Describer.value_info,
    onnx.TypeProto: _Describer.type,
}
