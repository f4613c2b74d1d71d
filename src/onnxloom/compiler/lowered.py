"""A graph as lowering leaves it: statements, calls that stay on the host, and the arrays that pass between."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import numpy as np

from onnxloom.compiler.formulas import Buffer, Shape
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.executable.format import Origin
from onnxloom.graph.model import Node
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import Tensor


class Kind(Enum):
    """An executable does the first seven by itself. The others need a session, which runs a node of the model on its
    kernel, or one that the compiler made on a built-in kernel, or compiles a node when a run shows its types."""

    CODES, LABELS, ZIPMAP, MEASURE, SEED, IF, LOOP, KERNEL, DERIVED, UNTYPED = range(10)


class HostCall(NamedTuple):
    """`node` runs on the arrays `inputs`, for the node `origin` of the model. `reason` says why it needs a session."""

    kind: Kind
    node: Node
    origin: Node
    inputs: tuple[str, ...] = ()
    reason: str = ""
    bodies: tuple[Lowered, ...] = ()


class Port(NamedTuple):
    """The array by which a buffer enters or leaves native code."""

    name: str
    shape: Shape


@dataclass
class Lowered:
    """`witnesses` gives for each symbol an array and the axis that has that size, and `shapes` those arrays' shapes.
    `words` numbers the strings that native code knows by their codes. `results` describes the outputs."""

    builder: Builder
    inputs: tuple[str, ...] = ()
    host_calls: list[HostCall] = field(default_factory=list)
    ports: dict[Buffer, Port] = field(default_factory=dict)
    witnesses: dict[str, tuple[str, int]] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)
    words: dict[str, int] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    results: tuple[ShapeResult, ...] = ()

    def left_to_numpy(self) -> Iterator[HostCall]:
        for call in self.host_calls:
            yield from [call] if call.reason else ()
            for body in call.bodies:
                yield from body.left_to_numpy()

    def empty_stacks(self, first: int) -> tuple[Tensor, ...] | None:
        """A stack of none of each output from `first` on, if their types are fixed."""
        types = [(result.static_shape, result.dtype) for result in self.results[first:]]
        stacks = tuple(np.empty((0, *shape), dtype) for shape, dtype in types if not (shape is None or dtype is None))
        return stacks if len(stacks) == len(types) else None


def origin_of(node: Node, *, inputs: bool = False) -> Origin:
    return Origin(node.op_type, node.name, node.inputs if inputs else (), node.outputs)
