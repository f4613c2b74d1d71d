"""Loads a model with the sizes, initializers and external data that its session's options give."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxloom.compat.options import Additions
from onnxloom.compat.values import plain_value
from onnxloom.errors import ModelError, listed, quoted
from onnxloom.graph.element_types import code_of
from onnxloom.graph.load import ModelSource, load_model, parse_model
from onnxloom.graph.mapped import Bytes, files_beside, model_file
from onnxloom.graph.model import Model
from onnxloom.graph.tensors import write_tensor
from onnxloom.values import type_of


def edited_model(source: ModelSource, added: Additions, data_folder: str) -> Model:
    """The message is edited before it is read, since the files that it names may not exist."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    proto = _own_proto(source)
    for info in proto.graph.input:
        _fix_sizes(info, added)
    if unknown := added.external_initializers.keys() - {stored.name for stored in proto.graph.initializer}:
        raise ModelError(f"The options give the external initializer {listed(sorted(unknown))}, which the model lacks.")
    _replace_initializers(proto.graph, added.external_initializers | added.initializers)
    on_disk = files_beside(Path(data_folder, "model.onnx") if data_folder else path)

    def file(location: str) -> Bytes:
        data = added.external_files.get(os.path.normpath(location))
        return on_disk(location) if data is None else np.frombuffer(data, np.uint8)

    return load_model(proto, file)


def _own_proto(source: ModelSource) -> onnx.ModelProto:
    if isinstance(source, str | os.PathLike):
        return parse_model(model_file(Path(source))[:].tobytes(), quoted(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return parse_model(bytes(source), "The data")
    if not isinstance(source, onnx.ModelProto):
        raise ModelError(f"A model is a path, bytes or a ModelProto, not {type(source).__name__}.")
    proto = onnx.ModelProto()
    proto.CopyFrom(source)
    return proto


def _fix_sizes(info: onnx.ValueInfoProto, added: Additions) -> None:
    for axis, dim in enumerate(info.type.tensor_type.shape.dim):
        sizes = {added.sizes_by_name.get(dim.dim_param), added.sizes_by_denotation.get(dim.denotation.lower())}
        if not (wanted := {size for size in sizes if size is not None}):
            continue
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            wanted.add(dim.dim_value)
        if len(wanted) > 1:
            raise ModelError(f"Axis {axis} of {quoted(info.name)} is given each of the sizes {sorted(wanted)}.")
        dim.dim_value = wanted.pop()


def _replace_initializers(graph: onnx.GraphProto, values: Mapping[str, Any]) -> None:
    for stored in graph.initializer:
        if (name := stored.name) not in values:
            continue
        array = np.asarray(plain_value(values[name]))
        if (code_of(array.dtype), array.shape) != (stored.data_type, tuple(stored.dims)):
            raise ModelError(f"The initializer {quoted(name)} is not {type_of(array)}, which the options give for it.")
        stored.Clear()
        stored.name = name
        write_tensor(array, stored)
