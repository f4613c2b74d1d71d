"""The one form that a model has in the compiler, from lowering to encoding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple, Self

from onnxloom.compiler.formulas import Buffer, Shape
from onnxloom.compiler.statements import Block, Guard, Statement, walk
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import Size
from onnxloom.executable.format import Variant
from onnxloom.graph.model import Node
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import Tensor


class Kind(Enum):
    """Any host does the first four. The others need a session, which runs a node of the model on its kernel, or one
    that the compiler made on a built-in kernel, or compiles a node when a run shows its types."""

    CODES, LABELS, ZIPMAP, SEED, KERNEL, DERIVED, UNTYPED = range(7)


@dataclass(eq=False)
class HostCall(Statement):
    """`node` runs on the arrays `inputs`, outside native code. `reason` says why it needs a session.

    One that `is_numeric` has no text, container or kernel of the user's to excuse that.
    """

    kind: Kind
    node: Node
    inputs: tuple[str, ...]
    reason: str = ""
    is_numeric: bool = False


class Port(NamedTuple):
    """The array by which a buffer enters or leaves native code. With a `rank`, it has only that many last sizes."""

    name: str
    shape: Shape
    rank: Size | None = None


class Witness(NamedTuple):
    """The array and the axis whose size is a symbol's value."""

    array: str
    axis: int


@dataclass(eq=False)
class Region(Statement):
    """One native call. `witnesses` has the symbols that come from outside it.

    If it has a `row_symbol`, it treats those rows one by one, and may run on any block of them at a time. Buffers that
    are never alive together share a number in `slots`, and with it their memory. Each key of `aliases` lies in the
    memory of an input.
    """

    body: Block
    inputs: Mapping[Buffer, Port]
    outputs: Mapping[Buffer, Port]
    witnesses: Mapping[str, Witness]
    row_symbol: str | None = None
    slots: Mapping[Buffer, int] = field(default_factory=dict)
    aliases: Mapping[Buffer, Buffer] = field(default_factory=dict)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    def map_blocks(self, change: Callable[[Block], Iterable[Statement]]) -> Self:
        return replace(self, body=tuple(change(self.body)))


@dataclass
class Program:
    """For inputs that fit `variant`. `inputs` and `outputs` name arrays, and `results` describes the outputs.

    `shapes` has those of the `witnesses`' arrays. `words` numbers the strings that native code knows by their codes.
    `donated` names for some outputs the input whose memory they may take.
    """

    target: Target
    variant: Variant
    inputs: tuple[str, ...]
    body: Block = ()
    outputs: tuple[str, ...] = ()
    results: tuple[ShapeResult, ...] = ()
    ports: dict[Buffer, Port] = field(default_factory=dict)
    witnesses: dict[str, Witness] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)
    words: dict[str, int] = field(default_factory=dict)
    donated: dict[str, str] = field(default_factory=dict)

    @property
    def guesses(self) -> bool:
        return any(isinstance(statement, Guard) and statement.is_guess for statement in walk(*self.body))

    def left_to_numpy(self) -> Iterator[HostCall]:
        return (statement for statement in self.body if isinstance(statement, HostCall) and statement.reason)

    def map_regions(self, change: Callable[[Region], Region]) -> Program:
        return replace(self, body=tuple(change(item) if isinstance(item, Region) else item for item in self.body))

    def map_blocks(self, change: Callable[[Block, Region], Iterable[Statement]]) -> Program:
        """With every block of every region changed, the inner ones first."""

        def changed(block: Block, region: Region) -> Iterable[Statement]:
            return change(tuple(own.map_blocks(lambda inner: changed(inner, region)) for own in block), region)

        return self.map_regions(lambda region: region.map_blocks(lambda body: changed(body, region)))
