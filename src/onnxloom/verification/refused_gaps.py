"""Asks the estimator in which columns it refuses a gap."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnxloom.converting.estimator import call, parts_within, steps_of
from onnxloom.converting.features import holds_text, is_gap
from onnxloom.converting.rules.composition import branches
from onnxloom.converting.trees.libraries import is_a
from onnxloom.verification.data import Data

# Each column that refuses costs a call. Of more that go through the same steps, so many stand for all if they agree.
_MOST_ASKED = 32


def gapless_inputs(estimator: Any, method: str, data: Data, inputs: Mapping[str, list[int]]) -> dict[str, list[int]]:
    """`inputs` has the columns of `data` that each takes. The result has the places among them that take no gap."""
    refusing = _refusing_columns(estimator, method, data)
    return {name: [n for n, column in enumerate(columns) if column in refusing] for name, columns in inputs.items()}


def _refusing_columns(estimator: Any, method: str, data: Data) -> set[int]:
    row, first = data.take(np.arange(1)), steps_of(estimator)[0].estimator

    def takes(columns: Sequence[int]) -> bool:
        rows = row.with_gaps(columns).for_estimator()
        with suppress(Exception), np.errstate(all="ignore"):
            call(estimator, method, rows)
            return True
        return False

    def refusing(columns: Sequence[int]) -> Sequence[int]:
        if takes(columns):
            return []
        if len(columns) <= _MOST_ASKED:
            return [column for column in columns if not takes([column])]
        asked = np.linspace(0, len(columns) - 1, _MOST_ASKED).astype(int)
        if not any(takes([columns[n]]) for n in asked):
            return columns
        return [*refusing(columns[: len(columns) // 2]), *refusing(columns[len(columns) // 2 :])]

    if not takes([]):
        # It refuses any single row, which says nothing of gaps.
        return set()
    return {column for group in _groups(first, _in_doubt(estimator, data)) for column in refusing(group)}


def _in_doubt(estimator: Any, data: Data) -> list[int]:
    """Not those whose gaps the table shows to be taken. A gap is an empty text to a vectorizer, and a new category
    to a booster that takes codes.
    """
    if hasattr(data.native, "tocsr"):
        return np.setdiff1d(np.arange(data.native.shape[1]), data.native.indices[np.isnan(data.native.data)]).tolist()
    reads_prose = any(hasattr(part, "build_analyzer") for part in parts_within(estimator))

    def is_taken(cells: np.ndarray) -> bool:
        if holds_text(cells) and (reads_prose or "" in cells):
            return True
        if cells.dtype.kind == "O":
            return any(map(is_gap, cells))
        return cells.dtype.kind in "fM" and bool(np.isnan(cells).any())

    coded = {number for number, column in enumerate(data.columns) if column.categories is not None}
    return [number for number, cells in enumerate(data.vectors()) if number not in coded and not is_taken(cells)]


def _groups(first: Any, columns: Sequence[int]) -> list[list[int]]:
    """The columns that go through the same branches."""
    routes = [set(places) for _, _, places, _ in branches(first)] if is_a(first, "sklearn", "ColumnTransformer") else []
    groups: dict[tuple[bool, ...], list[int]] = {}
    for column in columns:
        groups.setdefault(tuple(column in route for route in routes), []).append(column)
    return list(groups.values())
