"""Every value of one run."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from onnxloom.errors import OnnxLoomError, RunError, quoted
from onnxloom.executable.plan import Step
from onnxloom.graph.model import Graph, Node
from onnxloom.inspection.scopes import ObservedRun, Path, first_output, node_label
from onnxloom.inspection.values import SUMMARY_HEADERS, ValueSummary, is_finite, summarize
from onnxloom.reports import Block, Report, Table, counted, plain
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


@dataclass(frozen=True, eq=False)
class NonFinite:
    """A value that holds NaN or an infinity, with what its node read."""

    value: TracedValue
    inputs: dict[str, ValueSummary]

    def __str__(self) -> str:
        value = self.value
        writer = f"{value.operator} node {quoted(value.node)} writes" if value.node else f"the {value.operator}"
        return f"{writer} {quoted(value.key)} ({value.summary})"


class Trace(Report, Mapping[str, Value]):
    """Maps each key to its value, in the order of the run. `records` has the summaries and where each value arose.

    `first_non_finite` is the first fed or computed value with NaN or an infinity, and `first_nan` the first with
    NaN. Both heed no filter, and pass over stored constants, where an infinity is mostly a mask.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, recorder: "_Recorder", error: RunError | None) -> None:
        self.records: Mapping[str, TracedValue] = recorder.records
        self.first_non_finite, self.first_nan = recorder.first_non_finite, recorder.first_nan
        self.filtered_out, self.error = recorder.filtered_out, error
        self._has_values = recorder.keep_values

    def __getitem__(self, key: str) -> Value:
        return self._value(self.records[key])

    def __contains__(self, key: object) -> bool:
        return key in self.records

    def __iter__(self) -> Iterator[str]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def summary(self, key: str) -> ValueSummary:
        return self.records[key].summary

    def iterations(self, name: str) -> list[Value]:
        """Each value that `name` took, in order."""
        return [self._value(record) for record in self._by_name[name]]

    @cached_property
    def _by_name(self) -> dict[str, list[TracedValue]]:
        found: dict[str, list[TracedValue]] = {}
        for record in self.records.values():
            found.setdefault(record.name, []).append(record)
        return found

    def _value(self, record: TracedValue) -> Value:
        if not self._has_values:
            raise OnnxLoomError("This trace kept summaries only. Use trace.summary(key), or trace with values=True.")
        return record.value

    def to_dict(self) -> dict[str, Any]:
        return {
            "values": plain(list(self.records.values())),
            "filtered_out": self.filtered_out,
            "first_non_finite": plain(self.first_non_finite),
            "first_nan": plain(self.first_nan),
            "error": self.error and str(self.error),
        }

    def findings(self) -> Iterator[Block]:
        """What went wrong in the run, or that nothing did."""
        if self.error:
            yield f"The run stopped: {self.error}"
        elif self.first_non_finite is None:
            yield "No value holds NaN or an infinity."
        for found in dict.fromkeys(filter(None, (self.first_non_finite, self.first_nan))):
            yield f"First {'NaN' if found is self.first_nan else 'infinity'}: {found}."
            if found.inputs:
                yield Table(("it read", *SUMMARY_HEADERS), [(name, *s.cells()) for name, s in found.inputs.items()])

    def _blocks(self, rows: int | None) -> Iterator[Block]:
        shown = [record for record in self.records.values() if record.operator != INITIALIZER]
        shown = shown or list(self.records.values())
        cells = [(record.key, record.operator, *record.summary.cells()) for record in shown[:rows]]
        yield Table(("value", "from", *SUMMARY_HEADERS), cells, len(shown) - len(cells))
        if self.filtered_out:
            yield f"The filters left out {counted(self.filtered_out, 'value')}."
        yield from self.findings()


def record_trace(
    graph: Graph,
    run: ObservedRun,
    names: str | Iterable[str] | None = None,
    operators: str | Iterable[str] | None = None,
    iterations: int | Container[int] | None = None,
    values: bool = True,
    partial: bool = False,
) -> Trace:
    """See `InferenceSession.trace`."""
    if isinstance(iterations, int):
        iterations = range(iterations)
    recorder = _Recorder(graph, _matcher(names), _matcher(operators), iterations, values)
    try:
        recorder.note_stored(run(recorder).items())
    except RunError as error:
        if not partial:
            raise
        return Trace(recorder, error)
    return Trace(recorder, None)


def _matcher(patterns: str | Iterable[str] | None) -> re.Pattern[str]:
    # Only * is special: brackets and question marks are common in names.
    listed = ["*"] if patterns is None else [patterns] if isinstance(patterns, str) else patterns
    return re.compile("|".join(re.escape(pattern).replace(r"\*", ".*") for pattern in listed), re.DOTALL)


@dataclass
class _Scope:
    """One run of one graph."""

    graph: Graph
    prefix: str = ""
    path: Path = ()
    iteration: tuple[int, ...] = ()
    wanted: bool = True
    stored_seen: set[str] = field(default_factory=set)
    # Of the step now running in this scope.
    node: Node | None = None
    inputs: Sequence[Value] = ()
    bodies_run: int = 0


class _Recorder:
    def __init__(
        self,
        graph: Graph,
        names: re.Pattern[str],
        operators: re.Pattern[str],
        iterations: Container[int] | None,
        keep_values: bool,
    ) -> None:
        self.records: dict[str, TracedValue] = {}
        self.first_non_finite: NonFinite | None = None
        self.first_nan: NonFinite | None = None
        self.filtered_out, self.keep_values = 0, keep_values
        self._names, self._operators, self._iterations = names, operators, iterations
        self._scopes = [_Scope(graph)]
        self._name_counts = Counter(node.name for inner in graph.walk() for node in inner.nodes)

    def begin_step(self, step: Step, inputs: Sequence[Value]) -> None:
        scope = self._scopes[-1]
        scope.node, scope.inputs, scope.bodies_run = cast(Node, step.nodes[0]), inputs, 0
        self.note_stored(zip(step.input_names, inputs, strict=True))

    def end_step(self, step: Step, outputs: Sequence[Value]) -> None:
        for name, value in zip(step.output_names, outputs, strict=True):
            if name:
                self._note(name, value, step.nodes[0].op_type, cast(Node, step.nodes[0]))
        self._scopes[-1].inputs = ()

    def begin_body(self, attribute: str, input_names: Sequence[str], inputs: Sequence[Value]) -> None:
        outer = self._scopes[-1]
        assert outer.node is not None
        node, turn = outer.node, outer.bodies_run
        outer.bodies_run += 1
        label = node_label(node) if self._name_counts[node.name] == 1 else first_output(node)
        path = (*outer.path, (first_output(node), attribute))
        scope = _Scope(node.attributes[attribute].value, "", path, outer.iteration, outer.wanted)
        if node.is_op("If"):
            scope.prefix = f"{outer.prefix}{label}.{attribute}/"
        else:
            scope.prefix = f"{outer.prefix}{label}[{turn}]/"
            scope.iteration += (turn,)
            scope.wanted &= self._iterations is None or turn in self._iterations
        self._scopes.append(scope)
        self.note_stored(zip(input_names, inputs, strict=True))

    def end_body(self) -> None:
        self._scopes.pop()

    def note_stored(self, values: Iterable[tuple[str, Value]]) -> None:
        """Records those of `values` that are the present graph's inputs and initializers, once."""
        scope = self._scopes[-1]
        graph = scope.graph
        for name, value in values:
            if name in graph.local_names and name not in graph.producers and name not in scope.stored_seen:
                scope.stored_seen.add(name)
                if name not in graph.initializers:
                    self._note(name, value, INPUT)
                elif not any(scope.iteration):
                    self._note(name, value, INITIALIZER)

    def _note(self, name: str, value: Value, operator: str, node: Node | None = None) -> None:
        scope = self._scopes[-1]
        key = scope.prefix + name
        named = self._names.fullmatch(name) or self._names.fullmatch(key)
        wanted = scope.wanted and named and self._operators.fullmatch(operator)
        suspect = self.first_nan is None and operator not in (INITIALIZER, "Constant") and not is_finite(value)
        self.filtered_out += not wanted
        if not (wanted or suspect):
            return
        kept = value if self.keep_values else None
        writer = node_label(node) if node else ""
        record = TracedValue(key, name, operator, writer, scope.iteration, summarize(value), kept, scope.path)
        if wanted:
            self.records[key] = record
        if suspect and (self.first_non_finite is None or record.summary.nan_count):
            read = zip(node.inputs if node else (), scope.inputs, strict=False)
            found = NonFinite(record, {name: summarize(item) for name, item in read if name})
            self.first_non_finite = self.first_non_finite or found
            self.first_nan = found if record.summary.nan_count else None
