"""The model as it was given, so that the tuned one differs from it in nothing but its weights and its mode."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from onnxloom.errors import ModelError
from onnxloom.files import replacing
from onnxloom.graph.load import ModelSource, load_model
from onnxloom.graph.model import Graph, Model
from onnxloom.graph.save import from_portable, save_model, to_portable, to_proto
from onnxloom.graph.tensors import write_tensor
from onnxloom.training.fitting.state import TrainingState
from onnxloom.training.model.modes import in_inference_mode
from onnxloom.training.model.storage import with_weights
from onnxloom.values import Tensor


@dataclass(frozen=True, eq=False)
class Original:
    """`data` is the serialized model. A model with external data has none, and is written anew."""

    model: Model
    data: bytes | None

    @classmethod
    def load(cls, source: ModelSource) -> "Original":
        # Whatever fails here is external data or size, or else a fault that load_model will put in words.
        with suppress(OSError, ValueError, EncodeError, ModelError):
            data = Path(source).read_bytes() if isinstance(source, str | os.PathLike) else source
            data = data.SerializeToString() if isinstance(data, onnx.ModelProto) else data
            if isinstance(data, bytes):
                return cls(load_model(data), data)
        return cls(load_model(source), None)

    @classmethod
    def from_plain(cls, data: bytes, blobs: list[Tensor]) -> "Original":
        return cls(from_portable(data, blobs), None if blobs else data)

    def to_plain(self) -> tuple[bytes, list[Tensor]]:
        return to_portable(self.model) if self.data is None else (self.data, [])

    def tuned(self, state: TrainingState, *, partly: bool = False) -> onnx.ModelProto:
        new = with_weights(self.model, state.weights, partly=partly)
        served = as_served(new, state)
        if served is not new or self.data is None:
            return to_proto(served)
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
    """Writes into `proto`, which `old` was read from, the values that `new` does not share with `old`."""
    for tensor in proto.initializer if isinstance(proto, onnx.GraphProto) else ():
        if new.initializers[tensor.name] is not old.initializers[tensor.name]:
            _refill(tensor, new.constant(tensor.name))
    for node in proto.node:
        output = next(filter(None, node.output), None)
        for stored in node.attribute if output else ():
            before, after = (graph.producers[output or ""].attributes[stored.name].value for graph in (old, new))
            if after is before:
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
    for field in ("dims", "float_data", "double_data", "int32_data"):
        tensor.ClearField(field)
    write_tensor(value, tensor)
