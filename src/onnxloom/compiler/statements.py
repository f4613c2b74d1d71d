"""What a program is made of. Statements run in order, fill buffers, and may give symbols their values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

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
)
from onnxloom.compiler.llvm.writer import Code
from onnxloom.dims import ShapeConstraint, Size, symbols_of
from onnxloom.graph.element_types import HALVES
from onnxloom.graph.model import Node

Block: TypeAlias = "tuple[Statement, ...]"


@dataclass(eq=False)
class Statement:
    """`nodes` are those of the model that it computes, in running order.

    It may rely on the guard that it comes `after`, and on all that came before that one.
    """

    nodes: tuple[Node, ...]
    after: Guard | None = field(default=None, kw_only=True)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    def map_blocks(self, change: Callable[[Block], Iterable[Statement]]) -> Self:
        return self

    def reads(self) -> Sequence[Buffer]:
        """Like `writes`, `sizes` and `defines`, this leaves out what its blocks do."""
        return ()

    def writes(self) -> Sequence[Buffer]:
        return ()

    def sizes(self) -> Iterable[Size]:
        """Those whose values it needs, besides the shapes of its buffers."""
        return ()

    def defines(self) -> Iterable[str]:
        """The symbols that get a value here, for the statements that follow in its block."""
        return ()


@dataclass(eq=False)
class Write(Statement):
    """A loop nest: for every position along `axes`, stores `value` in `target` at `indices`.

    A `whole` write is the only one of its target and fills it in order, so its readers can compute it in place.
    """

    target: Buffer
    indices: tuple[Index, ...]
    axes: tuple[Axis, ...]
    value: Expr
    whole: bool = False

    @cached_property
    def parts(self) -> list[Expr]:
        indirect = (term for index in self.indices for term in index.terms if isinstance(term, Expr))
        return list(parts_of(self.value, *indirect))

    @cached_property
    def loads(self) -> list[Read]:
        return [part.detail for part in self.parts if part.op == "read"]

    @cached_property
    def reduced_axes(self) -> tuple[Axis, ...]:
        return next((part.detail.axes for part in self.parts if part.op == "reduce"), ())

    @property
    def checks_indices(self) -> bool:
        """It must then run in full, even if nothing reads all of its result."""
        return any(part.op == "checked" for part in self.parts)

    def rewritten(self, change: Substitution) -> Write:
        place = change.element(Read(self.target, self.indices))
        return replace(self, target=place.buffer, indices=place.indices, value=change.expr(self.value))

    def reads(self) -> Sequence[Buffer]:
        return [load.buffer for load in self.loads]

    def writes(self) -> Sequence[Buffer]:
        return (self.target,)

    def sizes(self) -> Iterator[Size]:
        yield from (axis.size for axis in (*self.axes, *self.reduced_axes))
        for index in (*self.indices, *(index for part in self.parts for index in indices_of(part))):
            yield from (index.offset, *index.terms.values())
        yield from (part.detail for part in self.parts if part.op == "checked")


@dataclass(eq=False)
class ExternCall(Statement):
    """A call of a routine on dense buffers. Its first argument counts rows, which it treats one by one.

    `work` is about the cycles that a row takes, and `best_rows` how many it needs at a time to run at full speed.
    A `divisible` one does only the parallel task that its call is given. It can take the same address for each
    pair of a source and a target that is `in_place`. If it `is_idempotent`, a second such call changes nothing more.
    """

    label: str
    kernel: Code
    arguments: tuple[Buffer | Size, ...]
    targets: tuple[Buffer, ...]
    work: Size
    best_rows: int = 1
    divisible: bool = False
    in_place: tuple[tuple[Buffer, Buffer], ...] = ()
    is_idempotent: bool = False

    def __post_init__(self) -> None:
        has_halves = any(isinstance(item, Buffer) and item.dtype in HALVES for item in self.arguments)
        # A scatter that replaces only moves them.
        if has_halves and not self.is_idempotent:
            raise UnsupportedError("it computes in 16-bit floats")

    def reads(self) -> Sequence[Buffer]:
        return [item for item in self.arguments if isinstance(item, Buffer) and item not in self.targets]

    def writes(self) -> Sequence[Buffer]:
        return self.targets

    def sizes(self) -> Iterable[Size]:
        return [self.work, *(item for item in self.arguments if not isinstance(item, Buffer))]


@dataclass(eq=False)
class Guard(Statement):
    """Ends the run unless `condition` holds, or there are no `elements` to compute.

    A guess only makes the code quicker: feeds that fail it may still be valid, and run on the general program.
    """

    condition: ShapeConstraint
    elements: Size = 1
    is_guess: bool = False

    def sizes(self) -> Iterable[Size]:
        return (*self.condition.sizes, self.elements)


@dataclass(eq=False)
class Measure(Statement):
    """Gives a symbol the value of an int64 scalar, which nothing else reads and which is not negative."""

    name: str
    source: Buffer

    def reads(self) -> Sequence[Buffer]:
        return (self.source,)

    def defines(self) -> Iterable[str]:
        return (self.name,)


@dataclass(eq=False)
class Move(Statement):
    """Sets the variables of a loop or the results of a branch, all at once. It stands before a loop, or ends a block.

    Each symbol of `values` gets its size. Each key of `buffers` swaps memory with its value, so nothing is copied.
    """

    values: Mapping[str, Size]
    buffers: Mapping[Buffer, Buffer]

    def reads(self) -> Sequence[Buffer]:
        return [source for variable, source in self.buffers.items() if source is not variable]

    def writes(self) -> Sequence[Buffer]:
        return [*self.buffers]

    def sizes(self) -> Iterable[Size]:
        return self.values.values()

    def defines(self) -> Iterable[str]:
        return self.values


@dataclass(eq=False)
class Allocate(Statement):
    """Finds memory for a buffer whose size is not known when its region starts.

    One that `extends` another is an alias of it, and keeps its contents. It is copied only if its spare room runs out.
    """

    buffer: Buffer
    extends: Buffer | None = None

    def reads(self) -> Sequence[Buffer]:
        return () if self.extends is None else (self.extends,)

    def writes(self) -> Sequence[Buffer]:
        return (self.buffer,)


@dataclass(eq=False)
class If(Statement):
    """`condition` is an int64 scalar. Only the branch that it picks runs, and only that one's guards count."""

    condition: Buffer
    then: Block
    otherwise: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.then, self.otherwise

    def map_blocks(self, change: Callable[[Block], Iterable[Statement]]) -> Self:
        return replace(self, then=tuple(change(self.then)), otherwise=tuple(change(self.otherwise)))

    def reads(self) -> Sequence[Buffer]:
        return (self.condition,)

    def defines(self) -> Iterable[str]:
        return final_move(self.then).values


@dataclass(eq=False)
class While(Statement):
    """Runs `body` while `turn` is below `count` and `going` is not 0. All three are int64 scalars.

    The `preheader` runs once before the first turn, if there is one.
    """

    turn: Buffer
    count: Buffer
    going: Buffer
    body: Block
    preheader: Block = ()

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.preheader, self.body

    def map_blocks(self, change: Callable[[Block], Iterable[Statement]]) -> Self:
        return replace(self, preheader=tuple(change(self.preheader)), body=tuple(change(self.body)))

    def reads(self) -> Sequence[Buffer]:
        return self.count, self.going

    def writes(self) -> Sequence[Buffer]:
        return (self.turn,)

    def defines(self) -> Iterable[str]:
        return final_move(self.body).values


class Cut(NamedTuple):
    """A nest's axis that strips cut across, and its positions for each of the last nest's."""

    axis: Axis
    factor: int


@dataclass(eq=False)
class Tiled(Statement):
    """Producers and their consumer, which run one after another on a strip of rows that stays in cache.

    A strip has several positions of `rows`, and one of each `outer` cut, such as a head. It `attends` if all rows share
    data that is not constant, as queries share the keys.
    """

    nests: list[Write]
    rows: dict[Write, Cut]
    outer: list[dict[Write, Cut]]
    attends: bool
    weight_bytes: int

    @property
    def passed(self) -> list[Buffer]:
        return [nest.target for nest in self.nests[:-1]]

    def reads(self) -> Sequence[Buffer]:
        passed = self.passed
        return [buffer for nest in self.nests for buffer in nest.reads() if buffer not in passed]

    def writes(self) -> Sequence[Buffer]:
        return self.nests[-1].writes()

    def sizes(self) -> Iterable[Size]:
        return [size for nest in self.nests for size in nest.sizes()]


def final_move(block: Block) -> Move:
    """The one that ends a branch or a loop's body; or one of nothing."""
    return block[-1] if block and isinstance(block[-1], Move) else Move((), {}, {})


def walk(*statements: Statement) -> Iterator[Statement]:
    """These, and all inside their blocks, in the order of the text."""
    for statement in statements:
        yield statement
        for block in statement.blocks:
            yield from walk(*block)


def all_reads(statement: Statement) -> list[Buffer]:
    return [buffer for inner in walk(statement) for buffer in inner.reads()]


def all_writes(statement: Statement) -> list[Buffer]:
    return [buffer for inner in walk(statement) for buffer in inner.writes()]


def symbols_used(statement: Statement) -> frozenset[str]:
    """By the statement itself, and not by its blocks."""
    shapes = (size for buffer in (*statement.reads(), *statement.writes()) for size in buffer.shape)
    return symbols_of(*{*statement.sizes(), *shapes})


def free_symbols(statement: Statement) -> frozenset[str]:
    """Those that must have values before it runs."""
    inner = list(walk(statement))
    used = frozenset[str]().union(*map(symbols_used, inner))
    return used.difference(*(own.defines() for own in inner))


def defines_symbols(statement: Statement) -> bool:
    return any(statement.defines())


def guesses_inside(statement: Statement) -> bool:
    """The shapes of such a branch's or loop's results are right only if it runs and finds its guesses true."""
    return any(isinstance(inner, Guard) and inner.is_guess for block in statement.blocks for inner in walk(*block))
