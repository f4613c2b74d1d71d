"""Feeds, a data frame or a data file, as a model's feeds and the columns that name its rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxloom.errors import FeedError, quoted
from onnxloom.graph.model import Model, ValueInfo
from onnxloom.values import STRING, TensorType, Value

if TYPE_CHECKING:
    from onnxloom.tables.columns.rows import Rows

# For each column that was set aside, its cell in each row.
Kept = Mapping[str, Sequence[Any]]
_ANY_COLUMNS = (ValueInfo("", TensorType(STRING, (None, None))),)
_BATCH_ROWS = 1 << 16


class ColumnOptions(NamedTuple):
    """As in `score`."""

    keep: str | Iterable[object] | None = ()
    columns: str | Iterable[object] | None = None


class Fed(NamedTuple):
    feeds: Mapping[str, Value]
    kept: Kept
    # For each input that a table fed, the names of its columns.
    names: Mapping[str, Sequence[str]] = {}


def is_frame(data: object) -> bool:
    return hasattr(data, "columns") and not isinstance(data, Mapping)


def fed(model: Model, data: Any, columns: ColumnOptions) -> Fed:
    if isinstance(data, Fed):
        return data
    if not is_frame(data):
        if not isinstance(data, Mapping):
            raise FeedError(
                f"Feeds are a dict from input names to values, or a data frame; not a {type(data).__name__}."
            )
        if columns.keep or columns.columns is not None:
            raise FeedError("`keep` and `columns` name the columns of a data frame, and these feeds are a dict.")
        return Fed(data, {})
    from onnxloom.tables.feeds import required_inputs, table_feeds

    keep = [columns.keep] if isinstance(columns.keep, str) else list(() if columns.keep is None else columns.keep)
    names: dict[str, Sequence[str]] = {}
    look_at = partial(_note_names, names)
    feeds = table_feeds(required_inputs(model), data, keep=keep, columns=columns.columns, look_at=look_at)
    return Fed(feeds, _cells(frame_rows(data, keep)) if keep else {}, names)


def read_fed(model: Model, path: str, columns: ColumnOptions, *, with_kept: bool, **csv_options: Any) -> Fed:
    """A file of any kind that `run` reads."""
    from onnxloom.tables.feeds import required_inputs
    from onnxloom.tables.read import read_feeds

    graph = model.graph
    defaults = [name for name in graph.input_names if name in graph.initializers]
    names: dict[str, Sequence[str]] = {}
    options = columns._asdict() | csv_options
    feeds = read_feeds(required_inputs(model), path, optional=defaults, look_at=partial(_note_names, names), **options)
    return Fed(feeds, _cells(file_rows(path, columns.keep, **csv_options)) if columns.keep and with_kept else {}, names)


def with_index(kept: Kept, frame: Any) -> Kept:
    """The `kept` columns of `frame`, and its index if the rows go by that."""
    from onnxloom.tables.reading.frames import frame_of

    table = frame_of(frame)
    ids = table.ids(map(table.names.index, kept))
    return {name: kept[name] if name in kept else cells.to_pylist() for name, cells in ids.items()}


def _note_names(names: dict[str, Sequence[str]], rows: Rows) -> None:
    names |= {info.name: [rows.binding.names[at] for at in positions] for info, positions in rows.binding.inputs}


def frame_rows(frame: Any, columns: Iterable[object] | None = None) -> list[Rows]:
    """The columns named, or all, whatever they hold."""
    from onnxloom.tables.columns.matching import Request
    from onnxloom.tables.reading.frames import frame_of

    return [frame_of(frame).rows(Request.of(_ANY_COLUMNS, (), columns))]


def file_rows(path: Any, columns: str | Iterable[object] | None = None, **csv_options: Any) -> list[Rows]:
    """As `frame_rows`, of a CSV or Parquet file."""
    from onnxloom.tables.columns.matching import Request
    from onnxloom.tables.reading.csv_layout import CsvOptions
    from onnxloom.tables.reading.sources import open_tables, table_paths

    files = open_tables(table_paths(path), Request.of(_ANY_COLUMNS, (), columns), CsvOptions(**csv_options))
    if not (runs := [rows for file in files for rows in file.batches(_BATCH_ROWS)]):
        raise FeedError(f"{quoted(path)} holds no rows.")
    return runs


def kept_cells(kept: Kept, row: int) -> tuple[str, ...]:
    return tuple("" if row >= len(cells) or cells[row] is None else str(cells[row]) for cells in kept.values())


def _cells(runs: Sequence[Rows]) -> Kept:
    binding = runs[0].binding
    return {
        binding.names[position]: [cell for rows in runs for cell in rows.columns[rows.binding.fed[at]].to_pylist()]
        for at, position in enumerate(binding.fed)
    }
