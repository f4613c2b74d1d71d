"""A graph as the compiler leaves it: statements, calls that stay in Python, and the arrays that pass between."""

from dataclasses import dataclass, field
from typing import NamedTuple

from onnxloom.compiler.formulas import Shape, Stage
from onnxloom.compiler.lowering.builder import Builder
from onnxloom.graph.model import Node, SparseTensor
from onnxloom.values import Tensor


class HostCall(NamedTuple):
    """A node that runs in Python, on the values `inputs`. It is `derived` if an expansion made it, and `untyped` if
    it could be lowered once the types of its inputs are known."""

    node: Node
    inputs: tuple[str, ...]
    origin: Node
    derived: bool = False
    untyped: bool = False


class Port(NamedTuple):
    """The array by which a stage enters or leaves native code."""

    name: str
    shape: Shape


@dataclass
class Lowered:
    """`witnesses` gives for each symbol an array and the axis that has that size. `makers` gives for each symbol
    that only a run can tell the operator whose result first shows it."""

    builder: Builder
    host_calls: list[HostCall] = field(default_factory=list)
    ports: dict[Stage, Port] = field(default_factory=dict)
    witnesses: dict[str, tuple[str, int]] = field(default_factory=dict)
    makers: dict[str, str] = field(default_factory=dict)
    constants: dict[str, Tensor | SparseTensor] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
