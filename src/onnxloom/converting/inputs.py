"""The file's inputs, from the table's columns."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnxloom.converting.column_kinds import known_gaps, known_kinds
from onnxloom.converting.estimator import steps_of
from onnxloom.converting.features import DATE, Column, Features, float_type, gap_in, holds_text, is_gap
from onnxloom.converting.rules import composition
from onnxloom.converting.trees.libraries import is_a, rounds_its_input
from onnxloom.converting.writer import FLOAT32, FLOAT64, Matrix, Writer
from onnxloom.errors import FeedError, ModelError, quoted
from onnxloom.tables.columns.stored import StoredColumn
from onnxloom.values import STRING, Tensor

_OUTPUTS = ("label", "probabilities", "scores", "prediction", "features")


class Table(NamedTuple):
    """`sample` is some rows as the estimator takes them. `cells` has each whole column, unless all are numbers.

    `columns` is empty if they have no names.
    """

    sample: Any
    cells: Sequence[Tensor]
    columns: Sequence[StoredColumn]


def read_inputs(writer: Writer, estimator: Any, table: Table) -> tuple[dict[Matrix, list[int]], Features]:
    """Numbers alone are one matrix. With text or dates, each column is an input. Also gives each input's columns."""
    first = steps_of(estimator)[0].estimator
    count = int(np.prod(np.shape(table.sample)[1:]))
    used = list(range(count))
    if table.columns and is_a(first, "sklearn", "ColumnTransformer"):
        used = sorted({place for _, _, places, _ in composition.branches(first) for place in places})
    coded = {place for place, column in enumerate(table.columns) if column.categories is not None}
    dates = {place for place in used if table.columns and place not in coded and _is_date(table, place)}
    texts = {place for place in used if table.cells and place not in coded | dates and _is_text(table, place)}
    texts |= empty_texts(estimator, table) & (set(used) - coded)
    has_categories = is_a(first, "catboost", "CatBoost") and first.get_cat_feature_indices()
    is_narrow = rounds_its_input(first) and not has_categories
    columns, inputs = dict[int, Column](), dict[Matrix, list[int]]()
    if not texts and not dates:
        sample = table.sample.iloc[:, used] if hasattr(table.sample, "iloc") else table.sample
        matrix = Matrix(writer, "X", FLOAT32 if is_narrow else float_type(sample), len(used))
        inputs[matrix] = used
        columns = {place: Column(matrix, number, is_coded=place in coded) for number, place in enumerate(used)}
    gaps = known_gaps(estimator) if texts else {}
    for place in used if texts or dates else ():
        name = table.columns[place].name if table.columns else f"x{place}"
        dtype = STRING if place in texts else FLOAT32 if table.cells[place].dtype == FLOAT32 else FLOAT64
        matrix = Matrix(writer, writer.fresh("input") if name in _OUTPUTS or not name else name, dtype, 1)
        inputs[matrix] = [place]
        gap = gap_in(table.cells[place], gaps.get(name, np.nan)) if place in texts else np.nan
        columns[place] = Column(matrix, 0, gap, place in coded, DATE if place in dates else None)
    # No step reads the other columns.
    return inputs, Features([columns.get(place, columns[used[0]]) for place in range(count)], table.sample)


def empty_texts(estimator: Any, table: Table) -> set[int]:
    """The columns in which the table has only gaps, and which the estimator knows as text."""
    empty = [place for place, cells in enumerate(table.cells) if table.columns and all(map(is_gap, cells))]
    texts = known_kinds(estimator)[0] if empty else ()
    return {place for place in empty if table.columns[place].name in texts}


def stored(table: Table, features: Features, places: Sequence[int]) -> list[StoredColumn]:
    return [replace(table.columns[place], is_date=features.columns[place].is_time) for place in places]


def with_dates(table: Table, places: Sequence[int] | None) -> Table:
    """For an input of text that a step parses."""
    if places is None or not table.columns:
        raise ModelError("Cannot convert a function that parses dates, unless they are a named column as it is.")
    columns = [replace(column, is_date=True) if n in places else column for n, column in enumerate(table.columns)]
    return table._replace(columns=columns)


def _is_date(table: Table, place: int) -> bool:
    if table.columns[place].is_date:
        return True
    cells = table.cells[place] if table.cells else np.zeros(0)
    if cells.dtype.kind != "O":
        return cells.dtype.kind == "M"
    first = next((cell for cell in cells if not is_gap(cell)), None)
    return isinstance(first, datetime.date)


def _is_text(table: Table, place: int) -> bool:
    cells = table.cells[place]
    if holds_text(cells):
        return True
    others = (cell for cell in cells.tolist() if not is_gap(cell)) if cells.dtype.kind == "O" else ()
    if cells.dtype.kind in "mMcS" or not all(hasattr(cell, "__float__") for cell in others):
        name = table.columns[place].name if table.columns else place
        raise FeedError(
            f"The column {quoted(name)} holds neither numbers, text nor dates, which are all that a file takes."
        )
    return False
