"""What a lowered graph is made of. Statements run in order, and each fills buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnxloom.compiler.formulas import (
    Axis,
    Buffer,
    Expr,
    Index,
    Read,
    Substitution,
    UnsupportedError,
    indices_of,
    parts_of,
    read,
)
from onnxloom.compiler.llvm.writer import Code
from onnxloom.dims import Size
from onnxloom.graph.element_types import HALVES
from onnxloom.graph.model import Node


@dataclass(eq=False, slots=True)
class Write:
    """For every position along `axes`, stores `value` in `target` at `indices`.

    A `whole` write is the only one of its target and fills it in order, so its readers can compute it in place.
    """

    node: Node
    target: Buffer
    indices: tuple[Index, ...]
    axes: tuple[Axis, ...]
    value: Expr
    whole: bool = False

    def rewritten(self, change: Substitution) -> Write:
        place = change.element(Read(self.target, self.indices))
        return replace(self, target=place.buffer, indices=place.indices, value=change.expr(self.value))


@dataclass(eq=False, slots=True)
class ExternCall:
    """A call of a routine on dense buffers. Its first argument counts rows, which it treats one by one.

    `work` is about the cycles that a row takes, and `best_rows` how many it needs at a time to run at full speed.
    A `divisible` one does only the share of the work that its call is given.
    """

    node: Node
    label: str
    kernel: Code
    arguments: tuple[Buffer | Size, ...]
    targets: tuple[Buffer, ...]
    work: Size
    best_rows: int = 1
    divisible: bool = False

    def __post_init__(self) -> None:
        if any(isinstance(item, Buffer) and item.dtype in HALVES for item in self.arguments):
            raise UnsupportedError("it computes in 16-bit floats")


@dataclass(eq=False, slots=True)
class Repeat:
    """Runs `body` while `turn` is below `count` and `going` is not 0. All three are int64 scalars."""

    node: Node
    turn: Buffer
    count: Buffer
    going: Buffer
    body: list[Statement]


Statement: TypeAlias = Write | ExternCall | Repeat


def all_statements(statements: Iterable[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Repeat):
            yield from all_statements(statement.body)


def checks_indices(statement: Statement) -> bool:
    """Such a statement must run in full even if nothing reads all of its result."""
    writes = (inner for inner in all_statements([statement]) if isinstance(inner, Write))
    return any(part.op == "checked" for write in writes for part in parts_of(write.value))


def buffers_read(statement: Statement) -> list[Buffer]:
    if isinstance(statement, Write):
        place = read(statement.target, statement.indices)
        return [
            part.detail.buffer for part in parts_of(statement.value, place) if part.op == "read" and part is not place
        ]
    if isinstance(statement, ExternCall):
        return [item for item in statement.arguments if isinstance(item, Buffer) and item not in statement.targets]
    return [statement.count, statement.going, *(buffer for inner in statement.body for buffer in buffers_read(inner))]


def buffers_written(statement: Statement) -> list[Buffer]:
    if isinstance(statement, Write):
        return [statement.target]
    if isinstance(statement, ExternCall):
        return list(statement.targets)
    return [statement.turn, *(buffer for inner in statement.body for buffer in buffers_written(inner))]


def sizes_in(statement: Statement) -> Iterator[Size]:
    """Every size that running the statement needs the value of."""
    for buffer in (*buffers_read(statement), *buffers_written(statement)):
        yield from buffer.shape
    for inner in all_statements([statement]):
        if isinstance(inner, ExternCall):
            yield from (item for item in inner.arguments if not isinstance(item, Buffer))
        elif isinstance(inner, Write):
            yield from (axis.size for axis in inner.axes)
            for part in parts_of(inner.value, read(inner.target, inner.indices)):
                yield from (size for index in indices_of(part) for size in (index.offset, *index.terms.values()))
                yield from (axis.size for axis in part.detail.axes) if part.op == "reduce" else ()
                yield from [part.detail] if part.op == "checked" else ()
