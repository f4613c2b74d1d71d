"""Writes a result as it is computed. A file appears whole or not at all."""

import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from onnxloom.errors import FeedError, OnnxLoomError, listed, quoted
from onnxloom.files import copy_permissions, replacing
from onnxloom.tables.reading.csv_file import codec_of, uncompressed_suffix
from onnxloom.tables.reading.sources import is_parquet
from onnxloom.tables.writing.csv_text import CsvStyle

_SEPARATORS = {".csv": ",", ".txt": ",", ".tsv": "\t"}
_ROW_GROUP_BYTES = 8 << 20
_PART = re.compile(r"scores-\d{6,}\.parquet")


@dataclass(frozen=True)
class Destination:
    """A file, a folder of Parquet parts, or with no path, standard output.

    `rejects` is for the rows that fail. If their share is above `max_rejected`, the job has failed.
    """

    path: Path | None = None
    escape_formulas: bool = True
    rejects: Path | None = None
    max_rejected: float = 0.5

    @property
    def folder(self) -> Path | None:
        return self.path if self.path and (self.path.is_dir() or not self.path.suffix) else None


class CsvSink:
    def __init__(self, stream: BinaryIO, style: CsvStyle) -> None:
        self._stream, self._style = stream, style
        self._names: list[str] | None = None

    def encode(self, table: pa.Table) -> tuple[list[str], pa.Buffer]:
        """The part of writing that any thread may do, in any order."""
        return table.column_names, self._style.lines(table)

    def write(self, encoded: tuple[list[str], pa.Buffer]) -> None:
        names, lines = encoded
        if self._names is None:
            self._names = names
            self._stream.write(self._style.header(names))
        _check_same_width(self._names, names)
        self._stream.write(lines)


class ParquetSink:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._writer: pq.ParquetWriter | None = None
        self._pending: list[pa.Table] = []
        self._pending_bytes = 0

    def encode(self, table: pa.Table) -> pa.Table:
        return table

    def write(self, table: pa.Table) -> None:
        if self._writer is None:
            # A dictionary does not pay for scores, which seldom repeat.
            repeating = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
            self._writer = pq.ParquetWriter(self._stream, table.schema, use_dictionary=repeating)
        self._pending.append(_conformed(table, self._writer.schema))
        self._pending_bytes += table.nbytes
        if self._pending_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        if self._writer is not None:
            with self._writer:
                self._flush()

    def _flush(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        if self._writer is not None and pending:
            self._writer.write_table(pa.concat_tables(pending))


@contextmanager
def open_sink(destination: Destination) -> Iterator[CsvSink | ParquetSink]:
    path = destination.path
    if path is None:
        yield CsvSink(sys.stdout.buffer, CsvStyle(",", destination.escape_formulas, sys.stdout.isatty()))
        sys.stdout.buffer.flush()
    elif path.is_dir():
        with replacing_parts(path) as folder, open_sink(Destination(part_path(folder, 0))) as part:
            yield part
    elif is_parquet(path):
        with replacing(path) as temporary, temporary.open("wb") as file, closing(ParquetSink(file)) as sink:
            yield sink
    elif separator := _SEPARATORS.get(uncompressed_suffix(path)):
        with replacing(path) as temporary, pa.output_stream(temporary, codec_of(path)) as stream:
            yield CsvSink(stream, CsvStyle(separator, destination.escape_formulas))
    else:
        raise OnnxLoomError(
            f"Cannot tell what to write to {quoted(path)}. End it in .csv, .tsv, .parquet, .npy or .npz."
        )


def part_path(folder: Path, number: int) -> Path:
    return folder / f"scores-{number:06}.parquet"


@contextmanager
def replacing_parts(path: Path) -> Iterator[Path]:
    """A temporary folder that takes the place of `path` when the block succeeds. Only a result is ever replaced."""
    target = path.resolve()
    fresh, earlier = (target.with_name(f".{target.name}.{secrets.token_hex(4)}.{end}") for end in ("tmp", "old"))
    try:
        if target.exists() and not all(_PART.fullmatch(entry.name) for entry in target.iterdir()):
            raise OnnxLoomError(f"The folder {quoted(path)} holds other files than a result. Name a new folder.")
        fresh.mkdir(0o700 if target.exists() else 0o777)
        try:
            yield fresh
            # A worker that was killed leaves its temporary file.
            for leftover in fresh.glob(".*"):
                leftover.unlink(missing_ok=True)
            if target.exists():
                _copy_folder_permissions(target, fresh)
                target.rename(earlier)
            fresh.rename(target)
        finally:
            if earlier.exists() and not target.exists():
                earlier.rename(target)
            for folder in (fresh, earlier):
                shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise OnnxLoomError(f"Cannot write {quoted(path)}: {error.strerror or error}.") from None


def _copy_folder_permissions(earlier: Path, fresh: Path) -> None:
    """The parts are one result, however many there are, so all follow the first of the earlier ones."""
    if first := min(earlier.iterdir(), default=None):
        for part in fresh.iterdir():
            copy_permissions(first, part)
    copy_permissions(earlier, fresh)


def _check_same_width(first: list[str], later: list[str]) -> None:
    if len(first) != len(later):
        raise FeedError(f"The result starts with the columns {listed(first)}, and goes on with {listed(later)}.")


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The files of a glob may spell or type a kept column differently."""
    if table.schema == schema:
        return table
    _check_same_width(schema.names, table.column_names)
    columns = []
    for column, field in zip(table.columns, schema, strict=True):
        try:
            columns.append(column.cast(field.type))
        except pa.ArrowException:
            kinds = f"{field.type} in the first file and {column.type} in a later one"
            raise FeedError(f"The column {quoted(field.name)} is {kinds}.") from None
    return pa.table(columns, schema=schema)
