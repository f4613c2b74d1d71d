"""Asks the estimator in which columns it refuses a gap, and in which an infinity."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnxloom.converting.column_kinds import known_gaps
from onnxloom.converting.estimator import call, parts_within, steps_of
from onnxloom.converting.features import holds_text, is_gap
from onnxloom.converting.rules.composition import branches
from onnxloom.converting.trees.libraries import is_a
from onnxloom.tables.columns.stored import Refused
from onnxloom.verification.data import Data

# Each column that refuses costs a call. Of more that go through the same steps, so many stand for all if they agree.
_MOST_ASKED = 32


def refused_cells(estimator: Any, method: str, data: Data, inputs: Mapping[str, list[int]]) -> dict[str, Refused]:
    """`inputs` has the columns of `data` that each takes."""
    row, first = data.take(np.arange(1)), steps_of(estimator)[0].estimator

    def takes(columns: Sequence[int], cell: float) -> bool:
        rows = row.filled(columns, cell).for_estimator()
        with suppress(Exception), np.errstate(all="ignore"):
            call(estimator, method, rows)
            return True
        return False

    def in_group(columns: Sequence[int], cell: float) -> Sequence[int]:
        if takes(columns, cell):
            return []
        if len(columns) <= _MOST_ASKED:
            return [column for column in columns if not takes([column], cell)]
        asked = np.linspace(0, len(columns) - 1, _MOST_ASKED).astype(int)
        if not any(takes([columns[n]], cell) for n in asked):
            return columns
        return [*in_group(columns[: len(columns) // 2], cell), *in_group(columns[len(columns) // 2 :], cell)]

    def refusing(columns: Sequence[int], cell: float) -> set[int]:
        return {column for group in _groups(first, columns) for column in in_group(group, cell)}

    def places(columns: Sequence[int], chosen: set[int]) -> frozenset[int]:
        return frozenset(place for place, column in enumerate(columns) if column in chosen)

    if not takes([], np.nan):
        # It refuses any single row, which says nothing of its cells.
        return {}
    without_gaps, numbers = _in_doubt(estimator, data)
    gapless, finite = refusing(without_gaps, np.nan), refusing(sorted(refusing(numbers, np.inf)), -np.inf)
    return {name: Refused(places(columns, gapless), places(columns, finite)) for name, columns in inputs.items()}


def _in_doubt(estimator: Any, data: Data) -> tuple[list[int], list[int]]:
    """The columns that may refuse a gap, and those that may refuse an infinity.

    A gap is an empty text to a vectorizer, and a new category to a booster that takes codes.
    """
    if hasattr(data.native, "tocsr"):
        every = np.arange(data.native.shape[1])
        return np.setdiff1d(every, data.native.indices[np.isnan(data.native.data)]).tolist(), every.tolist()
    reads_prose = any(hasattr(part, "build_analyzer") for part in parts_within(estimator))

    def takes_gaps(cells: np.ndarray) -> bool:
        if holds_text(cells) and (reads_prose or "" in set(cells)):
            return True
        if cells.dtype.kind == "O":
            return any(map(is_gap, cells))
        return cells.dtype.kind in "fM" and bool(np.isnan(cells).any())

    coded = {number for number, column in enumerate(data.columns) if column.categories is not None}
    plain = {number: cells for number, cells in enumerate(data.vectors()) if number not in coded}
    numbers = [number for number, cells in plain.items() if cells.dtype.kind in "fiub"]
    known = known_gaps(estimator)
    had_gaps = {number for number, column in enumerate(data.columns) if column.name in known}
    return [number for number, cells in plain.items() if number not in had_gaps and not takes_gaps(cells)], numbers


def _groups(first: Any, columns: Sequence[int]) -> list[list[int]]:
    """The columns that go through the same branches."""
    routes = [set(places) for _, _, places, _ in branches(first)] if is_a(first, "sklearn", "ColumnTransformer") else []
    groups: dict[tuple[bool, ...], list[int]] = {}
    for column in columns:
        groups.setdefault(tuple(column in route for route in routes), []).append(column)
    return list(groups.values())
