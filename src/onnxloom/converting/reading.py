"""A data file as the frame that an estimator takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from onnxloom.converting.column_kinds import known_gaps, known_kinds
from onnxloom.converting.estimator import checked_steps, feature_names
from onnxloom.converting.features import holds_text
from onnxloom.converting.trees.boosters import lightgbm_categories
from onnxloom.converting.trees.libraries import is_a, is_users
from onnxloom.errors import FeedError
from onnxloom.graph.model import ValueInfo
from onnxloom.tables.columns.cells import CellError, cast_column, is_text, plain, seconds_since_1970
from onnxloom.tables.columns.matching import ColumnNames, Request
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.columns.stored import NamedInput, StoredColumn
from onnxloom.tables.read import all_rows
from onnxloom.tables.reading.csv_layout import CsvOptions
from onnxloom.values import STRING, Tensor, TensorType

_FLOAT64 = np.dtype(np.float64)
_LARGEST_WHOLE = 2**53


def read_table(estimator: Any, path: str, keep: ColumnNames | None, columns: ColumnNames | None, **options: Any) -> Any:
    """A column is text if the estimator knows it as text, or if most of its cells are no numbers.

    The file is read twice, since the reader needs to know the columns of numbers to tell their decimal mark.
    """
    if Path(path).suffix.lower() == ".npy":
        return np.load(path)
    import pandas

    def read(inputs: Sequence[ValueInfo]) -> list[Rows]:
        return all_rows(Request.of(inputs, keep, columns), path, CsvOptions(**options))

    step = checked_steps(estimator)[0].estimator
    names = feature_names(step) or ()
    # A booster knows all its categories, so a cell of another column that is no number is an error in that row.
    knows_all = bool(names) and (
        is_a(step, "lightgbm", "LGBMModel", "Booster") or is_a(step, "xgboost", "XGBModel", "Booster")
    )
    first = read([_named("table", STRING, names)])
    places = first[0].binding.inputs[0][1]
    in_file = [first[0].binding.names[place] for place in places]
    names, (texts, categories, whole_texts) = names or in_file, known_kinds(estimator)
    if knows_all and not categories and is_a(step, "lightgbm", "LGBMModel", "Booster"):
        found = _with_ordered_categories(step, first, places)
        categories = {names[number] for number in found}
        texts = {names[number] for number, values in found.items() if holds_text(np.array(values, object))}
    is_numeric = [
        name not in texts and ((knows_all and name not in categories) or _holds_numbers(first, place))
        for name, place in zip(names, places, strict=True)
    ]
    inputs = [
        _named(f"input {number}", _FLOAT64 if numeric else STRING, [name])
        for number, (name, numeric) in enumerate(zip(in_file, is_numeric, strict=True))
    ]
    # An estimator of scikit-learn that has no names was fitted on an array.
    may_have_dates = feature_names(step) or is_users(step)
    runs, frame, gaps = read(inputs), {}, known_gaps(estimator)
    for name, place, numeric in zip(names, places, is_numeric, strict=True):
        cells = _numbers(runs, place) if numeric else np.concatenate([rows.cast(place, STRING) for rows in runs])
        series = pandas.Series(cells, dtype=cells.dtype)
        if not numeric and name not in whole_texts:
            series[series == ""] = gaps.get(name, np.nan)
        if may_have_dates and not numeric and name not in texts | categories:
            series = _dates_or_text(series)
        frame[name] = series.astype("category") if name in categories else series
    if len(frame) < len(names):
        raise FeedError("Two columns of the table have the same name.")
    table = pandas.DataFrame(frame)
    return _with_truths(estimator, table) if is_a(estimator, "catboost", "CatBoost") else table


def _with_ordered_categories(lightgbm: Any, runs: Sequence[Rows], places: Sequence[int]) -> dict[int, list[Any]]:
    """LightGBM does not keep which columns had ordered categories, so they are taken to be those of text."""
    lists, declared = lightgbm_categories(lightgbm)
    if not lists:
        return {}
    columns = [number for number, place in enumerate(places) if number in declared or not _holds_numbers(runs, place)]
    if len(columns) != len(lists):
        raise FeedError(
            "LightGBM does not keep which columns had ordered categories, and the table does not show it. "
            "Call onnxloom.convert with the data frame of the fit."
        )
    return dict(zip(columns, lists, strict=True))


def _dates_or_text(series: Any) -> Any:
    import pandas

    try:
        seconds_since_1970(pa.array(series, pa.string(), from_pandas=True))
    except CellError:
        return series
    return pandas.to_datetime(series, format="ISO8601", errors="coerce")


def _with_truths(catboost: Any, table: Any) -> Any:
    """CatBoost knows a boolean category as 0 or 1. A column of True and False is one, unless it knows those words."""
    for name in table.columns[catboost.get_cat_feature_indices()]:
        words = table[name].astype(str).str.lower()
        if words.isin(["true", "false"]).all():
            tables = (table, table.assign(**{name: "neither"}))
            if np.array_equal(*(catboost.predict(each, "RawFormulaVal") for each in tables)):
                table[name] = words == "true"
    return table


def _named(name: str, dtype: Any, columns: Sequence[str]) -> NamedInput:
    return NamedInput(name, TensorType(dtype, (None, len(columns) or None)), columns=tuple(map(StoredColumn, columns)))


def _holds_numbers(runs: Sequence[Rows], place: int) -> bool:
    """A few cells that are no numbers are then errors that name their row."""
    cells = plain(runs[0].cells(place))
    if not is_text(cells.type):
        return not pa.types.is_temporal(cells.type)
    tried = cells.drop_null()[:50]

    def is_number(cell: pa.Array, decimal: str) -> bool:
        try:
            cast_column(cell, _FLOAT64, decimal)
        except CellError:
            return False
        return True

    return 2 * sum(any(is_number(tried[n : n + 1], mark) for mark in ".,") for n in range(len(tried))) >= len(tried)


def _numbers(runs: Sequence[Rows], place: int) -> Tensor:
    """In the type that pandas would give them."""
    cells = np.concatenate([rows.cast(place, _FLOAT64) for rows in runs])
    if runs[0].cells(place).type == pa.float32():
        return cells.astype(np.float32)
    is_whole = np.all((cells == np.round(cells)) & (np.abs(cells) < _LARGEST_WHOLE))
    return cells.astype(np.int64) if is_whole else cells
