"""What a lowered graph is made of. Statements run in order, and each fills stages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnxloom.compiler.formulas import (
    Axis,
    Expr,
    Index,
    Read,
    Stage,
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
    target: Stage
    indices: tuple[Index, ...]
    axes: tuple[Axis, ...]
    value: Expr
    whole: bool = False

    def rewritten(self, change: Substitution) -> Write:
        place = change.element(Read(self.target, self.indices))
        return replace(self, target=place.stage, indices=place.indices, value=change.expr(self.value))


@dataclass(eq=False, slots=True)
class Invoke:
    """A call of a routine on dense stages. Its first argument counts rows, which it treats one by one.

    `work` is about the cycles that a row takes, and `best_rows` how many it needs at a time to run at full speed.
    A `divisible` one does only the share of the work that its call is given.
    """

    node: Node
    label: str
    kernel: Code
    arguments: tuple[Stage | Size, ...]
    targets: tuple[Stage, ...]
    work: Size
    best_rows: int = 1
    divisible: bool = False

    def __post_init__(self) -> None:
        if any(isinstance(item, Stage) and item.dtype in HALVES for item in self.arguments):
            raise UnsupportedError("it computes in 16-bit floats")


@dataclass(eq=False, slots=True)
class Repeat:
    """Runs `body` while `turn` is below `count` and `going` is not 0. All three are int64 scalars."""

    node: Node
    turn: Stage
    count: Stage
    going: Stage
    body: list[Statement]


Statement: TypeAlias = Write | Invoke | Repeat


def all_statements(statements: Iterable[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Repeat):
            yield from all_statements(statement.body)


def checks_indices(statement: Statement) -> bool:
    """Such a statement must run in full even if nothing reads all of its result."""
    writes = (inner for inner in all_statements([statement]) if isinstance(inner, Write))
    return any(part.op == "checked" for write in writes for part in parts_of(write.value))


def stages_read(statement: Statement) -> list[Stage]:
    if isinstance(statement, Write):
        place = read(statement.target, statement.indices)
        return [
            part.detail.stage for part in parts_of(statement.value, place) if part.op == "read" and part is not place
        ]
    if isinstance(statement, Invoke):
        return [item for item in statement.arguments if isinstance(item, Stage) and item not in statement.targets]
    return [statement.count, statement.going, *(stage for inner in statement.body for stage in stages_read(inner))]


def stages_written(statement: Statement) -> list[Stage]:
    if isinstance(statement, Write):
        return [statement.target]
    if isinstance(statement, Invoke):
        return list(statement.targets)
    return [statement.turn, *(stage for inner in statement.body for stage in stages_written(inner))]


def sizes_in(statement: Statement) -> Iterator[Size]:
    """Every size that running the statement needs the value of."""
    for stage in (*stages_read(statement), *stages_written(statement)):
        yield from stage.shape
    for inner in all_statements([statement]):
        if isinstance(inner, Invoke):
            yield from (item for item in inner.arguments if not isinstance(item, Stage))
        elif isinstance(inner, Write):
            yield from (axis.size for axis in inner.axes)
            for part in parts_of(inner.value, read(inner.target, inner.indices)):
                yield from (size for index in indices_of(part) for size in (index.offset, *index.terms.values()))
                yield from (axis.size for axis in part.detail.axes) if part.op == "reduce" else ()
                yield from [part.detail] if part.op == "checked" else ()
