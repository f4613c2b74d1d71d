"""The table files that a path, a folder or a glob names, read one after another."""

import glob
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from onnxloom.errors import FeedError, listed, quoted
from onnxloom.tables.columns.matching import Request, width_of
from onnxloom.tables.columns.stored import stored_columns
from onnxloom.tables.reading.csv_file import CsvFile, uncompressed_suffix
from onnxloom.tables.reading.csv_layout import CsvOptions
from onnxloom.tables.reading.parquet_file import ParquetFile
from onnxloom.tables.reading.table_logs import TableLogs

DataPath: TypeAlias = str | os.PathLike[str]
TableFile: TypeAlias = CsvFile | ParquetFile

PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
_CSV_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in PARQUET_SUFFIXES


def table_paths(data: DataPath | Sequence[DataPath]) -> list[Path]:
    """The files, in the order given. Those of a glob or a folder are sorted, with `part.2` before `part.10`."""
    items = [data] if isinstance(data, str | os.PathLike) else data
    paths = [path for item in items for path in _expanded(item)]
    # A file that is named alone is read as it is. Several may be a glob that the shell has expanded.
    if len(items) > 1 or paths != list(map(Path, items)):
        paths = _current(paths, items)
    for path in paths:
        if not path.is_file():
            raise FeedError(f"{quoted(path)} is not a regular file. Save the data to a file first.")
        if not _is_table(path):
            raise FeedError(
                f"Cannot tell the format of {quoted(path)} from its name. "
                "Data is .csv, .tsv (also as .gz), .parquet, or alone a .npy, .npz or test_data_set folder."
            )
    return paths


def open_tables(
    paths: Sequence[Path], request: Request, options: CsvOptions, lenient: bool = False
) -> Iterator[TableFile]:
    """With `lenient`, a CSV row of the wrong width is one of its run's `faults`."""
    for number, path in enumerate(paths):
        file = (
            ParquetFile(path, request, options.marks) if is_parquet(path) else CsvFile(path, request, options, lenient)
        )
        only = request.inputs[0] if len(request.inputs) == 1 else None
        if number == 0 and only is not None and width_of(only) != 1 and not stored_columns(only):
            # A matrix takes its columns by order, so later files are held to the first one's.
            request = replace(request, columns=tuple(file.binding.names[position] for position in file.binding.fed))
        yield file


def _current(paths: list[Path], items: Sequence[DataPath]) -> list[Path]:
    logs = TableLogs()
    stale = {path for path in paths if is_parquet(path) and not logs.is_current(path)}
    if stale.issuperset(paths):
        raise FeedError(f"By the table's log, no file of {listed(items)} is part of it.")
    if named := [item for item in items if Path(item) in stale]:
        warnings.warn(f"Left out what the table's log does not list as part of it: {listed(named)}.", stacklevel=1)
    return [path for path in paths if path not in stale]


def _is_table(path: Path) -> bool:
    return is_parquet(path) or uncompressed_suffix(path) in _CSV_SUFFIXES


def _expanded(item: DataPath) -> list[Path]:
    path = Path(item)
    if path.is_dir():
        # Spark and Dask keep their notes and unfinished parts under names that start with a dot or an underscore.
        visible = [p for p in path.rglob("*") if not any(part[0] in "._" for part in p.relative_to(path).parts)]
        found = [p for p in visible if is_parquet(p) and p.is_file()] or [p for p in visible if _is_table(p)]
        if not found:
            raise FeedError(f"The folder {quoted(item)} holds no Parquet or CSV file, and no input_0.pb.")
    elif path.exists():
        return [path]
    else:
        found = [Path(name) for name in glob.glob(os.fspath(item), recursive=True)]  # noqa: PTH207
        matches = [match for match in found if match.exists() and not _is_bookkeeping(match, path)]
        found = [file for match in matches for file in _expanded(match)]
        if not found:
            raise FeedError(f"No file {'matches' if glob.has_magic(os.fspath(item)) else 'is named'} {quoted(item)}.")
    return sorted(set(found), key=_natural_order)


def _is_bookkeeping(match: Path, pattern: Path) -> bool:
    """Whether a wildcard has found Spark's notes, or its unfinished parts under `_temporary`."""
    parts = match.parent.parts if _is_table(match) else match.parts
    return any(part.startswith("_") and "=" not in part and part not in pattern.parts for part in parts)


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", str(path)))], str(path)
