"""Models, graphs, nodes and attributes. Nothing here changes once built; use `dataclasses.replace`.

`annotations` holds, serialized, the fields of the matching protobuf message that do not affect a run
(documentation, metadata, quantization notes), so that saving loses nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
from onnx import AttributeProto

from onnxloom.errors import node_text
from onnxloom.limits import check_tensor_size
from onnxloom.values import STRING, Tensor, ValueType

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"
# Operators that exist only in rewritten graphs.
PRIVATE = "onnxloom"
_ARRAY_KINDS = (AttributeProto.INTS, AttributeProto.FLOATS)


@dataclass(frozen=True, slots=True, eq=False)
class SparseTensor:
    """`indices` is [n] flat positions or [n, rank] coordinates."""

    values: Tensor
    indices: Tensor
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def dense(self) -> Tensor:
        shape = check_tensor_size(self.shape, self.dtype)
        dense = np.full(shape, "", STRING) if self.dtype == STRING else np.zeros(shape, self.dtype)
        if self.indices.ndim == 1:
            dense.reshape(-1)[self.indices] = self.values
        else:
            dense[tuple(self.indices.T)] = self.values
        dense.flags.writeable = False
        return dense


@dataclass(frozen=True, slots=True, eq=False)
class Attribute:
    """`kind` is an `AttributeProto` type. Lists of numbers are read-only arrays, and other lists are tuples.

    In a function's body, `reference` names the function's attribute that supplies the value.
    """

    kind: int
    value: Any
    reference: str = ""
    annotations: bytes = b""

    @property
    def plain(self) -> Any:
        """The value, with lists of numbers as tuples."""
        return tuple(self.value.tolist()) if self.kind in _ARRAY_KINDS else self.value

    @property
    def graphs(self) -> tuple[Graph, ...]:
        if self.reference:
            return ()
        if self.kind == AttributeProto.GRAPH:
            return (self.value,)
        return self.value if self.kind == AttributeProto.GRAPHS else ()


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """`version` is the opset of the node's domain where it stands. An omitted input or output is named ""."""

    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]
    version: int
    domain: str = ""
    name: str = ""
    overload: str = ""
    # The model needs float64 from this ai.onnx.ml node, although its schema says float32.
    double_outputs: bool = False
    annotations: bytes = b""

    @property
    def subgraphs(self) -> Iterator[Graph]:
        for attribute in self.attributes.values():
            yield from attribute.graphs

    @property
    def captured(self) -> tuple[str, ...]:
        """The outer names that the node's subgraphs read."""
        return tuple(dict.fromkeys(name for graph in self.subgraphs for name in graph.outer_names))

    @property
    def reads(self) -> tuple[str, ...]:
        """Every name that the node needs."""
        return (*filter(None, self.inputs), *self.captured) if self.attributes else tuple(filter(None, self.inputs))

    def is_op(self, *op_types: str, domain: str = "") -> bool:
        return self.domain == domain and self.op_type in op_types

    def __str__(self) -> str:
        return node_text(self.op_type, self.name, self.outputs)


@dataclass(frozen=True, slots=True)
class ValueInfo:
    name: str
    type: ValueType | None = None
    annotations: bytes = field(default=b"", compare=False)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes stand in an order in which they can run. An initializer that is also an input is its default."""

    nodes: tuple[Node, ...]
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    initializers: Mapping[str, Tensor | SparseTensor] = field(default_factory=dict)
    value_info: tuple[ValueInfo, ...] = ()
    name: str = "graph"
    annotations: bytes = b""
    initializer_annotations: Mapping[str, bytes] = field(default_factory=dict)

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(info.name for info in self.inputs)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(info.name for info in self.outputs)

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def local_names(self) -> frozenset[str]:
        return frozenset((*self.input_names, *self.initializers, *self.producers))

    @cached_property
    def outer_names(self) -> tuple[str, ...]:
        """The names that the graph reads from those around it."""
        read = (*(name for node in self.nodes for name in node.reads), *self.output_names)
        return tuple(dict.fromkeys(name for name in read if name and name not in self.local_names))

    @cached_property
    def declared_types(self) -> Mapping[str, ValueType]:
        infos = (*self.value_info, *self.outputs, *self.inputs)
        return {info.name: info.type for info in infos if info.type is not None}

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what it has cached, so that equal graphs give equal pickles."""
        return Graph, tuple(getattr(self, own.name) for own in fields(self))

    def constant(self, name: str) -> Tensor:
        """The initializer `name`, dense."""
        tensor = self.initializers[name]
        return tensor.dense() if isinstance(tensor, SparseTensor) else tensor

    def walk(self) -> Iterator[Graph]:
        """This graph and every graph nested in it."""
        yield self
        for node in self.nodes:
            for subgraph in node.subgraphs:
                yield from subgraph.walk()


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    """A local function or an operator's body. An attribute with no default maps to None."""

    name: str
    domain: str
    overload: str
    body: Graph
    attributes: Mapping[str, Attribute | None]
    opsets: Mapping[str, int]
    annotations: bytes = b""


@dataclass(frozen=True, slots=True, eq=False)
class Model:
    """`functions` is keyed by domain, name and overload."""

    graph: Graph
    opsets: Mapping[str, int]
    ir_version: int = 10
    functions: Mapping[tuple[str, str, str], Function] = field(default_factory=dict)
    annotations: bytes = b""

    def function_called_by(self, node: Node) -> Function | None:
        return self.functions.get((node.domain, node.op_type, node.overload))
