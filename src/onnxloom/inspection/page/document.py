"""The HTML report: one file that needs no network. The model reaches the page's script as data, never as markup."""

import base64
import hashlib
import json
from collections import ChainMap, defaultdict
from collections.abc import Iterable
from importlib.resources import files
from itertools import islice
from string import Template
from typing import Any

from onnxloom.errors import ModelError, printable
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Graph, Model, Node
from onnxloom.inspection.precision.report import PrecisionReport
from onnxloom.inspection.runs.profile import NodeCost, Profile, combined
from onnxloom.inspection.runs.trace import Trace, TracedValue
from onnxloom.inspection.scopes import Path, first_output, node_label, subgraphs_of
from onnxloom.inspection.views.overview import show
from onnxloom.inspection.views.trees import forest_size, rule_lines
from onnxloom.inspection.views.view import (
    View,
    attribute_text,
    is_forest,
    operator_name,
    tensor_text,
    type_text,
    view_of,
)
from onnxloom.reports import Report, byte_size, counted, duration, escaped

_MOST_ITERATIONS = 20
_MOST_RULES = 200
_MOST_FUSED = 20
Data = dict[str, Any]


def to_html(
    model: ModelSource | Model | View,
    *,
    trace: Trace | None = None,
    profile: Profile | None = None,
    precision: PrecisionReport | None = None,
) -> str:
    """A page with the graph, search and folding subgraphs. Reports on the same model are laid over its nodes."""
    view = view_of(model)
    graph = _Boxes(trace, profile, precision).graph(view.model.graph, (), ChainMap())
    reports: dict[str, Report | None] = {
        "Model": show(view),
        "Precision": precision,
        "Trace": trace,
        "Profile": profile,
    }
    sections = (
        f'<section data-title="{title}">{report._repr_html_()}</section>'
        for title, report in reports.items()
        if report is not None
    )
    script = _asset("layout.js") + _asset("report.js")
    return Template(_asset("report.html")).substitute(
        title=escaped(view.model.graph.name),
        style=_asset("report.css"),
        sections="".join(sections),
        # With no "<" in it, no name can end the element that holds the data.
        data=json.dumps(graph, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text(encoding="utf-8")


def _facts(pairs: Iterable[tuple[str, str]]) -> list[list[str]]:
    return [[printable(name), printable(text)] for name, text in pairs]


class _Boxes:
    """A graph as the page draws it: a list of boxes, each with the earlier boxes that it reads, and its details."""

    def __init__(self, trace: Trace | None, profile: Profile | None, precision: PrecisionReport | None) -> None:
        self._records: dict[tuple[Path, str], list[TracedValue]] = defaultdict(list)
        for record in trace.records.values() if trace is not None else ():
            self._records[record.path, record.name].append(record)
        self._warnings: dict[tuple[Path, str], str] = {}
        if trace is not None:
            for what, found in (("infinity", trace.first_non_finite), ("NaN", trace.first_nan)):
                if found:
                    self._warnings[found.value.path, found.value.name] = f"first {what}"
        self._costs: dict[tuple[Path, str] | str, list[NodeCost]] = defaultdict(list)
        for cost in profile.nodes if profile else ():
            # A pass may give a node other outputs, but leaves it its name.
            for name in cost.fused or [cost.node]:
                self._costs[name].append(cost)
            for name in cost.outputs:
                self._costs[cost.path, name].append(cost)
        self._seconds = profile.seconds if profile else 0.0
        self._rows: dict[str, set[int]] = defaultdict(set)
        for finding in precision.findings if precision else ():
            self._rows[finding.node].add(finding.row)

    def graph(self, graph: Graph, path: Path, outer: ChainMap[str, str]) -> list[Data]:
        """`outer` describes the values around the graph."""
        texts = outer.new_child({name: type_text(graph, name) for name in graph.local_names})
        texts.update({name: tensor_text(tensor) for name, tensor in graph.initializers.items()})
        boxes: list[Data] = []
        sources: dict[str, int] = {}
        for name in graph.input_names:
            if name not in graph.initializers:
                sources[name] = len(boxes)
                boxes.append(self._value_box("input", name, texts[name], path))
        for node in graph.nodes:
            if node.is_op("Constant") and node.attributes:
                texts.update(dict.fromkeys(node.outputs, attribute_text(next(iter(node.attributes.values())))))
                continue
            reads = sorted({sources[name] for name in node.reads if name in sources})
            sources |= dict.fromkeys(filter(None, node.outputs), len(boxes))
            boxes.append(self._node_box(node, path, texts) | {"reads": reads})
        for name in graph.output_names:
            reads = [sources[name]] if name in sources else []
            boxes.append(self._value_box("output", name, texts.get(name, "?"), path) | {"reads": reads, "warning": ""})
        return boxes

    def _value_box(self, kind: str, name: str, text: str, path: Path) -> Data:
        box = {"kind": kind, "title": printable(name), "name": kind, "type": printable(text), "reads": []}
        return box | self._traced([name], path, {"Value": _facts([(name, text)])})

    def _node_box(self, node: Node, path: Path, texts: ChainMap[str, str]) -> Data:
        outputs = list(filter(None, node.outputs))
        details = {
            "Inputs": _facts((name, texts[name]) for name in node.reads),
            "Outputs": _facts((name, texts[name]) for name in outputs),
            "Attributes": _facts((name, attribute_text(a)) for name, a in node.attributes.items() if not a.graphs),
        }
        box: Data = {
            "kind": "node",
            "title": printable(operator_name(node)),
            "name": "" if node.name == node.op_type else printable(node.name),
            "type": printable(", ".join(texts[name] for name in outputs)),
            "bodies": [
                {"title": printable(name), "boxes": self.graph(body, inner, texts)}
                for name, body, inner in subgraphs_of(node, path)
            ],
        }
        box |= self._traced(outputs, path, details)
        if costs := self._costs.get((path, first_output(node))) or self._costs.get(node.name):
            box |= self._timed(combined(costs), details)
        if rows := None if path else self._rows.get(node_label(node)):
            box["warning"] = f"rounding decides {counted(len(rows), 'row')}"
            details["Precision"] = [["rows", ", ".join(map(str, sorted(rows)))]]
        return box | (_forest(node, details) if is_forest(node) else {})

    def _traced(self, names: list[str], path: Path, details: Data) -> Data:
        records = [self._records.get((path, name), []) for name in names]
        details["Trace"] = _facts((r.key, str(r.summary)) for kept in records for r in kept[:_MOST_ITERATIONS])
        summaries = [record.summary for kept in records for record in kept]
        odd = next((summary for summary in summaries if summary.nan_count or summary.inf_count), None)
        _, low, high, _, note = (odd or summaries[-1]).cells() if summaries else ("",) * 5
        return {
            "details": details,
            "trace": printable(", ".join(filter(None, (note, low if low == high else f"{low} to {high}")))),
            "nonFinite": odd is not None,
            "warning": next((self._warnings[path, name] for name in names if (path, name) in self._warnings), ""),
        }

    def _timed(self, cost: NodeCost, details: Data) -> Data:
        share = cost.total_seconds / (self._seconds or 1)
        facts = {
            "kernel": cost.kernel,
            "fused": cost.fused_text(_MOST_FUSED),
            "calls": f"{cost.calls:,.0f}",
            "own": f"{duration(cost.own_seconds)}, {byte_size(cost.own_bytes)}",
            "total": f"{duration(cost.total_seconds)}, {byte_size(cost.total_bytes)}",
        }
        details["Profile"] = _facts((name, text) for name, text in facts.items() if text)
        return {"time": f"{duration(cost.total_seconds)}, {share:.1%}{', fused' * bool(cost.fused)}", "share": share}


def _forest(node: Node, details: Data) -> Data:
    try:
        size = forest_size(node)
    except ModelError:
        return {}
    details["Forest"] = [[name, f"{getattr(size, name):,}"] for name in ("trees", "depth", "splits", "leaves")]
    lines = list(islice(rule_lines(node, 0), _MOST_RULES + 1))
    return {"rules": "\n".join(map(printable, lines[:_MOST_RULES] + ["..."] * (len(lines) > _MOST_RULES)))}
