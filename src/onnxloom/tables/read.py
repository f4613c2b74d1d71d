"""A data file as a model's feeds."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxloom.errors import FeedError, quoted
from onnxloom.graph.model import ValueInfo
from onnxloom.tables.columns.cells import is_text, plain
from onnxloom.tables.columns.matching import ColumnNames, Request
from onnxloom.tables.columns.refused import check_cells
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.reading.arrays import holds_arrays, read_arrays, read_arrays_in_parts
from onnxloom.tables.reading.csv_layout import CsvOptions
from onnxloom.tables.reading.sources import DataPath, open_tables, table_paths
from onnxloom.values import DType, Tensor, Value

_BATCH_ROWS = 1 << 16


def array_path(data: DataPath | Sequence[DataPath]) -> Path | None:
    """The one .npy, .npz or test_data_set folder that `data` names; None for tables."""
    paths = [data] if isinstance(data, str | os.PathLike) else data
    return Path(paths[0]) if len(paths) == 1 and holds_arrays(Path(paths[0])) else None


def read_feeds(
    inputs: Iterable[ValueInfo],
    path: DataPath | Sequence[DataPath],
    *,
    keep: ColumnNames | None = (),
    columns: ColumnNames | None = None,
    optional: Collection[str] = (),
    look_at: Callable[[Rows], None] | None = None,
    **csv_options: Any,
) -> dict[str, Value]:
    """Reads CSV or Parquet (a file, folder or glob), .npy, .npz or a test_data_set folder. Raises FeedError.

    `optional` names the inputs that have defaults, which a file of arrays may override. `look_at` is shown each run
    of a table's rows, once it has been cast. `csv_options` are the fields of `CsvOptions`.
    """
    if arrays := array_path(path):
        if keep or columns:
            raise FeedError(f"{quoted(arrays)} holds arrays, so it has no columns for --keep or --columns to name.")
        infos = list(inputs)
        feeds = read_arrays(infos, arrays, optional)
        for info in infos:
            check_cells(info, feeds[info.name])
        return feeds
    request = Request.of(inputs, keep, columns)
    return _feeds(all_rows(request, path, CsvOptions(**csv_options)), look_at)


def read_labelled(
    inputs: Iterable[ValueInfo],
    path: DataPath | Sequence[DataPath],
    targets: Sequence[str],
    *,
    part_bytes: float = math.inf,
    dtypes: Sequence[DType] | None = None,
    keep: ColumnNames | None = (),
    columns: ColumnNames | None = None,
    look_at: Callable[[Rows], None] | None = None,
    **csv_options: Any,
) -> Iterator[tuple[dict[str, Value], list[Tensor]]]:
    """The feeds and the targets of a table or of a .npz file, in parts of about `part_bytes`.

    A target has its type in `dtypes`, or is int64 or float64 if every cell of the part is such a number, or else text.
    """
    if arrays := array_path(path):
        for feeds in read_arrays_in_parts(list(inputs), arrays, targets, part_bytes):
            if missing := [name for name in targets if name not in feeds]:
                raise FeedError(f"{quoted(arrays)} holds no array named {quoted(missing[0])} for the target.")
            values = [feeds.pop(name) for name in targets]
            yield feeds, values
        return
    request = Request.of(inputs, keep, columns)
    request = replace(request, targets=tuple(targets))
    for runs, parts in _in_parts(request, path, CsvOptions(**csv_options), part_bytes):
        if look_at:
            for rows in runs:
                look_at(rows)
        feeds = {name: _joined(name, [part[name] for part in parts]) for name in parts[0]}
        yield feeds, [_target(runs, number, dtypes[number] if dtypes else None) for number in range(len(targets))]


def _in_parts(
    request: Request, path: DataPath | Sequence[DataPath], options: CsvOptions, part_bytes: float
) -> Iterator[tuple[list[Rows], list[dict[str, Value]]]]:
    """Runs of rows with the feeds of each. Only a table with no rows gives an empty one."""
    runs: list[Rows] = []
    feeds: list[dict[str, Value]] = []
    size = 0
    for file in open_tables(table_paths(path), request, options):
        for rows in file.batches(_BATCH_ROWS):
            if runs and not len(rows):
                continue
            if runs and not len(runs[0]):
                runs, feeds = [], []
            if size >= part_bytes:
                yield runs, feeds
                runs, feeds, size = [], [], 0
            runs.append(rows)
            feeds.append(rows.feeds())
            size += sum(np.asarray(value).nbytes for value in feeds[-1].values())
    yield runs, feeds


def all_rows(request: Request, path: DataPath | Sequence[DataPath], options: CsvOptions) -> list[Rows]:
    runs = [rows for file in open_tables(table_paths(path), request, options) for rows in file.batches(_BATCH_ROWS)]
    return [rows for rows in runs if len(rows)] or runs[:1]


def _feeds(runs: Sequence[Rows], look_at: Callable[[Rows], None] | None) -> dict[str, Value]:
    parts = [rows.feeds() for rows in runs]
    if look_at:
        for rows in runs:
            look_at(rows)
    return {name: _joined(name, [part[name] for part in parts]) for name in parts[0]}


def _joined(name: str, values: list[Value]) -> Value:
    if isinstance(values[0], list):
        return [row for value in values for row in value]
    if len({value.shape[1:] for value in values}) > 1:
        raise FeedError(f"The rows for the input {quoted(name)} are not all of one length.")
    return np.concatenate(values)


def _target(runs: Sequence[Rows], number: int, wanted: DType | None) -> Tensor:
    def cast(dtype: type | DType) -> Tensor:
        return np.concatenate([rows.cast(rows.binding.kept[number], np.dtype(dtype)) for rows in runs])

    cells = [plain(rows.cells(rows.binding.kept[number])) for rows in runs]
    for rows, column in zip(runs, cells, strict=True):
        if (row := pc.index(column.is_null(nan_is_null=True), True).as_py()) >= 0:
            name = rows.binding.names[rows.binding.kept[number]]
            raise FeedError(f"In {rows.where(row)}, column {quoted(name)}: the target is empty.")
    if wanted is not None:
        return cast(wanted)
    texts = [column for column in cells if is_text(column.type)]
    if not texts:
        whole = all(pa.types.is_integer(column.type) or pa.types.is_boolean(column.type) for column in cells)
        return cast(np.int64 if whole else np.float64)
    # Codes such as 007 are labels, not numbers.
    if not any(pc.match_substring_regex(column, r"^\s*0\d").true_count for column in texts):
        whole = all(pc.match_substring_regex(column, r"^\s*[-+]?\d+\s*$").false_count == 0 for column in texts)
        try:
            numbers = cast(np.int64 if whole else np.float64)
            if not np.isnan(numbers).any():
                return numbers
        except FeedError:
            pass
    return cast(object)
