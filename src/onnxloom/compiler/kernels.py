"""What scheduling makes of a statement: calls of functions in LLVM, with their arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from onnxloom.compiler.formulas import Buffer
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.statements import Statement, walk
from onnxloom.dims import Size

if TYPE_CHECKING:
    from onnxloom.compiler.loops.nest import Nest
    from onnxloom.compiler.loops.tiling import Tiling

THREADS = "#threads"


class Pointer(NamedTuple):
    """The address of a buffer's element."""

    buffer: Buffer
    offset: Size = 0


class KernelCall(NamedTuple):
    """`work` is about the cycles that it takes. A `divisible` one can be cut into parallel tasks.

    It is left out of a run in which `skipped` is not 0. `loops` says what a generated kernel does.
    """

    kernel: Code
    arguments: tuple[Pointer | Size | Code, ...]
    written: tuple[Buffer, ...]
    work: Size = 0
    divisible: bool = False
    skipped: Size = 0
    loops: tuple[Nest, Tiling] | None = None

    @property
    def buffers(self) -> list[Buffer]:
        return [item.buffer for item in self.arguments if isinstance(item, Pointer)]


class Height(NamedTuple):
    """What decides how many of `rows` a strip takes, in multiples of `unit`. The outer cuts make `others` of each."""

    rows: Size
    others: Size
    row_bytes: Size
    budget: int
    unit: int

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.rows, self.others, self.row_bytes


class Strips(NamedTuple):
    """The `calls` that one strip gets. The symbol `name` stands for its rows, and `last_name` for the last strip's."""

    name: str
    height: Height
    calls: tuple[KernelCall, ...]

    @property
    def last_name(self) -> str:
        return last_of(self.name)


def last_of(height: str) -> str:
    return f"{height} at the end"


@dataclass(eq=False)
class Kernel(Statement):
    """The `calls` that compute `result`. It runs at full speed on `best_rows` rows at a time."""

    label: str
    result: Buffer
    calls: tuple[KernelCall, ...]
    strips: Strips | None = None
    best_rows: int = 1

    def reads(self) -> Sequence[Buffer]:
        written = self.writes()
        return [buffer for call in self.calls for buffer in call.buffers if buffer not in written]

    def writes(self) -> Sequence[Buffer]:
        return [self.result, *(buffer for call in self.calls for buffer in call.written)]

    def sizes(self) -> Iterator[Size]:
        yield from () if self.strips is None else self.strips.height.sizes
        for call in self.calls:
            yield from (call.work, call.skipped)
            for item in call.arguments:
                if not isinstance(item, Code):
                    yield item.offset if isinstance(item, Pointer) else item


def all_strips(statement: Statement) -> dict[str, Strips]:
    """By the symbol of their height, which has a value wherever the sizes that decide it have."""
    return {own.strips.name: own.strips for own in walk(statement) if isinstance(own, Kernel) and own.strips}
