"""What a trace keeps of a value, and of each thing that it finds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from onnxloom.errors import quoted
from onnxloom.inspection.scopes import Path
from onnxloom.inspection.values import SUMMARY_HEADERS, ValueSummary
from onnxloom.reports import Place, Table
from onnxloom.values import Value

INPUT, INITIALIZER = "input", "initializer"


@dataclass(frozen=True, eq=False)
class TracedValue:
    """`key` is `name` in the main graph, and reads like "loop[3]/name" or "if.then_branch/name" in a subgraph.

    `operator` is "input" or "initializer" where no node wrote the value. `iteration` has a number for each loop
    around the value, from the outside in.
    """

    key: str
    name: str
    operator: str
    node: str
    iteration: tuple[int, ...]
    summary: ValueSummary
    value: Value = field(repr=False)
    path: Path = field(repr=False)

    @property
    def place(self) -> Place:
        return Place(self.name, self.path)


@dataclass(eq=False)
class NonFinite:
    """A value that holds NaN or an infinity, with what its node read. In a loop, `turn` has that iteration's values."""

    value: TracedValue
    inputs: dict[str, ValueSummary]
    order: int = field(repr=False)
    reaches_output: bool = False
    turn: list[TracedValue] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        value = self.value
        writer = f"{value.operator} node {quoted(value.node)} writes" if value.node else f"the {value.operator}"
        return f"{writer} {quoted(value.key)} ({value.summary})"


@dataclass(frozen=True, eq=False)
class Failure:
    """Where a run stopped. `key` is that of the value that was to be written, and the rest is as in `NonFinite`."""

    key: str
    inputs: dict[str, ValueSummary]
    place: Place = field(repr=False)
    iteration: tuple[int, ...] = field(repr=False)
    turn: list[TracedValue] = field(default_factory=list, repr=False)


@dataclass(frozen=True, eq=False)
class Overflow:
    """`count` elements of a float16 value fit only the float32 in which it is computed here. The largest is `peak`."""

    value: TracedValue
    count: int
    peak: float


def inputs_table(inputs: Mapping[str, ValueSummary], path: Path) -> Iterator[Table]:
    if inputs:
        cells = [(name, *summary.cells()) for name, summary in inputs.items()]
        yield Table(("it read", *SUMMARY_HEADERS), cells, places=[Place(name, path) for name in inputs])
