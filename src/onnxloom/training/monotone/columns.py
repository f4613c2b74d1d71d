"""The columns of X: which of them `monotone` means, and which features of a forest each one moves."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np

from onnxloom.errors import RunError, listed, quoted
from onnxloom.training.data.rows import Rows, spread_rows
from onnxloom.training.data.runner import BatchRunner
from onnxloom.training.errors import TrainingError

_TRIED_ROWS = 4
_TRIED_VALUES = 32


class Column(NamedTuple):
    """Element `position` of each row of an input. `number` counts through all the inputs."""

    input: str
    position: int
    number: int
    name: str | None

    def __str__(self) -> str:
        return f"column {self.number if self.name is None else quoted(self.name)}"


def columns_of(rows: Rows, names: Mapping[str, Sequence[str]]) -> list[Column]:
    """`names` has the table's names for the columns of each input, where X is a table."""
    columns: list[Column] = []
    for key, values in rows.items():
        width, given = values[:1].size, names.get(key, ())
        labels = given if len(given) == width else [key if width == 1 else None] * width
        columns += [Column(key, at, len(columns) + at, label) for at, label in enumerate(labels)]
    return columns


def chosen_columns(wanted: Mapping[str | int, int] | Sequence[int], columns: Sequence[Column]) -> dict[Column, int]:
    """The direction of each column that has one."""
    if not isinstance(wanted, Mapping):
        if len(wanted) != len(columns):
            raise TrainingError(f"monotone has {len(wanted)} entries, and the model takes {len(columns)} columns.")
        wanted = dict(enumerate(wanted))
    chosen: dict[Column, int] = {}
    for key, direction in wanted.items():
        if chosen.setdefault(column := _column(key, columns), int(direction)) != direction:
            raise TrainingError(f"monotone gives {column} two directions.")
    return {column: direction for column, direction in chosen.items() if direction}


def _column(key: str | int, columns: Sequence[Column]) -> Column:
    if isinstance(key, str):
        named = [column for column in columns if column.name == key] or [c for c in columns if c.input == key]
        if len(named) > 1:
            raise TrainingError(f"monotone names {quoted(key)}, which {len(named)} columns share. Give a number.")
        if named:
            return named[0]
    if (isinstance(key, Integral) or str(key).isdecimal()) and 0 <= int(key) < len(columns):
        return columns[int(key)]
    names = listed(column.name for column in columns if column.name is not None)
    raise TrainingError(
        f"monotone names {key!r:.60}, which is no column of the model's. "
        f"They are numbered 0 to {len(columns) - 1}{f', and named {names}' if names else ''}."
    )


def features_moved(front: BatchRunner | None, source: str, column: Column, rows: Rows) -> dict[int, int] | None:
    """The features of the value `source` that follow the column, as 1, or go against it, as -1. None if one does both.

    `front` computes `source`, unless that is an input. It is found by trial, which works for any preprocessing.
    """
    if front is None:
        return {column.position: 1} if column.input == source else {}
    cells = rows[column.input].reshape(len(rows[column.input]), -1)[:, column.position]
    values = np.unique(cells[np.isfinite(cells)])
    if len(values) < 2:
        values = (values[:1].sum() + np.arange(2)).astype(cells.dtype)
    values = values[np.unique(np.linspace(0, len(values) - 1, _TRIED_VALUES).astype(int))]
    tried = {name: np.repeat(part, len(values), axis=0) for name, part in spread_rows(rows, _TRIED_ROWS).items()}
    tried[column.input].reshape(_TRIED_ROWS, len(values), -1)[:, :, column.position] = values
    try:
        features = front.run(tried)[0].reshape(_TRIED_ROWS, len(values), -1).astype(np.float64)
    except RunError:
        # An encoder of categories refuses a value that it does not know.
        return None
    with np.errstate(invalid="ignore"):
        steps = np.diff(features, axis=1)
    rises, falls = (np.asarray(moves.any(axis=(0, 1))) for moves in (steps > 0, steps < 0))
    if (rises & falls).any():
        return None
    return {int(feature): 1 if rises[feature] else -1 for feature in np.flatnonzero(rises | falls)}
