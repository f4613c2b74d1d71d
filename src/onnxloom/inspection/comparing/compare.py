"""Two engines, two models, or a model and saved answers, value by value."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxloom.errors import FeedError, OnnxLoomError, listed, quoted
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Graph, Model, Node
from onnxloom.inspection.comparing.differences import DEFAULT_ATOL, Gap, as_array, gap_between
from onnxloom.inspection.comparing.engines import ENGINES, run_on
from onnxloom.inspection.scopes import node_label
from onnxloom.opset.prepare import prepare_model
from onnxloom.reports import Block, Report, Table, counted, plain
from onnxloom.runtime.session import InferenceSession
from onnxloom.values import Value, is_float

_MOST_LISTED_ROWS = 20
_Measure = Callable[[Value, Value], Gap]


@dataclass(frozen=True, kw_only=True)
class Difference(Gap):
    """The gap in the value `name`, which `node` of the first model writes."""

    name: str
    node: str
    operator: str
    is_output: bool = False

    def __str__(self) -> str:
        return f"{self.operator} node {quoted(self.node)}, in {quoted(self.name)}: {self.how_far()}"


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """`compared` has every value that both sides have, in the order of the run, and `differences` those that part."""

    sides: tuple[str, str]
    compared: list[Difference]

    @property
    def differences(self) -> list[Difference]:
        return [entry for entry in self.compared if not entry.agrees]

    @property
    def ok(self) -> bool:
        return not self.differences

    @property
    def first_difference(self) -> Difference | None:
        return next(iter(self.differences), None)

    def to_dict(self) -> dict[str, Any]:
        return plain(
            {
                "ok": self.ok,
                "sides": self.sides,
                "compared": len(self.compared),
                "first_difference": self.first_difference,
                "differences": self.differences,
                "outputs": [entry for entry in self.compared if entry.is_output],
            }
        )

    def _blocks(self, rows: int | None) -> Iterator[Block]:
        sides, differences = " and ".join(self.sides), self.differences
        if differences:
            yield f"{sides} differ in {len(differences):,} of {counted(len(self.compared), 'value')}."
            yield f"First at {differences[0]}."
        else:
            yield f"{sides} agree on {counted(len(self.compared), 'value')}."
        inner = [entry for entry in differences if not entry.is_output]
        outputs = [entry for entry in self.compared if entry.is_output]
        for title, entries in (("value", inner), ("output", outputs)):
            if entries:
                headers = (title, "from", ">differ", ">largest gap", ">relative", "rows")
                yield Table(headers, [*map(_cells, entries[:rows])], len(entries) - len(entries[:rows]))


def _cells(entry: Difference) -> tuple[str, ...]:
    rows = ", ".join(map(str, entry.rows[:_MOST_LISTED_ROWS])) + ", ..." * (len(entry.rows) > _MOST_LISTED_ROWS)
    if entry.mismatch:
        return entry.name, entry.operator, "all", "", "", entry.mismatch
    gaps = f"{entry.max_absolute:.3g}", f"{entry.max_relative:.2g}"
    return entry.name, entry.operator, f"{entry.count:,} of {entry.size:,}", *gaps, rows


def compare(
    model: ModelSource | Model,
    feeds: Mapping[str, Value],
    other: ModelSource | Model | None = None,
    engines: Sequence[str] = ("compiled", "onnxruntime"),
    *,
    expected: Mapping[str, Value] | Sequence[Value] | None = None,
    rtol: float | None = None,
    atol: float = DEFAULT_ATOL,
    outputs_only: bool = False,
) -> Comparison:
    """Runs `model` on both `engines`, or `model` and `other` on the first, and finds where they part.

    Two models' values are matched by name, and their outputs by position if the names differ. `expected` stands in
    for the second side: answers by name, or in the order of the outputs. `rtol` is 1e-4, or wider for types narrower
    than float32.
    """
    if other is not None and expected is not None:
        raise OnnxLoomError("Compare with another model or with expected answers, not with both.")
    if not (atol >= 0 and (rtol is None or rtol >= 0)):
        raise OnnxLoomError(f"Tolerances must be zero or more; got rtol={rtol} and atol={atol}.")
    first_engine, second_engine = _engines(engines, needs_two=other is None and expected is None)
    first = prepare_model(model)

    def measure(one: Value, another: Value) -> Gap:
        return gap_between(one, another, rtol, atol)

    if expected is not None:
        return Comparison((first_engine, "expected"), _against_answers(first, first_engine, feeds, expected, measure))
    second = first if other is None else prepare_model(other)
    partners = _output_partners(first.graph, second.graph)
    shared = [name for name in first.graph.producers if name in second.graph.producers and not outputs_only]
    inner = [name for name in shared if name not in partners and name not in second.graph.output_names]
    gaps: dict[str, Gap] = {}
    # Asking for inner values undoes fusions, so the outputs come from a run that asks for nothing else.
    for names in filter(None, (list(partners), inner)):
        ours = run_on(first_engine, first, names, feeds)
        theirs = run_on(second_engine, second, [partners.get(name, name) for name in names], feeds)
        gaps |= zip(names, map(measure, ours, theirs), strict=True)
    compared = _in_running_order(first.graph, gaps)
    if other is None:
        return Comparison((first_engine, second_engine), compared)
    compared = compared if outputs_only else _with_subgraph_difference(compared, (first, second), feeds, measure)
    return Comparison(("the model", "the other"), compared)


def _engines(engines: Sequence[str], needs_two: bool) -> tuple[str, str]:
    names = [engines] if isinstance(engines, str) else list(engines)
    if len(names) not in ((2,) if needs_two else (1, 2)) or not set(names) <= set(ENGINES):
        raise OnnxLoomError(f"engines must be two of {listed(ENGINES)}; got {listed(names) or 'none'}.")
    return names[0], names[1 if needs_two else 0]


def _output_partners(first: Graph, second: Graph) -> dict[str, str]:
    ours, theirs = first.output_names, second.output_names
    if len(ours) == len(theirs) and set(ours) != set(theirs):
        spare = iter([name for name in theirs if name not in ours])
        return {name: name if name in theirs else next(spare, name) for name in ours}
    partners = {name: name for name in (*ours, *theirs) if name in first.local_names and name in second.local_names}
    if not partners:
        raise OnnxLoomError(f"The models have no output in common: {listed(ours)} against {listed(theirs)}.")
    return partners


def _difference(gap: Gap, name: str, node: Node | None, is_output: bool) -> Difference:
    label, operator = (node_label(node), node.op_type) if node else (name, "input")
    return Difference(**vars(gap), name=name, node=label, operator=operator, is_output=is_output)


def _in_running_order(graph: Graph, gaps: Mapping[str, Gap]) -> list[Difference]:
    position, outputs = {name: index for index, name in enumerate(graph.producers)}, set(graph.output_names)
    names = sorted(gaps, key=lambda name: position.get(name, -1))
    return [_difference(gaps[name], name, graph.producers.get(name), name in outputs) for name in names]


def _with_subgraph_difference(
    compared: list[Difference], models: tuple[Model, Model], feeds: Mapping[str, Value], measure: _Measure
) -> list[Difference]:
    """If the first node to part holds subgraphs, adds before it the first value to part inside them."""
    place, first = next(((at, entry) for at, entry in enumerate(compared) if not entry.agrees), (0, None))
    holder = first and models[0].graph.producers.get(first.name)
    if not holder or not any(holder.subgraphs):
        return compared
    inside = [f"{label}{mark}*" for label in (holder.name, *holder.outputs) if label for mark in "[."]
    ours, theirs = (InferenceSession(model, engine="numpy").trace(feeds, names=inside) for model in models)
    for key, record in ours.records.items():
        if record.path and record.node and key in theirs and not (gap := measure(ours[key], theirs[key])).agrees:
            found = replace(_difference(gap, key, None, False), node=record.node, operator=record.operator)
            return [*compared[:place], found, *compared[place:]]
    return compared


def _against_answers(
    model: Model, engine: str, feeds: Mapping[str, Value], expected: Any, measure: _Measure
) -> list[Difference]:
    outputs = model.graph.output_names
    if not isinstance(expected, Mapping):
        answers = list(expected) if isinstance(expected, list | tuple) else [expected]
        if len(answers) > len(outputs):
            raise FeedError(f"There are {len(answers)} expected answers, and the outputs are {listed(outputs)}.")
        expected = dict(zip(outputs, answers, strict=False))
    if not expected:
        raise FeedError("There are no expected answers to compare with.")
    if unknown := [name for name in expected if name not in model.graph.local_names]:
        raise FeedError(f"The model has no value {listed(unknown)}. Its outputs are {listed(outputs)}.")
    results = zip(expected.items(), run_on(engine, model, list(expected), feeds), strict=True)
    gaps = {name: measure(result, _laid_out_like(result, answer)) for (name, answer), result in results}
    return _in_running_order(model.graph, gaps)


def _laid_out_like(result: Value, answer: Value) -> Value:
    """A library's `predict` gives [N] where its export gives [N, 1], and whole numbers of whatever type."""
    result = as_array(result)
    if not isinstance(result, np.ndarray) or as_array(answer) is not answer:
        return answer
    answer = np.asarray(answer)
    if answer.squeeze().shape == result.squeeze().shape:
        answer = answer.reshape(result.shape)
    if answer.dtype.kind in "biuf" and result.dtype.kind in "biuf" and is_float(answer.dtype) != is_float(result.dtype):
        with np.errstate(invalid="ignore"):
            cast = answer.astype(result.dtype)
        return cast if is_float(result.dtype) or np.array_equal(cast, answer) else answer
    return answer
