"""Notices that the last row of a file sums up the others."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxloom.errors import quoted
from onnxloom.tables.columns.cells import CellError, cast_column

_LABEL = re.compile(r"\W*((grand|sub)\W?)?(totals?|totale|totaal|sum|summe|somme|gesamt(summe)?)\W*", re.IGNORECASE)
# Totals come from spreadsheets. A longer file is judged by its label alone, which costs nothing.
_MOST_SUMMED_ROWS = 100_000
_FEWEST_SUMMED_ROWS = 3
# Totals are often printed with fewer digits than they have.
_TOLERANCE = 1e-3


class Totals:
    """Sees each block of a file. `numeric` are the columns that hold numbers."""

    def __init__(self, numeric: Collection[int], decimal: str) -> None:
        self._decimal, self._count = decimal, 0
        self._parts: dict[int, list[np.ndarray]] = {position: [] for position in numeric}
        self._last: pa.RecordBatch | None = None

    def add(self, block: pa.RecordBatch) -> None:
        self._last, self._count = block, self._count + len(block)
        for position in list(self._parts):
            try:
                if self._count > _MOST_SUMMED_ROWS:
                    del self._parts[position]
                else:
                    self._parts[position].append(cast_column(block.column(position), np.dtype(float), self._decimal))
            except (CellError, UnicodeError):
                del self._parts[position]

    def evidence(self) -> str | None:
        """Why the last row looks like totals, if it does."""
        if self._last is None or self._count < 2:
            return None
        for column in self._last.columns:
            cell = column.view(pa.binary())[-1].as_py() if column.type == pa.string() else None
            text = (cell or b"").decode(errors="replace")
            if _LABEL.fullmatch(text) and pc.equal(column, text).true_count == 1:
                return f"it says {quoted(text)}"
        columns = [np.concatenate(parts) for parts in self._parts.values()] if self._count > _FEWEST_SUMMED_ROWS else []
        with np.errstate(all="ignore"):
            votes = [_is_sum(column[:-1], column[-1]) for column in columns if column[-1] and np.isfinite(column[-1])]
        return "its numbers are the sums of those above" if 2 * sum(votes) > len(votes) else None


def _is_sum(others: np.ndarray, last: float) -> bool:
    several = np.count_nonzero(np.nan_to_num(others)) > 1
    return bool(several and abs(np.nansum(others) - last) <= _TOLERANCE * abs(last))
