"""A shipped model's `score`: records to feeds, and outputs to records. `shipping/js/records.js` is its twin."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxloom.errors import FeedError, RunError, listed, quoted
from onnxloom.executable.cells import NO_GAPS, NO_INFINITY, BadCellError, as_number, as_seconds, as_text, fitted, is_gap
from onnxloom.executable.layout import Column, Layout, TableInput, TableOutput
from onnxloom.executable.record_columns import keys_by_input
from onnxloom.executable.record_keys import Records
from onnxloom.values import STRING, DType, Tensor, Value

_BATCH_ROWS = 1000
_MOST_SHOWN = 5


def scored(layout: Layout, records: Any, run: Callable[[dict[str, Value]], list[Value]]) -> list[dict[str, Any]]:
    if layout["refusal"]:
        raise FeedError(layout["refusal"])
    if not isinstance(records, list | tuple) or not all(isinstance(record, Mapping) for record in records):
        raise FeedError("`score` takes a dict, or a list of dicts. From a data frame, pass its rows as dicts.")
    if not records:
        return []
    pairs = zip(layout["inputs"], keys_by_input(layout["inputs"], records), strict=True)
    feeds = {info["name"]: _feed(info, keys, records) for info, keys in pairs}
    size = layout["fixed_rows"] or min(len(records), _BATCH_ROWS)
    results: list[dict[str, Any]] = []
    for start in range(0, len(records), size):
        rows = np.arange(start, min(start + size, len(records)))
        # Repeats fill up the last batch of a model that takes only one size.
        fed = np.resize(rows, layout["fixed_rows"] or len(rows))
        outputs = run({name: feed[fed] for name, feed in feeds.items()})
        results += _result_records(layout["outputs"], outputs, len(fed))[: len(rows)]
    return results


def _feed(info: TableInput, keys: Sequence[Any], records: Records) -> Tensor:
    dtype = STRING if info["type"] == "string" else np.dtype(info["type"])
    described = info["columns"] if len(info["columns"]) == len(keys) else [Column()] * len(keys)
    parts = [_column(column, dtype, key, records) for column, key in zip(described, keys, strict=True)]
    matrix = np.column_stack(parts)
    shape = [-1 if size is None else size for size in info["row_shape"]]
    try:
        return matrix.reshape(len(records), *shape)
    except ValueError:
        raise FeedError(f"Rows of {matrix.shape[1]} values cannot fill the input {quoted(info['name'])}.") from None


def _column(column: Column, dtype: DType, key: Any, records: Records) -> Tensor:
    """A matrix, of one column unless the cells are lists."""
    converter = _Converter(column, dtype)
    rows: list[list[Any]] = []
    for row, record in enumerate(records):
        cell = record.get(key)
        try:
            rows.append([*map(converter.element, _items(cell))])
            if len(rows[-1]) != len(rows[0]):
                raise BadCellError(f"is not a list of {len(rows[0])} values")
        except BadCellError as error:
            value = "an empty cell" if cell is None else quoted(cell)
            raise FeedError(f"In row {row} (counting from 0), column {quoted(key)}: {value} {error}.") from None
    if unseen := [*converter.unseen][:_MOST_SHOWN]:
        message = f"In column {quoted(key)}, there is a category that the model has never seen: {listed(unseen)}."
        warnings.warn(message, stacklevel=1)
    return np.array(rows, dtype)


def _items(cell: Any) -> Iterator[Any]:
    if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0:
        for item in cell:
            yield from _items(item)
    else:
        yield cell


class _Converter:
    """Converts the cells of one column, and gathers those that are no category of the model's."""

    def __init__(self, column: Column, dtype: DType) -> None:
        self._dtype, self._gap = dtype, column.get("gap", "")
        self._is_coded = "categories" in column and dtype != STRING
        categories = column.get("categories", column.get("known", []))
        self._codes = {category: code for code, category in enumerate(categories)}
        self._is_text = dtype == STRING or (self._is_coded and any(isinstance(item, str) for item in categories))
        self._as_number = as_seconds if column.get("date") else as_number
        self._is_gapless, self._is_finite = column.get("gapless", False), column.get("finite", False)
        self.unseen: dict[str | float, None] = {}

    def element(self, cell: Any) -> str | float:
        if self._is_gapless and is_gap(cell if self._is_text else self._as_number(cell)):
            raise BadCellError(NO_GAPS)
        if self._is_text and is_gap(cell):
            return self._gap if self._dtype == STRING else fitted(math.nan, self._dtype)
        value = as_text(cell) if self._is_text else self._as_number(cell)
        if self._is_finite and value in (math.inf, -math.inf):
            raise BadCellError(NO_INFINITY)
        if self._codes and value not in self._codes and self._is_new(value):
            self.unseen[value] = None
        if self._is_coded:
            value = self._codes.get(value, math.nan)
        return value if isinstance(value, str) else fitted(value, self._dtype)

    def _is_new(self, value: str | float) -> bool:
        if isinstance(value, str):
            return bool(value)
        # An encoder holds fractions as float32.
        with np.errstate(over="ignore"):
            return not is_gap(value) and float(np.float32(value)) not in self._codes


def _result_records(outputs: Sequence[TableOutput], values: Sequence[Value], count: int) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = [{} for _ in range(count)]
    for output, value in zip(outputs, values, strict=True):
        name, labels = output["name"], output["labels"]
        array = np.array([[*row.values()] for row in value]) if isinstance(value, list) else value
        # Some exporters write a label as [1, N], or squeeze the result of a single row.
        if not (array.shape[:1] == (count,) or array.shape == (1, count) or count == 1):
            raise RunError(f"The output {quoted(name)} does not give a row for each of the {count} rows fed.")
        width = array.size // count
        suffixes = labels if len(labels) == width else range(width)
        names = [name] if width == 1 and len(labels) != 1 else [f"{name}_{suffix}" for suffix in suffixes]
        if repeated := results[0].keys() & names:
            raise FeedError(f"The result would have more than one column named {listed(sorted(repeated))}.")
        for result, cells in zip(results, array.reshape(count, width).tolist(), strict=True):
            result.update(zip(names, cells, strict=True))
    return results
