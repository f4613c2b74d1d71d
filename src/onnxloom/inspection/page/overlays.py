"""What the reports say of each node, and the finding on which each of them opens."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from onnxloom.errors import printable, quoted
from onnxloom.graph.model import Node
from onnxloom.inspection.comparing.layers import Layer
from onnxloom.inspection.comparing.report import Comparison
from onnxloom.inspection.page.turns import Moment, Turns, turn_name, turns_to_show
from onnxloom.inspection.precision.report import PrecisionReport
from onnxloom.inspection.runs.profile import NodeCost, Profile
from onnxloom.inspection.runs.records import TracedValue, inputs_table
from onnxloom.inspection.runs.trace import Trace
from onnxloom.inspection.scopes import Path, first_output
from onnxloom.inspection.values import SUMMARY_HEADERS
from onnxloom.inspection.views.view import View
from onnxloom.reports import (
    Block,
    Note,
    Place,
    Report,
    Table,
    byte_size,
    counted,
    duration,
    number,
    shortened_list,
    unescaped,
)

_Line = dict[str, Any]


class Overlays:
    """`findings` has, by the title of its tab, the place that a report points to first.

    `leads` has what a tab says ahead of its report, and `turns` the choices of what the boxes of loops show.
    """

    def __init__(
        self,
        view: View,
        trace: Trace | None,
        profile: Profile | None,
        precision: PrecisionReport | None,
        comparison: Comparison | None,
        verification: Report | None,
    ) -> None:
        self.findings: dict[str, Place] = {}
        self._warnings, self._problems = defaultdict[Place, list[str]](list), dict[Place, str]()
        self._sections = defaultdict[Place, dict[str, list[Block]]](lambda: defaultdict(list))
        self.leads: dict[str, Block] = {}
        self.turns: list[Turns] = []
        self._records, self._is_filtered = defaultdict[Place, dict[str, TracedValue]](dict), False
        self._whole_turns = set[tuple[int, ...]]()
        self._costs, self._layers = defaultdict[Place, list[NodeCost]](list), dict[Place, Layer]()
        self._seconds = profile.seconds if profile else 0.0
        self._slowest = profile.nodes[0].own_seconds if profile and profile.nodes else 0.0
        self._worst_db = comparison.layers[0].own_db if comparison and comparison.layers else 0.0
        for place, message in view.faults.items():
            self._flag("Model", place, "cannot run", message)
        if trace is not None:
            self._add_trace(trace)
        if profile and profile.nodes:
            self._add_profile(profile)
        if precision:
            self._add_precision(precision)
        if comparison:
            self._add_comparison(comparison)
        for place, words in verification._blamed() if verification is not None else ():
            self._flag("Verification", place, printable(words))

    def has_problem(self, node: Node, path: Path) -> bool:
        return Place(first_output(node), path) in self._problems

    def of(self, places: Sequence[Place], *, is_copy: bool = False) -> dict[str, Any]:
        """For the box that writes `places`. A copy, as an output's box is, shows the values and takes no blame."""
        if is_copy:
            return {
                "lines": dict(self._trace_lines(places, is_copy=True)),
                "sections": {"Trace": [*self._trace_table(places)]},
            }
        sections: dict[str, list[Block]] = defaultdict(list)
        for title, blocks in (pair for place in places for pair in self._sections.get(place, {}).items()):
            sections[title] += blocks
        sections["Trace"] += self._trace_table(places)
        return {
            "lines": dict((*self._trace_lines(places), *self._time_line(places), *self._noise_line(places, "own"))),
            "sections": sections,
            "warning": ", ".join(dict.fromkeys(word for place in places for word in self._warnings.get(place, ()))),
            "problem": printable(" ".join(self._problems[place] for place in places if place in self._problems)),
        }

    def of_module(self, places: Sequence[Place]) -> dict[str, Any]:
        return {"lines": dict((*self._time_line(places, is_module=True), *self._noise_line(places, "worst")))}

    def _flag(self, tab: str, place: Place, warning: str, problem: str = "") -> None:
        self.findings.setdefault(tab, place)
        self._warnings[place].append(warning)
        if problem:
            self._problems[place] = unescaped(problem)

    def _add_trace(self, trace: Trace) -> None:
        moments, witnessed = [], list[TracedValue]()

        def flag(moment: Moment, problem: str = "") -> None:
            moments.append(moment)
            when = f", {turn_name(moment.iteration)}" if moment.iteration else ""
            self._flag("Trace", moment.place, moment.what + when, problem)

        if failure := trace.failure:
            flag(Moment("fails here", failure.place, failure.iteration), str(trace.error))
            self._sections[failure.place]["Trace"] += inputs_table(failure.inputs, failure.place.path)
            witnessed += failure.turn
        if fault := trace.compiled_fault:
            self._flag("Trace", Place(fault.name), "rounds otherwise" if fault.is_rounding else "compiled code differs")
            self._sections[Place(fault.name)]["Trace"] += fault.blocks()
        for what, found in trace.blamed().items():
            flag(Moment(f"first {what}", found.value.place, found.value.iteration))
            blocks: list[Block] = [f"First {what}: {found}.", *inputs_table(found.inputs, found.value.path)]
            self._sections[found.value.place]["Trace"] += blocks
            witnessed += (*found.turn, found.value)
        self._is_filtered, self._whole_turns = trace.filtered_out > 0, {r.iteration for r in witnessed if r.iteration}
        for overflow in trace.overflows:
            flag(Moment(f"{number(overflow.peak, 3)} passes float16", overflow.value.place, overflow.value.iteration))
            witnessed.append(overflow.value)
        # A turn in which something was found is there whatever the filters kept.
        records = (*trace.records.values(), *witnessed)
        for record in records:
            self._records[record.place].setdefault(record.key, record)
        self.turns = turns_to_show(moments, records)

    def _add_profile(self, profile: Profile) -> None:
        def share(cost: NodeCost) -> str:
            return f"{cost.own_seconds / (self._seconds or 1):.1%}"

        slowest, count = profile.nodes[0], len(profile.nodes)
        self._flag("Profile", slowest.places[0], f"slowest step, {share(slowest)}")
        lead = f"The slowest step is {quoted(slowest.node)} ({slowest.operator}): rank 1 of {count:,}"
        self.leads["Profile"] = Note(f"{lead}, with {share(slowest)} of the time.", slowest.places[0])
        for rank, cost in enumerate(profile.nodes, 1):
            facts = {
                "rank": f"{rank:,} of {count:,}, with {share(cost)} of the time",
                "kernel": cost.kernel,
                "on NumPy": cost.reason,
                "fused": shortened_list(cost.fused, 20),
                "calls": f"{cost.calls:,.0f}",
                "own": f"{duration(cost.own_seconds)}, {byte_size(cost.own_bytes)}",
                "total": f"{duration(cost.total_seconds)}, {byte_size(cost.total_bytes)}",
            }
            table = Table((), [fact for fact in facts.items() if fact[1]])
            for place in cost.places:
                self._costs[place].append(cost)
                self._sections[place]["Profile"].append(table)

    def _add_precision(self, report: PrecisionReport) -> None:
        rows = defaultdict[Place, set[int]](set)
        for finding in report.findings:
            self.findings.setdefault("Precision", finding.place)
            rows[Place(finding.place.name)].add(finding.row)
        for place, found in rows.items():
            self._flag("Precision", place, f"rounding decides {counted(len(found), 'row')}")

    def _add_comparison(self, comparison: Comparison) -> None:
        for rank, layer in enumerate(comparison.layers, 1):
            self._layers[place := Place(layer.shown_as)] = layer
            _, _, *ratios = layer.cells()
            cells = [(f"{rank:,} of {len(comparison.layers):,}", *ratios)]
            self._sections[place]["Comparison"].append(Table(("rank", ">own dB", ">inherited dB", ">total dB"), cells))
        if len(comparison.layers) > 1:
            self._flag("Comparison", Place(comparison.layers[0].shown_as), "adds the most error")
        elif first := comparison.first_difference:
            self._flag("Comparison", first.place, "first difference")
        for entry in comparison.differences:
            self._sections[entry.place]["Comparison"].append(f"{entry.how_far()}.")

    def _trace_table(self, places: Sequence[Place]) -> Iterator[Table]:
        if records := [record for place in places for record in self._records.get(place, {}).values()]:
            yield Table(("value", *SUMMARY_HEADERS), [(record.key, *record.summary.cells()) for record in records])

    def _trace_lines(self, places: Sequence[Place], *, is_copy: bool = False) -> Iterator[tuple[str, _Line]]:
        """A line for each choice of turns."""
        lines = [self._trace_line(places, turns.at(places[0].path), is_copy) for turns in self.turns]
        if any(lines):
            yield "Trace", {"turns": lines}

    def _trace_line(self, places: Sequence[Place], iteration: tuple[int, ...] | None, is_copy: bool) -> _Line | None:
        records = [r for place in places for r in self._records.get(place, {}).values() if r.iteration == iteration]
        turn = "".join(f"[{turn}]" for turn in iteration or ())
        if not records:
            is_known = not self._is_filtered or iteration in self._whole_turns
            return {"text": f"{turn} not {'computed' if is_known else 'recorded'}"} if turn and not is_copy else None
        odd = next((record for record in records if record.summary.nan_count or record.summary.inf_count), None)
        _, low, high, _, note = (odd or records[-1]).summary.cells()
        text = ", ".join(filter(None, (note, low if low == high else f"{low} to {high}")))
        return {"text": printable(f"{turn} {text}".lstrip()), "bad": odd is not None}

    def _time_line(self, places: Sequence[Place], *, is_module: bool = False) -> Iterator[tuple[str, _Line]]:
        """The nodes of a fused step cannot be timed apart, so each counts for an equal part of it."""
        if costs := [cost for place in places for cost in self._costs.get(place, ())]:
            seconds = sum(cost.total_seconds / len(cost.places) for cost in costs)
            share, is_part = seconds / (self._seconds or 1), any(not set(cost.places) <= set(places) for cost in costs)
            text = f"{'~' * is_part}{duration(seconds)}, {share:.1%}{', fused' * is_part}"
            # However many steps share the time, the slowest has the full colour.
            heat = share**0.5 if is_module else max(cost.own_seconds for cost in costs) / (self._slowest or 1)
            yield "Profile", {"text": text, "heat": heat}

    def _noise_line(self, places: Sequence[Place], word: str) -> Iterator[tuple[str, _Line]]:
        if ratios := [self._layers[place].own_db for place in places if place in self._layers]:
            heat = 1.0 if min(ratios) == self._worst_db else 10 ** ((self._worst_db - min(ratios)) / 20)
            yield "Comparison", {"text": f"{word} {min(ratios):.1f} dB", "heat": heat if math.isfinite(heat) else 0}
