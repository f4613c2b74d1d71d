"""Watches a run for a trace."""

import re
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from typing import NamedTuple, cast

import numpy as np

from onnxloom.executable.plan import Step
from onnxloom.graph.model import Graph, Node
from onnxloom.inspection.runs.blame import Blame, Strand, merged
from onnxloom.inspection.runs.own_nodes import OwnNodes
from onnxloom.inspection.runs.records import INITIALIZER, INPUT, Failure, NonFinite, Overflow, TracedValue
from onnxloom.inspection.scopes import Path, first_output, node_label
from onnxloom.inspection.values import ValueSummary, is_finite, summarize
from onnxloom.reports import Place
from onnxloom.values import Value

Patterns = str | Iterable[str] | None
# What is smaller rounds to 65,504 or less.
_FLOAT16_OVERFLOW = 65520


class Filters(NamedTuple):
    """See `InferenceSession.trace`."""

    names: Patterns = None
    operators: Patterns = None
    iterations: int | Container[int] | None = None
    values: bool = True


@dataclass
class _Scope:
    """One run of one graph."""

    graph: Graph
    prefix: str = ""
    path: Path = ()
    iteration: tuple[int, ...] = ()
    wanted: bool = True
    stored_seen: set[str] = field(default_factory=set)
    # Inside a loop: this iteration's values, which are summarized only if something is found in it, and for whom.
    turn: list[Callable[[], TracedValue]] = field(default_factory=list)
    witnesses: list[list[TracedValue]] = field(default_factory=list)
    # Of the step now running in this scope.
    node: Node | None = None
    read: Sequence[str] = ()
    inputs: Sequence[Value] = ()
    bodies_run: int = 0
    # What spoils each output of the step's bodies, counting from the last, since a Loop's has one more in front.
    returned: dict[int, list[Strand]] = field(default_factory=dict)


class Recorder:
    """`opaque` are the user's own operators, which must not be called more often than the run calls them."""

    def __init__(self, own: OwnNodes, filters: Filters, opaque: Container[tuple[str, str]]) -> None:
        self.records: dict[str, TracedValue] = {}
        self.overflows: dict[Place, Overflow] = {}
        self.filtered_out, self.keep_values = 0, filters.values
        # The first of each kind, wherever it ends; and what spoils the model's outputs.
        self.first_seen: NonFinite | None = None
        self.first_nan_seen: NonFinite | None = None
        self.reaching: list[Strand] = []
        self._names, self._operators = _matcher(filters.names), _matcher(filters.operators)
        self._iterations = range(filters.iterations) if isinstance(filters.iterations, int) else filters.iterations
        self._own, self._opaque, self._blame, self._order = own, opaque, Blame(), count()
        self._scopes = [_Scope(own.graph)]

    def begin_step(self, step: Step, inputs: Sequence[Value]) -> None:
        scope, running = self._scopes[-1], cast(Node, step.nodes[0])
        scope.node, _ = self._own.find(running, scope.path) or (running, ())
        scope.read, scope.inputs, scope.bodies_run, scope.returned = running.inputs, inputs, 0, {}
        self.note_stored(zip(step.input_names, inputs, strict=True))

    def end_step(self, step: Step, outputs: Sequence[Value]) -> None:
        scope, running = self._scopes[-1], step.nodes[0]
        node = cast(Node, scope.node)
        widens, narrows = self._own.widens(running), self._own.narrows(running)
        for position, (written, value) in enumerate(zip(step.output_names, outputs, strict=True)):
            if not written:
                continue
            name = self._own.name(written)
            record = cache(partial(self._record, scope, name, value, node.op_type, node_label(node)))
            # The float32 twin is what flows on, unless the value leaves its graph.
            if not (widens or narrows):
                self._note(name, node.op_type, record)
            elif narrows and name in scope.graph.output_names and scope.prefix + name in self.records:
                self.records[scope.prefix + name] = record()
            if written in self._own.float16_twins:
                self._note_overflow(Place(name, scope.path), value, record)
            is_stored = node.is_op("Constant") or (widens and not self._blame.knows(scope.inputs[0]))
            if not (is_stored or is_finite(value)):
                self._follow(step, position, value, record)
                self._note_result(written, value)
        scope.node, scope.read, scope.inputs = None, (), ()

    def begin_body(self, attribute: str, input_names: Sequence[str], inputs: Sequence[Value]) -> None:
        outer = self._scopes[-1]
        assert outer.node is not None
        node, turn = outer.node, outer.bodies_run
        outer.bodies_run += 1
        label = node.name if self._own.is_named_alone(node) else first_output(node)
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
        scope = self._scopes.pop()
        for witness in scope.witnesses:
            witness += (record() for record in scope.turn)
        if scope.iteration == self._scopes[-1].iteration:
            self._scopes[-1].turn += scope.turn
        # Each of them refers to the scope, and the values should not wait for the garbage collector.
        scope.turn.clear()

    def fail(self) -> Failure | None:
        """Ends the run at the node that is under way. What spoils its inputs counts as reaching an output."""
        scope = next((scope for scope in reversed(self._scopes) if scope.node), None)
        if scope is None or scope.node is None:
            return None
        name = first_output(scope.node)
        failure = Failure(scope.prefix + name, self._inputs_of(scope), Place(name, scope.path), scope.iteration)
        self.reaching = merged((*self.reaching, *self._blame.strands(*scope.inputs)))
        self._witness(failure.turn)
        while len(self._scopes) > 1:
            self.end_body()
        return failure

    def note_stored(self, values: Iterable[tuple[str, Value]]) -> None:
        """Records those of `values` that are the present graph's inputs and initializers, once."""
        scope = self._scopes[-1]
        graph = scope.graph
        for name, value in values:
            if name not in graph.local_names or name in graph.producers or name in scope.stored_seen:
                continue
            scope.stored_seen.add(name)
            kind = INITIALIZER if name in graph.initializers else INPUT
            record = cache(partial(self._record, scope, name, value, kind, ""))
            if kind == INPUT or not any(scope.iteration):
                self._note(name, kind, record)
            if kind == INPUT and not is_finite(value):
                if not self._blame.knows(value):
                    # A Scan gives its body slices of what it reads.
                    holder = self._scopes[-2].inputs if scope.path else ()
                    found = cache(partial(self._found, record, dict))
                    self._blame.inherit(value, self._blame.strands(*holder), found)
                self._note_result(name, value)

    def _record(self, scope: _Scope, name: str, value: Value, operator: str, writer: str) -> TracedValue:
        kept = value if self.keep_values else None
        return TracedValue(
            scope.prefix + name, name, operator, writer, scope.iteration, summarize(value), kept, scope.path
        )

    def _note(self, name: str, operator: str, record: Callable[[], TracedValue]) -> None:
        scope = self._scopes[-1]
        key = scope.prefix + name
        if scope.iteration:
            scope.turn.append(record)
        named = self._names.fullmatch(name) or self._names.fullmatch(key)
        if scope.wanted and named and self._operators.fullmatch(operator):
            self.records[key] = record()
        else:
            self.filtered_out += 1

    def _note_overflow(self, place: Place, value: Value, record: Callable[[], TracedValue]) -> None:
        if place not in self.overflows:
            sizes = np.abs(value)
            if (past := value[(sizes >= _FLOAT16_OVERFLOW) & (sizes < np.inf)]).size:
                self.overflows[place] = Overflow(record(), past.size, float(past[np.abs(past).argmax()]))

    def _follow(self, step: Step, position: int, value: Value, record: Callable[[], TracedValue]) -> None:
        scope, blame = self._scopes[-1], self._blame
        node = cast(Node, scope.node)
        if blame.knows(value):
            return
        found = cache(partial(self._found, record, partial(self._inputs_of, scope)))
        if step.nested or (node.domain, node.op_type) in self._opaque:
            returned = scope.returned.get(position - len(step.output_names))
            blame.inherit(value, returned or blame.strands(*scope.inputs), found)
        else:
            blame.follow(step.kernel, scope.inputs, position, value, found)

    def _note_result(self, name: str, value: Value) -> None:
        """Passes on what spoils `value`, if it is an output of the present graph."""
        outputs = self._scopes[-1].graph.output_names
        for position in (at - len(outputs) for at, output in enumerate(outputs) if output == name):
            strands = self._blame.strands(value)
            if len(self._scopes) == 1:
                self.reaching = merged((*self.reaching, *strands))
            else:
                returned = self._scopes[-2].returned
                returned[position] = merged((*returned.get(position, ()), *strands))

    def _inputs_of(self, scope: _Scope) -> dict[str, ValueSummary]:
        read = zip(scope.read, scope.inputs, strict=False)
        return {self._own.name(name): summarize(value) for name, value in read if name}

    def _found(self, record: Callable[[], TracedValue], inputs: Callable[[], dict[str, ValueSummary]]) -> NonFinite:
        found = NonFinite(record(), inputs(), next(self._order))
        self.first_seen = self.first_seen or found
        if found.value.summary.nan_count:
            self.first_nan_seen = self.first_nan_seen or found
        self._witness(found.turn)
        return found

    def _witness(self, turn: list[TracedValue]) -> None:
        """Has `turn` filled with the values of each iteration that is under way, as it ends."""
        for outer, scope in zip(self._scopes, self._scopes[1:], strict=False):
            if scope.iteration != outer.iteration:
                scope.witnesses.append(turn)


def _matcher(patterns: Patterns) -> re.Pattern[str]:
    # Only * is special: brackets and question marks are common in names.
    listed = ["*"] if patterns is None else [patterns] if isinstance(patterns, str) else patterns
    return re.compile("|".join(re.escape(pattern).replace(r"\*", ".*") for pattern in listed), re.DOTALL)
