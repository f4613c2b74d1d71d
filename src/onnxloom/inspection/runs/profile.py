"""Where the time of a run goes."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxloom.errors import OnnxLoomError
from onnxloom.executable.plan import NodeLike, Observer, Step
from onnxloom.files import replacing
from onnxloom.inspection.runs.own_nodes import OwnNodes
from onnxloom.inspection.scopes import Path, first_output, node_label
from onnxloom.inspection.values import bytes_of
from onnxloom.reports import Block, Place, Report, Table, byte_size, counted, duration, plain, shortened_list
from onnxloom.values import Value

if TYPE_CHECKING:
    from onnxloom.runtime.session import InferenceSession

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
    places: tuple[Place, ...] = field(repr=False)

    @property
    def kernel(self) -> str:
        return " + ".join(self.kernels)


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
        names = Counter((cost.inside, cost.node) for cost in {c.places[0]: c for c in self.nodes}.values())

        def table(headers: Sequence[str], listed: list[tuple[NodeCost, tuple[str, ...]]]) -> Table:
            shown = listed[:rows]
            cells = [(_full_name(cost, names[cost.inside, cost.node] > 1), *rest) for cost, rest in shown]
            return Table(headers, cells, len(listed) - len(shown), [cost.places[0] for cost, _ in shown])

        yield table(
            ("node", "operator", *headers, "kernel"), [(c, (c.operator, *amounts(c), c.kernel)) for c in self.nodes]
        )
        if left := [(cost, (cost.operator, cost.reason)) for cost in self.nodes if cost.reason]:
            yield table(("on NumPy", "operator", "because"), [*left])
        if fused := [(cost, (shortened_list(cost.fused, rows),)) for cost in self.nodes if cost.fused]:
            yield "Fused steps:"
            yield table((), [*fused])


def _full_name(cost: NodeCost, is_shared: bool) -> str:
    return "/".join((*cost.inside, cost.node)) + f" ({cost.places[0].name})" * is_shared


def profile_session(session: "InferenceSession", feeds: Mapping[str, Value], runs: int) -> Profile:
    """See `InferenceSession.profile`."""
    program, parsed = session._program_for(None, feeds), session._parsed
    return record_profile(partial(program.run, feeds), runs, OwnNodes(parsed.graph, parsed.running))


def record_profile(run: Callable[[Observer], object], runs: int, own: OwnNodes) -> Profile:
    if not isinstance(runs, int) or runs < 1:
        raise OnnxLoomError(f"runs must be a positive integer, not {runs!r}.")
    # The first run pays for plans, native code and caches.
    run(_Timer(own))
    timer = _Timer(own)
    for _ in range(runs):
        timer.begin_run()
        run(timer)
    nodes, operators = (
        sorted((_mean(cost, runs) for cost in costs.values()), key=lambda cost: -cost.own_seconds)
        for costs in (timer.nodes, timer.operators)
    )
    return Profile(nodes, operators, runs, timer.events)


def _mean(cost: Any, runs: int) -> Any:
    return replace(cost, **{name: getattr(cost, name) / runs for name in _AMOUNTS})


def _operator_of(nodes: Sequence[NodeLike]) -> str:
    op_types = list(dict.fromkeys(node.op_type for node in nodes))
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
    def __init__(self, own: OwnNodes) -> None:
        self._own = own
        # The cost that each kernel adds to.
        self._costs: dict[tuple[Path, tuple[str, ...], str], NodeCost] = {}
        self.nodes: dict[tuple[tuple[Place, ...], str], NodeCost] = {}
        self.operators: dict[str, Cost] = {}
        self.events: list[Event] = []
        self._running: list[_Running] = []
        self._path: Path = ()
        # For the graph and each body under way, what has run in it. A node runs once in each.
        self._met: list[set[object]] = [set()]

    def begin_run(self) -> None:
        self.events, self._met = [], [set()]

    def begin_step(self, step: Step, inputs: Sequence[Value]) -> None:
        entered, met = perf_counter(), self._met[-1]
        key = (self._path, tuple(map(first_output, step.nodes)), step.label)
        cost = self._costs.get(key) or self._costs.setdefault(key, self._cost_of(step))
        # What a loop does for itself in each turn is part of its own call.
        is_call = all(outer.cost.places != cost.places for outer in self._running)
        is_new = (is_call and id(cost) not in met, is_call and cost.places not in met)
        self._running.append(running := _Running(cost, is_new, entered))
        met.update((id(cost), cost.places))
        running.started = perf_counter()

    def end_step(self, step: Step, outputs: Sequence[Value]) -> None:
        ended, running = perf_counter(), self._running.pop()
        own_seconds, own_bytes = ended - running.started - running.body_span, sum(map(bytes_of, outputs))
        total_seconds, total_bytes = own_seconds + running.body_seconds, own_bytes + running.body_bytes
        operator = running.cost.operator
        by_operator = self.operators.setdefault(operator, Cost(operator=operator))
        # A Loop inside a Loop is already part of that operator's total.
        in_its_kind = any(outer.cost.operator == operator for outer in self._running)
        is_counted = (any(outer.cost is running.cost for outer in self._running), in_its_kind)
        for cost, is_new, is_in_total in zip((running.cost, by_operator), running.is_new, is_counted, strict=True):
            cost.calls += is_new
            cost.own_seconds += own_seconds
            cost.own_bytes += own_bytes
            if not is_in_total:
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
        self._path += ((self._running[-1].cost.places[0].name, attribute),)
        self._met.append(set())

    def end_body(self) -> None:
        self._path = self._path[:-1]
        self._met.pop()

    def _cost_of(self, step: Step) -> NodeCost:
        found = (self._own.find(node, self._path) or (node, self._path) for node in step.nodes)
        by_place: dict[Place, NodeLike] = {Place(first_output(node), path): node for node, path in found}
        nodes = list(by_place.values())
        new = NodeCost(
            node=node_label(nodes[0]),
            operator=_operator_of(nodes),
            reason=step.reason,
            fused=tuple(map(node_label, nodes)) if len(nodes) > 1 else (),
            inside=tuple(outer.cost.node for outer in self._running),
            places=tuple(by_place),
        )
        # What a node leaves to NumPy stays apart from its native kernels.
        cost = self.nodes.setdefault((new.places, step.label.partition(":")[0]), new)
        cost.kernels = tuple(dict.fromkeys((*cost.kernels, step.label)))
        return cost
