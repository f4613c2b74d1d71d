"""Two engines, two models, or a model and saved answers, value by value."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxloom.compiler.targets.target import checked_precision
from onnxloom.errors import OnnxLoomError, listed
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Graph, Model
from onnxloom.inspection.comparing.differences import Gap, default_atol, gap_between
from onnxloom.inspection.comparing.engines import ENGINES, run_on
from onnxloom.inspection.comparing.grids import dequantized_values, quantized_values
from onnxloom.inspection.comparing.layers import Layer, ranked_layers, run_on_others_values, signal_to_noise
from onnxloom.inspection.comparing.pairs import Pair, Side, inner_pairs, is_less_quantized, output_pairs
from onnxloom.inspection.comparing.report import Comparison, Difference
from onnxloom.inspection.feeding import ColumnOptions, Fed, fed
from onnxloom.inspection.scopes import node_label
from onnxloom.opset.prepare import prepare_model
from onnxloom.reports import Place
from onnxloom.runtime.session import InferenceSession
from onnxloom.values import Tensor, Value

# A run that is asked for its integers may round other elements than the plain one, whose gap may be this much wider.
_FUSED_SLACK = 4


def compare(
    model: ModelSource | Model,
    feeds: Mapping[str, Value] | Any,
    other: ModelSource | Model | None = None,
    engines: Sequence[str] = ("compiled", "onnxruntime"),
    *,
    expected: Mapping[str, Value] | Sequence[Value] | Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    outputs_only: bool = False,
    keep: str | Iterable[object] | None = (),
    columns: str | Iterable[object] | None = None,
    matmul_precision: str = "highest",
) -> Comparison:
    """Runs `model` on both `engines`, or `model` and `other` on the first, and finds where they part.

    Two models' values are matched by name, through a quantizer's changes, and their outputs by position if the names
    differ. `expected` stands in for the second side: answers by name, in the order of the outputs, or in a data frame.
    `rtol` is 1e-4, or wider for types narrower than float32. `atol` is 1e-6, or that share of a small output.
    A data frame of feeds is read as `score` reads it. `matmul_precision` is that of the first side alone.
    """
    if other is not None and expected is not None:
        raise OnnxLoomError("Compare with another model or with expected answers, not with both.")
    if not all(tolerance is None or tolerance >= 0 for tolerance in (rtol, atol)):
        raise OnnxLoomError(f"Tolerances must be zero or more; got rtol={rtol} and atol={atol}.")
    first_engine, second_engine = _engines(engines, needs_two=other is None and expected is None)
    if checked_precision(matmul_precision) != "highest" and first_engine != "compiled":
        raise OnnxLoomError("matmul_precision applies to the first side, whose engine must then be 'compiled'.")
    first = prepare_model(model)
    second = first if other is None else prepare_model(other)
    data = fed(first, feeds, ColumnOptions(keep, columns))
    study = _Study(first, second, first_engine, second_engine, data, rtol, atol, matmul_precision)
    if expected is not None:
        return Comparison((first_engine, "expected"), study.against_answers(expected), [], data.kept, matmul_precision)
    compared, layers = study.against_second(outputs_only)
    sides = (first_engine, second_engine) if other is None else ("the model", "the other")
    return Comparison(sides, compared, layers, data.kept, matmul_precision)


def _engines(engines: Sequence[str], needs_two: bool) -> tuple[str, str]:
    names = [engines] if isinstance(engines, str) else list(engines)
    if len(names) not in ((2,) if needs_two else (1, 2)) or not set(names) <= set(ENGINES):
        raise OnnxLoomError(f"engines must be two of {listed(ENGINES)}; got {listed(names) or 'none'}.")
    return names[0], names[1 if needs_two else 0]


# Values of each side, both by the first model's names.
_Values = tuple[dict[str, Value], dict[str, Value]]


@dataclass
class _Study:
    first: Model
    second: Model
    first_engine: str
    second_engine: str
    data: Fed
    rtol: float | None
    atol: float | None
    matmul_precision: str

    def __post_init__(self) -> None:
        self._grids = [(quantized_values(m.graph), dequantized_values(m.graph)) for m in (self.first, self.second)]

    def against_answers(self, expected: Any) -> list[Difference]:
        from onnxloom.inspection.comparing.answers import answers_by_name, side_by_side

        answers = answers_by_name(self.first.graph, expected, self.data.kept)
        results = run_on(self.first_engine, self.first, list(answers), self.data.feeds, self.matmul_precision)
        compared = (
            self._difference(Pair(Side(name), Side(name)), *side_by_side(result, answer))
            for (name, answer), result in zip(answers.items(), results, strict=True)
        )
        return _in_running_order(self.first.graph, compared)

    def against_second(self, outputs_only: bool) -> tuple[list[Difference], list[Layer]]:
        outputs = output_pairs(self.first.graph, self.second.graph)
        inner = [] if outputs_only else inner_pairs(self.first.graph, self.second.graph, outputs)
        pairs = {pair.ours.name: pair for pair in (*inner, *outputs)}
        # Asking for inner values undoes fusions, so the outputs come from a run that asks for nothing else.
        ends = self._values(outputs)
        values = self._values(list(pairs.values())) if inner else ends
        ours, theirs = values[0] | ends[0], values[1] | ends[1]
        found = (self._difference(pair, ours[name], theirs[name]) for name, pair in pairs.items())
        compared = _in_running_order(self.first.graph, found)
        if outputs_only:
            return compared, []
        compared = self._without_what_rounding_causes(compared, pairs, values)
        if self.second is self.first:
            return compared, []
        return self._with_subgraph_difference(compared), self._layers(pairs, values)

    def _values(self, pairs: Sequence[Pair]) -> _Values:
        def of(engine: str, model: Model, sides: list[Side], precision: str) -> dict[str, Value]:
            names = list(dict.fromkeys(side.name for side in sides))
            results = dict(zip(names, run_on(engine, model, names, self.data.feeds, precision), strict=True))
            return {pair.ours.name: side.read(results[side.name]) for pair, side in zip(pairs, sides, strict=True)}

        ours, theirs = [pair.ours for pair in pairs], [pair.theirs for pair in pairs]
        first = of(self.first_engine, self.first, ours, self.matmul_precision)
        return first, of(self.second_engine, self.second, theirs, "highest")

    def _gap(self, pair: Pair, ours: Value, theirs: Value) -> Gap:
        step: Tensor | float = 0
        for side, (integers, floats) in zip(pair, self._grids, strict=True):
            if (grid := side.grid or floats.get(side.name)) and isinstance(ours, np.ndarray):
                step = grid.step(ours.ndim)
            elif side.name in integers:
                step = 1
        atol = default_atol(self.first.graph, pair.ours.name, (ours, theirs)) if self.atol is None else self.atol
        return gap_between(ours, theirs, self.rtol, atol, step)

    def _difference(self, pair: Pair, ours: Value, theirs: Value) -> Difference:
        graph, name = self.first.graph, pair.ours.name
        node = graph.producers.get(name)
        return Difference(
            **vars(self._gap(pair, ours, theirs)),
            name=name,
            node=node_label(node) if node else name,
            operator=node.op_type if node else "input",
            is_output=name in graph.output_names,
            other_name=pair.theirs.name,
            snr_db=signal_to_noise(ours, theirs),
            place=Place(name),
        )

    def _without_what_rounding_causes(
        self, compared: list[Difference], pairs: Mapping[str, Pair], values: _Values
    ) -> list[Difference]:
        """Where both sides quantize, a value agrees if it does so once both read the same integers."""
        ours, theirs = (grids[0] for grids in self._grids)
        shared = [name for name, pair in pairs.items() if name in ours and pair.theirs.name in theirs]
        if not shared or all(entry.agrees for entry in compared):
            return compared
        excused = self._excused_gaps(pairs, values, shared)
        if outputs := [entry.name for entry in compared if entry.is_output and not entry.agrees]:
            # With only the integers asked for, the nodes between them fuse and round as in the plain run.
            fewer = {name: pairs[name] for name in (*shared, *outputs)}
            again = self._excused_gaps(fewer, self._values(list(fewer.values())), shared)
            excused |= {name: again[name] if again.keys() == fewer.keys() else 0.0 for name in outputs}

        def judged(entry: Difference) -> Difference:
            if entry.agrees or not 0 < entry.max_absolute <= _FUSED_SLACK * excused.get(entry.name, 0.0):
                return entry
            return replace(entry, count=0, rows=(), rounded=entry.count + entry.rounded)

        return [*map(judged, compared)]

    def _excused_gaps(self, pairs: Mapping[str, Pair], values: _Values, integers: Sequence[str]) -> dict[str, float]:
        """The gap in each value that agrees when the first side reads the second's `integers`."""
        ours, theirs = values
        if all(np.array_equal(ours[name], theirs[name]) for name in integers):
            return {}
        local = run_on_others_values(self.first_engine, self.first, self.data.feeds, ours, theirs, integers) or {}
        agreeing = (name for name in local if self._gap(pairs[name], local[name], theirs[name]).agrees)
        return {name: self._gap(pairs[name], ours[name], theirs[name]).max_absolute for name in agreeing}

    def _layers(self, pairs: Mapping[str, Pair], values: _Values) -> list[Layer]:
        if not is_less_quantized(self.second.graph, self.first.graph):
            return ranked_layers(self.first_engine, self.first, self.data.feeds, *values, {n: n for n in pairs})
        names = {pair.theirs.name: name for name, pair in pairs.items()}
        rounded, exact = ({theirs: side[ours] for theirs, ours in names.items()} for side in values)
        return ranked_layers(self.second_engine, self.second, self.data.feeds, exact, rounded, names)

    def _with_subgraph_difference(self, compared: list[Difference]) -> list[Difference]:
        """If the first node to part holds subgraphs, adds before it the first value to part inside them."""
        place, first = next(((at, entry) for at, entry in enumerate(compared) if not entry.agrees), (0, None))
        holder = first and self.first.graph.producers.get(first.name)
        if not holder or not any(holder.subgraphs):
            return compared
        inside = [f"{label}{mark}*" for label in (holder.name, *holder.outputs) if label for mark in "[."]
        sessions = (InferenceSession(model, engine="numpy") for model in (self.first, self.second))
        ours, theirs = (session.trace(self.data.feeds, names=inside) for session in sessions)
        for key, record in ours.records.items():
            if record.path and record.node and key in theirs:
                found = self._difference(Pair(Side(key), Side(key)), ours[key], theirs[key])
                if not found.agrees:
                    found = replace(found, node=record.node, operator=record.operator, place=record.place)
                    return [*compared[:place], found, *compared[place:]]
        return compared


def _in_running_order(graph: Graph, compared: Iterable[Difference]) -> list[Difference]:
    position = {name: index for index, name in enumerate(graph.producers)}
    return sorted(compared, key=lambda entry: position.get(entry.name, -1))
