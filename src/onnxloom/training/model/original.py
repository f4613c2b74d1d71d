"""The model as it was given, so that the tuned one differs from it in nothing but its weights and its mode."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from onnxloom.errors import ModelError, quoted
from onnxloom.files import replacing
from onnxloom.graph.load import ModelSource, load_model, parse_model, read_model
from onnxloom.graph.mapped import FileBytes, files_beside, model_file
from onnxloom.graph.model import Graph, Model
from onnxloom.graph.save import from_portable, save_model, to_portable, to_proto
from onnxloom.graph.tensors import write_tensor
from onnxloom.graph.wire import without_large_tensors
from onnxloom.training.fitting.state import TrainingState
from onnxloom.training.model.modes import in_inference_mode
from onnxloom.training.model.storage import with_weights
from onnxloom.training.model.ties import without_repeats
from onnxloom.values import Tensor


@dataclass(frozen=True, eq=False)
class Original:
    """`data` is the serialized model, less the large tensors that `model` holds.

    A model with external data has none, and is written anew.
    """

    model: Model
    data: bytes | None

    @classmethod
    def load(cls, source: ModelSource) -> "Original":
        # Whatever fails here is external data or size, or else a fault that load_model will put in words.
        with suppress(OSError, ValueError, EncodeError, ModelError):
            data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
            if isinstance(data, bytes):
                return cls(without_repeats(load_model(data)), without_large_tensors(np.frombuffer(data, np.uint8)))
            if isinstance(data, str | os.PathLike):
                file = model_file(Path(data))
                if not isinstance(file, FileBytes):
                    return cls.load(file.tobytes())
                thin = without_large_tensors(file)
                model = read_model(parse_model(thin, quoted(data)), file, files_beside(None))
                return cls(without_repeats(model), thin)
        return cls(without_repeats(load_model(source)), None)

    @classmethod
    def from_plain(cls, data: bytes, blobs: list[Tensor]) -> "Original":
        return cls(without_repeats(from_portable(data, blobs)), None) if blobs else cls.load(data)

    def to_plain(self) -> tuple[bytes, list[Tensor]]:
        return to_portable(self.model) if self.data is None else (self._patched(self.model).SerializeToString(), [])

    def tuned(self, state: TrainingState, *, partly: bool = False) -> onnx.ModelProto:
        new = with_weights(self.model, state.weights, partly=partly)
        served = as_served(new, state)
        if served is not new or self.data is None:
            return to_proto(served)
        return self._patched(new)

    def _patched(self, new: Model) -> onnx.ModelProto:
        assert self.data is not None
        proto = onnx.ModelProto.FromString(self.data)
        _patch(proto.graph, self.model.graph, new.graph)
        for function, old, changed in zip(proto.functions, self.model.functions, new.functions.values(), strict=True):
            _patch(function, self.model.functions[old].body, changed.body)
        return proto

    def save_tuned(self, state: TrainingState, path: str | os.PathLike[str]) -> None:
        if self.data is None:
            return save_model(as_served(with_weights(self.model, state.weights), state), path)
        with replacing(path) as temporary:
            temporary.write_bytes(self.tuned(state).SerializeToString())


def as_served(model: Model, state: TrainingState) -> Model:
    return in_inference_mode(model) if state.inference_mode else model


def _patch(proto: onnx.GraphProto | onnx.FunctionProto, old: Graph, new: Graph) -> None:
    """Writes into `proto`, which `old` was read from, the values that `new` does not share with `old`.

    It gets its large tensors back, too.
    """
    for tensor in proto.initializer if isinstance(proto, onnx.GraphProto) else ():
        if new.initializers[tensor.name] is not old.initializers[tensor.name] or tensor.external_data:
            _refill(tensor, new.constant(tensor.name))
    for node in proto.node:
        output = next(filter(None, node.output), None)
        for stored in node.attribute if output else ():
            before, after = (graph.producers[output or ""].attributes[stored.name].value for graph in (old, new))
            if after is before and not stored.t.external_data:
                continue
            if stored.type == stored.GRAPH:
                _patch(stored.g, before, after)
            elif stored.type == stored.TENSOR:
                _refill(stored.t, after)
            elif stored.type == stored.FLOATS:
                stored.floats[:] = after.tolist()
            elif stored.type == stored.FLOAT:
                stored.f = after


def _refill(tensor: onnx.TensorProto, value: Tensor) -> None:
    for field in ("dims", "float_data", "double_data", "int32_data", "external_data", "data_location"):
        tensor.ClearField(field)
    write_tensor(value, tensor)
