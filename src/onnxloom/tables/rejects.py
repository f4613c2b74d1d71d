"""Sets aside the rows that cannot be scored, so that the others can."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from onnxloom.errors import RunError
from onnxloom.tables.columns.notices import Notices
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.scorer import Scorer
from onnxloom.tables.writing.csv_text import as_text

REASON = "rejected_reason"


class Scored(NamedTuple):
    """What a run of rows gives. `rejects` holds each refused row's place, its reason and its cells, as text."""

    table: pa.Table
    notices: Notices
    rejects: pa.Table | None = None


def score_run(scorer: Scorer, rows: Rows, rejecting: bool) -> Scored:
    notices = Notices()
    if not rejecting:
        return Scored(scorer.score_rows(rows, notices), notices)
    faults = rows.faults()
    try:
        table = scorer.score_rows(rows.without(faults), notices)
    except RunError as error:
        if error.operator is None:
            raise
        sound = [row for row in range(len(rows)) if row not in faults]
        feeds, notices = rows.without(faults).feeds(), Notices()
        failing = _failing(lambda start, stop: scorer.run_part(feeds, start, stop), 0, len(sound))
        faults |= {sound[row]: reason for row, reason in failing.items()}
        table = scorer.score_rows(rows.without(faults), notices)
    return Scored(table, notices, _rejects(rows, faults))


def _failing(run: Callable[[int, int], object], start: int, stop: int) -> dict[int, str]:
    """The rows that make a node fail, as an unknown category may."""
    try:
        run(start, stop)
    except RunError as error:
        if stop - start == 1:
            return {start: str(error)}
    else:
        return {}
    middle = (start + stop) // 2
    return _failing(run, start, middle) | _failing(run, middle, stop)


def _rejects(rows: Rows, faults: dict[int, str]) -> pa.Table:
    picked = np.array(sorted(faults), np.int64)
    names = ["rejected_file", "rejected_row", REASON, *(rows.binding.names[p] for p in rows.binding.used)]
    notes = [
        pa.array([rows.file] * len(picked), pa.string()),
        pa.array(picked + rows.first + 1),
        pa.array([faults[row] for row in picked], pa.string()),
    ]
    return pa.table([*notes, *(as_text(rows.columns[p].take(picked)) for p in rows.binding.used)], names)
