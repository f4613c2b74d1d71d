"""The report of `verify`."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from onnxloom.errors import listed
from onnxloom.reports import Block, Place, Report, Table, counted, number, plain
from onnxloom.verification.answers import flips, gaps
from onnxloom.verification.blamed_nodes import blamed_values
from onnxloom.verification.causes import Cause, find_causes
from onnxloom.verification.made_up import Finding, findings
from onnxloom.verification.mending.repair import repair
from onnxloom.verification.trial import Trial


class Verification(Report):
    """`rows` are the positions of the rows that differ, and `flipped` of those among them whose label does.

    `gaps` has the largest difference of every row. `ties` are rows whose best classes tie within the tolerance, and
    whose label differs for that alone. `causes` has those with the most rows first. `made_up` has what differs on
    rows that were made up from the table's, which does not count in `ok`.
    """

    def __init__(self, trial: Trial) -> None:
        self._trial, self.rows = trial, trial.differing
        other_label = np.flatnonzero(flips(trial.got, trial.want))
        self.flipped, self.ties = np.intersect1d(other_label, self.rows), np.setdiff1d(other_label, self.rows)
        self.gaps = gaps(trial.got.scores, trial.want.scores)
        self.causes: list[Cause] = find_causes(trial)

    @property
    def ok(self) -> bool:
        return not len(self.rows)

    @cached_property
    def made_up(self) -> list[Finding]:
        return findings(self._trial)

    def repair(self) -> onnx.ModelProto:
        """A standard model with the estimator's own trees, column names and category codes. Warns of what is left."""
        return repair(self._trial)

    def to_dict(self) -> dict[str, Any]:
        pairing = self._trial.pairing
        compared = dict.fromkeys(pairing.outputs, pairing.method) | {pairing.label: "predict"}
        return plain(
            {
                "ok": self.ok,
                "checked": len(self.gaps),
                "atol": np.max(pairing.atol),
                "rtol": pairing.rtol,
                "compared": {output: method for output, method in compared.items() if output},
                "largest_gap": self.gaps.max(),
                "rows": self.rows,
                "flipped": self.flipped,
                "ties": self.ties,
                "causes": self.causes,
                "made_up": self.made_up,
                "differences": list(self._differences(self.rows)),
                "notes": list(self._notes()),
            }
        )

    def _differences(self, rows: Any) -> Iterator[dict[str, Any]]:
        got, want, kept = self._trial.got, self._trial.want, self._trial.data.kept(rows)
        held = [(cause.kind, np.isin(rows, cause.rows)) for cause in self.causes]
        for place, row in enumerate(rows.tolist()):
            yield {
                "row": row,
                "keep": {name: _plain_cell(cells[place]) for name, cells in kept.items()},
                "gap": float(self.gaps[row]),
                "estimator": {"scores": want.scores[row].tolist(), "label": _label(want.labels[row])},
                "file": {"scores": got.scores[row].tolist(), "label": _label(got.labels[row])},
                "kinds": list(dict.fromkeys(kind for kind, holds in held if holds[place])),
            }

    def _notes(self) -> Iterator[str]:
        trial = self._trial
        if len(self.ties):
            yield f"In {counted(len(self.ties), 'more row')} the best classes tie, and the two pick different labels."
        if not trial.breakage and (
            others := [name for name in trial.export.graph.output_names if name not in trial.pairing.outputs]
        ):
            yield f"Not compared: the output{'s' * (len(others) > 1)} {listed(others)}."
        if trial.lacks_columns:
            yield "The file does not know its columns' names or category codes. repair() stores them."

    def _blamed(self) -> Iterator[tuple[Place, str]]:
        # What an exporter left out has no node.
        for cause in () if self._trial.breakage else self.causes:
            words = f"{'differs' if cause.kind == 'unknown' else cause.kind} in {counted(len(cause.rows), 'row')}"
            yield from ((Place(name), words) for name in blamed_values(self._trial, cause._span))

    def _blocks(self, rows: int | None) -> Iterator[Block]:
        pairing, total = self._trial.pairing, len(self.gaps)
        least, most = (number(float(bound(pairing.atol)), 3) for bound in (np.min, np.max))
        limit = most if least == most else f"{least} to {most}, by column,"
        limit += f" and {number(pairing.rtol, 3)} of the value" if pairing.rtol else ""
        if self.ok:
            yield f"The file agrees with the estimator on {'all ' * (total > 1)}{counted(total, 'row')}."
        else:
            flipped = f", and {len(self.flipped):,} of them get another label" if pairing.label else ""
            yield f"The file differs from the estimator on {len(self.rows):,} of {counted(total, 'row')}{flipped}."
        if pairing.scores and not self._trial.breakage:
            largest = f"The largest difference is {number(float(self.gaps.max()), 3)}."
            outputs = listed((pairing.scores, *pairing.more_scores))
            yield f"Held {outputs} to {pairing.method}, within {limit.rstrip(',')}. {largest}"
        for cause in self.causes:
            facts = [("Cause", f"{cause.kind}, in {counted(len(cause.rows), 'row')}"), ("Step", cause.step)]
            yield Table((), [*facts, ("Why", cause.text)])
        if not self.ok:
            yield self._table(rows)
        if self.made_up:
            yield "Rows were made up by changing one cell of a row that agrees. The file differs on these:"
            shown = self.made_up[:rows]
            lines = [[found.column, found.kind, found.value, f"{found.rows} of {found.tried}"] for found in shown]
            yield Table(["Column", "Made up", "Such as", ">Rows"], lines, len(self.made_up) - len(shown))
        yield from self._notes()

    def _table(self, most: int | None) -> Table:
        """The flipped rows first, and then the largest differences."""
        order = np.lexsort((-self.gaps[self.rows], ~np.isin(self.rows, self.flipped)))
        lines, kept = [], self._trial.data.ids()
        heading, names = self._score_names()
        for entry in self._differences(self.rows[order][:most]):
            want, got = entry["estimator"], entry["file"]
            apart = gaps(np.array(got["scores"])[:, None], np.array(want["scores"])[:, None])
            # Of two classes, the second is the one that people read.
            column = -1 if len(apart) <= 2 and self._trial.pairing.label else int(apart.argmax())
            scores = [number(side["scores"][column]) if len(apart) else "" for side in (want, got)]
            labels = "" if str(want["label"]) == str(got["label"]) else f"{want['label']} -> {got['label']}"
            kinds = ", ".join(entry["kinds"])
            named = [names[column]] if names else []
            difference = number(float(apart[column]), 3) if len(apart) else ""
            ids = ["" if cells[entry["row"]] is None else str(cells[entry["row"]]) for cells in kept.values()]
            lines.append([str(entry["row"]), *ids, *named, *scores, difference, labels, kinds])
        headers = [">Row", *kept, *[heading] * bool(names), ">Estimator", ">File", ">Difference", "Label", "Cause"]
        return Table(headers, lines, len(self.rows) - len(lines), kept=range(1, len(kept) + 1), of_rows=True)

    def _score_names(self) -> tuple[str, list[str]]:
        """What the columns of the scores are, and their names. There are none if every row shows the same column."""
        pairing, width = self._trial.pairing, self._trial.want.scores.shape[1]
        if width <= (2 if pairing.label else 1):
            return "", []
        classes = getattr(self._trial.steps[-1].estimator, "classes_", range(width if pairing.label else 0))
        return ("Class", [*map(str, classes)]) if len(classes) == width else ("Column", [*map(str, range(width))])


def _label(labels: Any) -> Any:
    cells = [_plain_cell(label) for label in labels.tolist()]
    return cells[0] if len(cells) == 1 else cells or None


def _plain_cell(cell: Any) -> Any:
    return cell if cell is None or isinstance(cell, str | int | float) else str(cell)
