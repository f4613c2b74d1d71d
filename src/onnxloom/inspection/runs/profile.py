"""Where the time of a run goes."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NamedTuple

from onnxloom.errors import OnnxLoomError
from onnxloom.executable.plan import Step
from onnxloom.files import replacing
from onnxloom.inspection.scopes import ObservedRun, Path, first_output, node_label
from onnxloom.inspection.values import bytes_of
from onnxloom.reports import Block, Report, Table, byte_size, counted, duration, plain
from onnxloom.values import Value

_MOST_EVENTS = 200_000
_AMOUNTS = ("calls", "own_seconds", "total_seconds", "own_bytes", "total_bytes")


@dataclass(kw_only=True)
class Cost:
    """Means over the profiled runs. Bytes are those of the results. "Total" adds to "own" what the bodies took."""

    operator: str
    calls: float = 0
    own_seconds: float = 0
    total_seconds: float = 0
    own_bytes: float = 0
    total_bytes: float = 0


@dataclass(kw_only=True)
class NodeCost(Cost):
    """A node, or nodes that run together. `fused` names them if there are several, and `inside` those that hold them.

    One call may take several `kernels`, and may run each on block after block of rows. `reason` says why the compiled
    engine leaves the node to NumPy.
    """

    node: str
    kernels: tuple[str, ...] = ()
    reason: str = ""
    fused: tuple[str, ...]
    inside: tuple[str, ...]
    outputs: tuple[str, ...] = field(repr=False)
    path: Path = field(repr=False)

    @property
    def kernel(self) -> str:
        return " + ".join(self.kernels)

    def fused_text(self, most: int | None) -> str:
        shown = self.fused[:most]
        return ", ".join(shown) + f" and {len(self.fused) - len(shown):,} more" * (shown != self.fused)


class Event(NamedTuple):
    cost: NodeCost
    kernel: str
    start: float
    end: float


@dataclass(frozen=True, repr=False)
class Profile(Report):
    """`nodes` and `operators` are sorted by own time, which adds up to `seconds` in each."""

    nodes: list[NodeCost]
    operators: list[Cost]
    runs: int
    events: list[Event] = field(repr=False)

    @property
    def seconds(self) -> float:
        return sum(cost.own_seconds for cost in self.nodes)

    def to_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, **plain(self)}

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the last run, up to 200,000 kernel calls of it, for chrome://tracing or Perfetto."""
        origin = min((event.start for event in self.events), default=0)
        events = [
            {"name": cost.node, "cat": cost.operator, "ph": "X", "pid": 0, "tid": 0}
            | {"ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
            | {"args": {"kernel": kernel, "fused": cost.fused}}
            for cost, kernel, start, end in self.events
        ]
        with replacing(path) as temporary:
            temporary.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    def _blocks(self, rows: int | None) -> Iterator[Block]:
        seconds = self.seconds

        def amounts(cost: Cost) -> tuple[str, ...]:
            own, total = duration(cost.own_seconds), duration(cost.total_seconds)
            sizes = byte_size(cost.own_bytes), byte_size(cost.total_bytes)
            return f"{cost.calls:,.0f}", own, f"{cost.own_seconds / (seconds or 1):.1%}", total, *sizes

        headers = (">calls", ">own", ">share", ">total", ">own bytes", ">total bytes")
        yield f"{duration(seconds)} in {counted(len(self.nodes), 'step')}, the mean of {counted(self.runs, 'run')}."
        cells = [(cost.operator, *amounts(cost)) for cost in self.operators[:rows]]
        yield Table(("operator", *headers), cells, len(self.operators) - len(cells))
        cells = [("/".join((*c.inside, c.node)), c.operator, *amounts(c), c.kernel) for c in self.nodes[:rows]]
        yield Table(("node", "operator", *headers, "kernel"), cells, len(self.nodes) - len(cells))
        if left := [(cost.node, cost.operator, cost.reason) for cost in self.nodes if cost.reason]:
            yield Table(("on NumPy", "operator", "because"), left[:rows], len(left) - len(left[:rows]))
        if fused := [(cost.node, cost.fused_text(rows)) for cost in self.nodes if cost.fused]:
            yield "Fused steps:"
            yield Table((), fused[:rows], len(fused) - len(fused[:rows]))


def record_profile(run: ObservedRun, runs: int) -> Profile:
    """See `InferenceSession.profile`."""
    if not isinstance(runs, int) or runs < 1:
        raise OnnxLoomError(f"runs must be a positive integer, not {runs!r}.")
    # The first run pays for plans, native code and caches.
    run(_Timer())
    timer = _Timer()
    for _ in range(runs):
        timer.begin_run()
        run(timer)
    nodes, operators = (
        sorted((_mean(cost, runs) for cost in costs.values()), key=lambda cost: -cost.own_seconds)
        for costs in (timer.nodes, timer.operators)
    )
    return Profile(nodes, operators, runs, timer.events)


def combined(costs: Sequence[NodeCost]) -> NodeCost:
    """All the steps that one node has a part in."""
    sums: dict[str, Any] = {name: sum(getattr(cost, name) for cost in costs) for name in _AMOUNTS}
    sums["calls"] = max(cost.calls for cost in costs)
    kernels = tuple(dict.fromkeys(kernel for cost in costs for kernel in cost.kernels))
    fused = tuple(dict.fromkeys(name for cost in costs for name in cost.fused))
    return replace(costs[0], kernels=kernels, fused=fused, **sums)


def _mean(cost: Any, runs: int) -> Any:
    return replace(cost, **{name: getattr(cost, name) / runs for name in _AMOUNTS})


def _operator_of(step: Step) -> str:
    op_types = list(dict.fromkeys(node.op_type for node in step.nodes))
    return "+".join(op_types[:4]) + "+..." * (len(op_types) > 4)


@dataclass(slots=True)
class _Running:
    cost: NodeCost
    # Whether this kernel starts a call of its step, and of its operator.
    is_new: tuple[bool, bool]
    entered: float
    started: float = 0
    # The clock time of the body's steps with the observer's own work on them, and their time without it.
    body_span: float = 0
    body_seconds: float = 0
    body_bytes: int = 0


class _Timer:
    def __init__(self) -> None:
        self.nodes: dict[tuple[Path, tuple[str, ...], str], NodeCost] = {}
        self.operators: dict[str, Cost] = {}
        self.events: list[Event] = []
        self._running: list[_Running] = []
        self._path: Path = ()
        # For the graph and each body under way, what has run in it. A node runs once in each.
        self._met: list[set[object]] = [set()]

    def begin_run(self) -> None:
        self.events, self._met = [], [set()]

    def begin_step(self, step: Step, inputs: Sequence[Value]) -> None:
        entered, met, outputs = perf_counter(), self._met[-1], tuple(map(first_output, step.nodes))
        # What a node leaves to NumPy stays apart from its native kernels.
        key = (self._path, outputs, step.label.partition(":")[0])
        cost = self.nodes.get(key) or self.nodes.setdefault(key, self._new_cost(step))
        if step.label not in cost.kernels:
            cost.kernels += (step.label,)
        self._running.append(running := _Running(cost, (key not in met, outputs not in met), entered))
        met.update((key, outputs))
        running.started = perf_counter()

    def end_step(self, step: Step, outputs: Sequence[Value]) -> None:
        ended, running = perf_counter(), self._running.pop()
        own_seconds, own_bytes = ended - running.started - running.body_span, sum(map(bytes_of, outputs))
        total_seconds, total_bytes = own_seconds + running.body_seconds, own_bytes + running.body_bytes
        operator = running.cost.operator
        by_operator = self.operators.setdefault(operator, Cost(operator=operator))
        # A Loop inside a Loop is already part of that operator's total.
        in_its_kind = any(outer.cost.operator == operator for outer in self._running)
        for cost, is_new in zip((running.cost, by_operator), running.is_new, strict=True):
            cost.calls += is_new
            cost.own_seconds += own_seconds
            cost.own_bytes += own_bytes
            if cost is running.cost or not in_its_kind:
                cost.total_seconds += total_seconds
                cost.total_bytes += total_bytes
        if len(self.events) < _MOST_EVENTS or not self._running:
            self.events.append(Event(running.cost, step.label, running.started, ended))
        if self._running:
            outer = self._running[-1]
            outer.body_seconds += total_seconds
            outer.body_bytes += total_bytes
            outer.body_span += perf_counter() - running.entered

    def begin_body(self, attribute: str, input_names: Sequence[str], inputs: Sequence[Value]) -> None:
        self._path += ((self._running[-1].cost.outputs[0], attribute),)
        self._met.append(set())

    def end_body(self) -> None:
        self._path = self._path[:-1]
        self._met.pop()

    def _new_cost(self, step: Step) -> NodeCost:
        labels = tuple(dict.fromkeys(map(node_label, step.nodes)))
        return NodeCost(
            node=labels[0],
            operator=_operator_of(step),
            reason=step.reason,
            fused=labels if len(labels) > 1 else (),
            inside=tuple(outer.cost.node for outer in self._running),
            outputs=tuple(map(first_output, step.nodes)),
            path=self._path,
        )
