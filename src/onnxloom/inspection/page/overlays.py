"""What the reports say of each node, and the finding on which each of them opens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from onnxloom.errors import printable
from onnxloom.graph.model import Node
from onnxloom.inspection.comparing.layers import Layer
from onnxloom.inspection.comparing.report import Comparison
from onnxloom.inspection.precision.report import PrecisionReport
from onnxloom.inspection.runs.profile import NodeCost, Profile
from onnxloom.inspection.runs.records import TracedValue, inputs_table
from onnxloom.inspection.runs.trace import Trace
from onnxloom.inspection.scopes import Path, first_output
from onnxloom.inspection.values import SUMMARY_HEADERS
from onnxloom.inspection.views.view import View
from onnxloom.reports import Block, Place, Table, byte_size, counted, duration, number, shortened_list

_Line = dict[str, Any]


class Overlays:
    """`findings` has, by the title of its tab, the place that a report points to first."""

    def __init__(
        self,
        view: View,
        trace: Trace | None,
        profile: Profile | None,
        precision: PrecisionReport | None,
        comparison: Comparison | None,
    ) -> None:
        self.findings: dict[str, Place] = {}
        self._warnings, self._problems = defaultdict[Place, list[str]](list), dict[Place, str]()
        self._sections = defaultdict[Place, dict[str, list[Block]]](lambda: defaultdict(list))
        self._records, self._shown = defaultdict[Place, dict[str, TracedValue]](dict), dict[Place, TracedValue]()
        self._costs, self._layers = defaultdict[Place, list[NodeCost]](list), dict[Place, Layer]()
        self._seconds = profile.seconds if profile else 0.0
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

    def has_problem(self, node: Node, path: Path) -> bool:
        return Place(first_output(node), path) in self._problems

    def of(self, places: Sequence[Place], *, is_copy: bool = False) -> dict[str, Any]:
        """For the box that writes `places`. A copy, as an output's box is, shows the values and takes no blame."""
        if is_copy:
            return {"lines": dict(self._trace_line(places)), "sections": {"Trace": [*self._trace_table(places)]}}
        sections: dict[str, list[Block]] = defaultdict(list)
        for title, blocks in (pair for place in places for pair in self._sections.get(place, {}).items()):
            sections[title] += blocks
        sections["Trace"] += self._trace_table(places)
        return {
            "lines": dict((*self._trace_line(places), *self._time_line(places), *self._noise_line(places, "own"))),
            "sections": sections,
            "warning": ", ".join(dict.fromkeys(word for place in places for word in self._warnings.get(place, ()))),
            "problem": printable(" ".join(self._problems[place] for place in places if place in self._problems)),
        }

    def of_module(self, places: Sequence[Place]) -> dict[str, Any]:
        return {"lines": dict((*self._time_line(places), *self._noise_line(places, "worst")))}

    def _flag(self, tab: str, place: Place, warning: str, problem: str = "") -> None:
        self.findings.setdefault(tab, place)
        self._warnings[place].append(warning)
        if problem:
            self._problems[place] = problem

    def _add_trace(self, trace: Trace) -> None:
        for record in trace.records.values():
            self._records[record.place][record.key] = record
        turns = []
        if failure := trace.failure:
            self._flag("Trace", failure.place, "fails here", str(trace.error))
            self._sections[failure.place]["Trace"] += inputs_table(failure.inputs, failure.place.path)
            turns += failure.turn
        if fault := trace.compiled_fault:
            self._flag("Trace", Place(fault.name), "rounds otherwise" if fault.is_rounding else "compiled code differs")
            self._sections[Place(fault.name)]["Trace"] += fault.blocks()
        for what, found in trace.blamed().items():
            self._flag("Trace", found.value.place, f"first {what}")
            blocks: list[Block] = [f"First {what}: {found}.", *inputs_table(found.inputs, found.value.path)]
            self._sections[found.value.place]["Trace"] += blocks
            turns.insert(0, found.value)
            turns += found.turn
        for overflow in trace.overflows:
            self._flag("Trace", overflow.value.place, f"{number(overflow.peak, 3)} passes float16")
            turns.append(overflow.value)
        # The nodes of a loop show the iteration in which something was found, whatever the filters kept.
        for record in turns:
            self._records[record.place].setdefault(record.key, record)
            self._shown.setdefault(record.place, record)

    def _add_profile(self, profile: Profile) -> None:
        self.findings["Profile"] = profile.nodes[0].places[0]
        for cost in profile.nodes:
            facts = {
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

    def _trace_line(self, places: Sequence[Place]) -> Iterator[tuple[str, _Line]]:
        records = [self._shown[place] for place in places if place in self._shown]
        records = records or [record for place in places for record in self._records.get(place, {}).values()]
        if records:
            odd = next((record for record in records if record.summary.nan_count or record.summary.inf_count), None)
            record = odd or records[-1]
            _, low, high, _, note = record.summary.cells()
            text = ", ".join(filter(None, (note, low if low == high else f"{low} to {high}")))
            turn = "".join(f"[{turn}]" for turn in record.iteration)
            yield "Trace", {"text": printable(f"{turn} {text}".lstrip()), "bad": odd is not None}

    def _time_line(self, places: Sequence[Place]) -> Iterator[tuple[str, _Line]]:
        """The nodes of a fused step cannot be timed apart, so each counts for an equal part of it."""
        if costs := [cost for place in places for cost in self._costs.get(place, ())]:
            seconds = sum(cost.total_seconds / len(cost.places) for cost in costs)
            share, is_part = seconds / (self._seconds or 1), any(not set(cost.places) <= set(places) for cost in costs)
            text = f"{'~' * is_part}{duration(seconds)}, {share:.1%}{', fused' * is_part}"
            yield "Profile", {"text": text, "heat": share**0.5}

    def _noise_line(self, places: Sequence[Place], word: str) -> Iterator[tuple[str, _Line]]:
        if ratios := [self._layers[place].own_db for place in places if place in self._layers]:
            heat = 1.0 if min(ratios) == self._worst_db else 10 ** ((self._worst_db - min(ratios)) / 20)
            yield "Comparison", {"text": f"{word} {min(ratios):.1f} dB", "heat": heat}
