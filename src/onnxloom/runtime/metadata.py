"""The objects that describe a session, as code written for onnxruntime expects them."""

from dataclasses import dataclass, field
from enum import IntEnum

import onnx

from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.graph.type_protos import readable
from onnxloom.values import DType, MapType, OptionalType, SequenceType, TensorType, ValueType

CPU_PROVIDER = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


class GraphOptimizationLevel(IntEnum):
    """Accepted and ignored: `engine` decides whether a graph is rewritten."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Accepted and ignored: nodes run in order, and threads share the work inside them."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` has an effect; 0 uses every core. Other settings are accepted and ignored."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    log_severity_level: int = 2
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Accepted and ignored: the entries tune onnxruntime's internals."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output. `type` reads like "tensor(float)", and `shape` holds sizes, names and None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def node_arg(info: ValueInfo) -> NodeArg:
    inner = info.type.element if isinstance(info.type, OptionalType) else info.type
    shape = inner.shape or () if isinstance(inner, TensorType) else ()
    return NodeArg(info.name, _type_text(info.type), [None if size == -1 else size for size in shape])


def _type_text(value_type: ValueType | None) -> str:
    if isinstance(value_type, TensorType):
        return f"{'sparse_' * value_type.sparse}tensor({_element_text(value_type.dtype)})"
    if isinstance(value_type, SequenceType):
        return f"seq({_type_text(value_type.element)})"
    if isinstance(value_type, OptionalType):
        return f"optional({_type_text(value_type.element)})"
    if isinstance(value_type, MapType):
        return f"map({_element_text(value_type.key)},{_type_text(value_type.value)})"
    return str(value_type or "undefined")


def _element_text(dtype: DType | None) -> str:
    return str(onnx.TensorProto.DataType.Name(0 if dtype is None else code_of(dtype))).lower()


def model_metadata(model: Model) -> ModelMetadata:
    notes = onnx.ModelProto.FromString(model.annotations)
    return ModelMetadata(
        notes.producer_name,
        model.graph.name,
        onnx.GraphProto.FromString(model.graph.annotations).doc_string,
        notes.domain,
        notes.doc_string,
        notes.model_version,
        {readable(entry.key): readable(entry.value) for entry in notes.metadata_props},
    )
