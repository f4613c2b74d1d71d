"""The page of a graph and its reports."""

from collections.abc import Iterable
from typing import Any

from onnxloom.errors import OnnxLoomError, printable
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Model
from onnxloom.inspection.comparing.report import Comparison
from onnxloom.inspection.page.boxes import Boxes
from onnxloom.inspection.page.overlays import Overlays
from onnxloom.inspection.precision.report import PrecisionReport
from onnxloom.inspection.runs.profile import Profile
from onnxloom.inspection.runs.trace import Trace
from onnxloom.inspection.views.overview import show
from onnxloom.inspection.views.view import View, view_of
from onnxloom.pages.document import page_html
from onnxloom.reports import Block, Note, Report, unescaped

_SCRIPTS = ("elements", "layout", "viewport", "titles", "graph", "tables", "details", "page")


def to_html(
    model: ModelSource | Model | View,
    *,
    trace: Trace | None = None,
    profile: Profile | None = None,
    precision: PrecisionReport | None = None,
    comparison: Comparison | None = None,
    verification: Report | None = None,
) -> str:
    """A page with the graph, search, and folding modules and subgraphs. It opens on what the reports have found.

    Reports on the same model are laid over its nodes. `verification` may be any report, and gets a tab.
    """
    given = {
        "Profile": (profile, Profile),
        "Trace": (trace, Trace),
        "Precision": (precision, PrecisionReport),
        "Comparison": (comparison, Comparison),
        "Verification": (verification, Report),
    }
    for title, (report, kind) in given.items():
        if not (report is None or isinstance(report, kind)):
            raise OnnxLoomError(f"{title.lower()} must be a {kind.__name__}, not a {type(report).__name__}.")
    view = view_of(model)
    overlays = Overlays(view, trace, profile, precision, comparison, verification)
    boxes = Boxes(view.model.graph, overlays)
    reports = {"Model": show(view)} | {title: report for title, (report, _) in given.items() if report is not None}
    tabs = {title: [*_blocks_of(report)] for title, report in reports.items()}
    for title, lead in overlays.leads.items():
        tabs[title].insert(0, lead)
    # The last report that has found something, unless a run has failed.
    opening = [title for title in tabs if title != "Model" and title in (*overlays.findings, "Verification")]
    opening += ["Trace"] * bool(trace is not None and trace.error and verification is None)
    tab = (opening or list(tabs))[-1]
    data = {
        "boxes": [box | {"sections": _tabs_data(box.get("sections", {}), boxes)} for box in boxes.all],
        "root": boxes.root,
        "texts": boxes.texts.packed,
        "tabs": _tabs_data(tabs, boxes),
        "turns": [{"label": turns.label, "target": boxes.target(turns.place)} for turns in overlays.turns],
        "opening": {"tab": tab, "target": boxes.target(overlays.findings.get(tab))},
    }
    return page_html(__package__, "report", _SCRIPTS, view.model.graph.name, data)


def _blocks_of(report: Report) -> Iterable[Block]:
    # A page shows the start, where a terminal shows the end.
    return (*report.findings(), *report.listing()) if isinstance(report, Trace) else report._blocks(None)


def _tabs_data(tabs: dict[str, list[Block]], boxes: Boxes) -> dict[str, Any]:
    return {title: [_block_data(block, boxes) for block in blocks] for title, blocks in tabs.items() if blocks}


def _block_data(block: Block, boxes: Boxes) -> dict[str, Any]:
    if isinstance(block, str):
        return {
            "text": printable(unescaped(block)),
            "target": boxes.target(block.place) if isinstance(block, Note) else None,
        }
    targets = map(boxes.target, block.places) if block.places else map(boxes.target_named_in, block.rows)
    return {
        "headers": [*map(printable, block.titles)],
        "right": [*map(block.is_right_aligned, range(len(block.headers)))],
        "ids": len(block.kept) if block.of_rows else None,
        "rows": [[printable(cell if block.headers else unescaped(cell)) for cell in row] for row in block.rows],
        "targets": [*targets],
        "leftOut": block.left_out,
    }
