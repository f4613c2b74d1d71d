"""What `check_precision` finds, and how it reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxloom.errors import quoted
from onnxloom.inspection.feeding import Kept, kept_cells
from onnxloom.reports import Block, Place, Report, Table, counted, exact_number, number, plain

_MOST_SHOWN_ITEMS = 4


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The model gives `prediction` in this row of `output`; rounded otherwise, it would give `other_prediction`."""

    row: int
    node: str
    operator: str
    output: str
    prediction: Any
    other_prediction: Any
    place: Place = field(repr=False)

    def predictions(self) -> tuple[str, str]:
        """Both as text; of a long row, only the element that moves most."""
        first, second = np.asarray(self.prediction), np.asarray(self.other_prediction)
        if first.size <= _MOST_SHOWN_ITEMS or first.shape != second.shape:
            return _items_text(first), _items_text(second)
        at = np.argmax(np.abs(first - second) if first.dtype.kind == "f" else first != second)
        place = list(map(int, np.unravel_index(at, first.shape)))
        return f"{number(first.item(at), 7)} at {place}", number(second.item(at), 7)


@dataclass(frozen=True, kw_only=True)
class SplitFinding(Finding):
    """At `split` of `tree`, `value` of `feature` lies within rounding of `threshold`.

    `value` is what the model computes, and `float64_value` what the same steps give in float64. Trees and splits
    are numbered as `to_text(model, tree=...)` prints them. The row meets this split only if it first crosses
    those in `after`. `column` names the user's column from which the feature is computed, if there is just one.
    """

    kind: str = "threshold"
    tree: int
    split: int
    after: tuple[int, ...]
    feature: int
    # An array and a frame of the same rows have the same findings.
    column: str | None = field(compare=False)
    comparison: str
    threshold: float
    value: float
    float64_value: float

    @property
    def relation(self) -> str:
        """How the value stands to the threshold; `comparison` is the split's own test."""
        return "<" if self.value < self.threshold else ">" if self.value > self.threshold else "="


@dataclass(frozen=True, kw_only=True)
class GrowthFinding(Finding):
    """The node's inputs are off by `error_before`, relative to their size, and its result `name` by `error_after`."""

    kind: str = "growth"
    name: str
    error_before: float
    error_after: float


@dataclass(frozen=True, repr=False)
class PrecisionReport(Report):
    """`rows` are the rows whose result depends on float32 rounding, and `findings` say why.

    `kept` has the columns that were set aside, such as an id, and a pandas index, for every row.
    """

    findings: list[Finding]
    n_rows: int
    tolerance: float
    kept: Kept = field(default_factory=dict, repr=False)

    @property
    def rows(self) -> list[int]:
        return sorted({finding.row for finding in self.findings})

    @property
    def ok(self) -> bool:
        return not self.findings

    def to_dict(self) -> dict[str, Any]:
        rows = self.rows if self.kept else []
        kept = {str(row): dict(zip(self.kept, kept_cells(self.kept, row), strict=True)) for row in rows}
        return {"ok": self.ok, "rows": self.rows, "kept": kept, **plain(self)}

    def _blocks(self, rows: int | None) -> Iterator[Block]:
        total = counted(self.n_rows, "row")
        if self.ok:
            yield f"Float32 rounding changes the result of none of the {total} by over {self.tolerance:g} of its size."
            return
        yield f"The result of {len(self.rows):,} of {total} depends on float32 rounding."
        if splits := [finding for finding in self.findings if isinstance(finding, SplitFinding)]:
            yield f"A value lies within rounding of a threshold, in {_nodes_text(splits)}:"
            headers = (">gives", ">other side", "output", "feature", ">value", "", ">threshold", ">tree", ">split")
            cells: list[tuple[str, ...]] = [
                (
                    *(*f.predictions(), f.output, f.column or str(f.feature)),
                    *(exact_number(f.value), f.relation, exact_number(f.threshold)),
                    *(str(f.tree), " then ".join(map(str, (*f.after, f.split)))),
                )
                for f in splits[:rows]
            ]
            yield self._table(headers, splits, cells)
        if growths := [finding for finding in self.findings if isinstance(finding, GrowthFinding)]:
            yield f"The error grows in {_nodes_text(growths)}:"
            columns = (">gives", ">could give", "output", "node", ">error before", ">error after")
            cells = [
                (*f.predictions(), f.output, f.node, f"{f.error_before:.1e}", f"{f.error_after:.1e}")
                for f in growths[:rows]
            ]
            yield self._table(columns, growths, cells)
            yield "The file's weights are already rounded, so only an export in float64 removes the error."

    def _table(self, headers: Sequence[str], findings: Sequence[Finding], cells: Sequence[Sequence[str]]) -> Table:
        """`cells` are those of the first findings. Each gets its row and kept columns in front."""
        shown = findings[: len(cells)]
        rows = [(str(f.row), *kept_cells(self.kept, f.row), *own) for f, own in zip(shown, cells, strict=True)]
        places, kept = [f.place for f in shown], range(1, len(self.kept) + 1)
        return Table((">row", *self.kept, *headers), rows, len(findings) - len(shown), places, kept, of_rows=True)


def _nodes_text(findings: list[SplitFinding] | list[GrowthFinding]) -> str:
    nodes = list(dict.fromkeys(f"{finding.operator} node {quoted(finding.node)}" for finding in findings))
    return ", ".join(nodes[:3]) + f" and {len(nodes) - 3} more" * (len(nodes) > 3)


def _items_text(array: np.ndarray[Any, Any]) -> str:
    items = [number(item, 7) for item in array.ravel()[:_MOST_SHOWN_ITEMS].tolist()]
    return items[0] if array.size == 1 else f"[{', '.join(items)}{', ...' * (array.size > _MOST_SHOWN_ITEMS)}]"
