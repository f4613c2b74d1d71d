"""TensorProto and SparseTensorProto to and from arrays, external data included."""

import math
from collections.abc import Callable
from typing import TypeAlias

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

from onnxloom.errors import quoted
from onnxloom.graph.element_types import code_of, dtype_of
from onnxloom.graph.mapped import ExternalFiles, check_readable, files_beside
from onnxloom.graph.model import SparseTensor
from onnxloom.graph.type_protos import readable
from onnxloom.limits import check_tensor_size
from onnxloom.values import STRING, DType, Tensor, decode_text, encode_text, is_float

# Stores a tensor's bytes somewhere else, and answers with the location and offset.
ExternalStore: TypeAlias = Callable[[Tensor], tuple[str, int]]

SMALLEST_EXTERNAL_BYTES = 1024


def bits_of(dtype: DType) -> int:
    """The stored width of one element."""
    if dtype.type.__module__ == "numpy":
        return dtype.itemsize * 8
    return (ml_dtypes.finfo(dtype) if is_float(dtype) else ml_dtypes.iinfo(dtype)).bits


def read_tensor(proto: onnx.TensorProto, files: ExternalFiles | None = None) -> Tensor:
    """A read-only array, which need not be aligned. Raises ValueError if the message contradicts itself."""
    dtype = dtype_of(proto.data_type)
    shape = check_tensor_size(proto.dims, dtype)
    count = math.prod(shape)
    if dtype == STRING:
        _check_length(len(proto.string_data), count, shape, "strings")
        array = np.array([decode_text(item) for item in proto.string_data], STRING).reshape(shape)
    elif proto.data_location == onnx.TensorProto.EXTERNAL:
        array = _from_raw(
            _external_bytes(proto, files or files_beside(None), _stored_bytes(count, dtype)), proto, shape
        )
    elif proto.HasField("raw_data"):
        array = _from_raw(np.frombuffer(proto.raw_data, np.uint8), proto, shape)
    else:
        stored = len(getattr(proto, onnx.helper.tensor_dtype_to_field(proto.data_type)))
        packed = bits_of(dtype) in (2, 4)
        expected = _stored_bytes(count, dtype) if packed else 2 * count if dtype.kind == "c" else count
        _check_length(stored, expected, shape, "elements")
        array = numpy_helper.to_array(proto)
    array.flags.writeable = False
    return array


def _stored_bytes(count: int, dtype: DType) -> int:
    return -(-count * bits_of(dtype) // 8)


def _check_length(found: int, expected: int, shape: tuple[int, ...], unit: str) -> None:
    if found != expected:
        raise ValueError(f"its dims {list(shape)} need {expected} {unit}, but it holds {found}")


def external_entries(proto: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: readable(entry.value) for entry in proto.external_data}


def _external_bytes(proto: onnx.TensorProto, files: ExternalFiles, needed: int) -> Tensor:
    entries = external_entries(proto)
    location = entries.get("location", "")
    # Some writers give a length of 0 for one that they do not state.
    data, offset, length = files(location), int(entries.get("offset", 0)), int(entries.get("length", 0)) or needed
    if offset < 0 or length < 0 or offset + length > data.size:
        raise ValueError(
            f"the external data file {quoted(location)} is too short: "
            f"it has {data.size} bytes, and {length} are wanted from offset {offset}"
        )
    return data[offset : offset + length]


def _from_raw(raw: Tensor, proto: onnx.TensorProto, shape: tuple[int, ...]) -> Tensor:
    dtype = dtype_of(proto.data_type)
    _check_length(raw.size, _stored_bytes(math.prod(shape), dtype), shape, "bytes")
    if bits_of(dtype) < 8:
        return numpy_helper.to_array(onnx.TensorProto(dims=shape, data_type=proto.data_type, raw_data=raw.tobytes()))
    return raw.view(dtype).reshape(shape)


def write_tensor(array: Tensor, proto: onnx.TensorProto, store: ExternalStore | None = None) -> None:
    check_readable(array)
    proto.data_type = code_of(array.dtype)
    proto.dims.extend(array.shape)
    if proto.data_type == onnx.TensorProto.STRING:
        proto.string_data.extend(map(encode_text, array.ravel().tolist()))
        return
    if bits_of(array.dtype) < 8:
        raw = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    else:
        raw = np.ascontiguousarray(array, dtype_of(proto.data_type)).reshape(-1).view(np.uint8)
    if store is None or raw.size < SMALLEST_EXTERNAL_BYTES:
        proto.raw_data = raw.tobytes()
        return
    location, offset = store(raw)
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", raw.size)):
        proto.external_data.add(key=key, value=str(value))


def read_sparse(proto: onnx.SparseTensorProto, files: ExternalFiles | None = None) -> SparseTensor:
    values, shape = read_tensor(proto.values, files), tuple(proto.dims)
    indices = read_tensor(proto.indices, files) if proto.HasField("indices") else np.zeros(0, np.int64)
    if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape not in (values.shape, (values.size, len(shape))):
        raise ValueError(f"it has sparse values of shape {list(values.shape)} and indices {list(indices.shape)}")
    ends = math.prod(shape) if indices.ndim == 1 else np.array(shape)
    if any(size < 0 for size in shape) or (indices < 0).any() or (indices >= ends).any():
        raise ValueError(f"a sparse index lies outside its dims {list(shape)}")
    return SparseTensor(values, indices, shape)


def write_sparse(tensor: SparseTensor, proto: onnx.SparseTensorProto, store: ExternalStore | None = None) -> None:
    write_tensor(tensor.values, proto.values, store)
    write_tensor(tensor.indices, proto.indices, store)
    proto.dims.extend(tensor.shape)
