"""What a model takes and gives, and says of itself."""

from dataclasses import dataclass, field
from typing import NamedTuple

from onnxloom.values import ValueType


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


class Input(NamedTuple):
    name: str
    type: ValueType | None


class Signature(NamedTuple):
    """`needed` are the inputs that the outputs depend on. `input_names` has those with a default too."""

    inputs: tuple[NodeArg, ...]
    outputs: tuple[NodeArg, ...]
    overridable: tuple[NodeArg, ...]
    input_names: tuple[str, ...]
    needed: tuple[Input, ...]
    metadata: ModelMetadata
