"""Streams the wanted columns of a Parquet file."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from onnxloom.errors import FeedError, printable, quoted
from onnxloom.tables.columns.cells import is_list
from onnxloom.tables.columns.matching import Request, bind
from onnxloom.tables.columns.rows import Rows

_BUFFER_BYTES = 1 << 18
# Spark has microseconds only.
_SPARK_VERSION = b"org.apache.spark.version"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetFile:
    """`done` is the share of the file that has been read. Folders named `key=value` add a column of text."""

    def __init__(self, path: Path, request: Request, na: tuple[str, ...] = ()) -> None:
        self.done, self._na = 0.0, na
        self.path, self.request, self._label = path, request, quoted(path)
        # Arrow reads INT96 as nanoseconds by default, which wrap around outside the years 1677 to 2262.
        self._unit = "us"
        with self._opened(self._unit) as file:
            int96 = {column.path for column in file.schema if column.physical_type == "INT96"}
            from_spark = _SPARK_VERSION in (file.metadata.metadata or {})
            self._schema = file.schema_arrow
            self.group_sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        pairs = [part.split("=", 1) for part in path.parent.parts if "=" in part]
        self._partitions = {unquote(key): unquote(text) for key, text in pairs if key not in self._schema.names}
        names = [*self._schema.names, *self._partitions]
        index = (self._schema.pandas_metadata or {}).get("index_columns", [])
        spare = [position for position, name in enumerate(names) if name in index or name in self._partitions]
        lists = [position for position, field in enumerate(self._schema) if is_list(field.type)]
        try:
            self.binding = bind(request, names, lists, spare)
        except FeedError as error:
            raise FeedError(f"{self._label}: {error}") from None
        kept = [names[position] for position in self.binding.kept if names[position] in int96]
        if kept and not from_spark and self._needs_nanoseconds(kept):
            self._unit = "ns"

    def _needs_nanoseconds(self, names: list[str]) -> bool:
        """Whether these INT96 columns have digits below a microsecond, as Hive's and Impala's may, and all fit."""
        has_digits, fits = False, True
        with self._opened("us") as coarse, self._opened("ns") as fine:
            for pair in zip(coarse.iter_batches(columns=names), fine.iter_batches(columns=names), strict=True):
                micros, nanos = (
                    np.stack([column.cast(pa.int64()).fill_null(0) for column in batch.columns]) for batch in pair
                )
                # Both sides wrap around alike.
                has_digits = has_digits or bool((micros * 1000 != nanos).any())
                fits = fits and bool((nanos // 1000 == micros).all())
        if has_digits and not fits:
            reason = "no type holds both their nanoseconds and their years"
            warnings.warn(f"The timestamps of {self._label} are cut to microseconds, since {reason}.", stacklevel=1)
        return has_digits and fits

    def batches(self, size: int, groups: Sequence[int] | None = None) -> Iterator[Rows]:
        """Runs of up to `size` rows, from consecutive row `groups` or from all; always one at least."""
        stored = [self.binding.names[position] for position in self.binding.used if position < len(self._schema)]
        first = start = sum(self.group_sizes[: groups[0]]) if groups else 0
        with self._opened(self._unit) as file:
            for group in range(len(self.group_sizes)) if groups is None else groups:
                for batch in file.iter_batches(size, [group], stored, use_threads=False):
                    self.done = (first + len(batch)) / sum(self.group_sizes)
                    yield self._rows(batch, first)
                    first += len(batch)
        if first == start:
            yield self._rows(self._schema.empty_table(), first)

    def _rows(self, batch: pa.RecordBatch | pa.Table, first: int) -> Rows:
        def column(name: str) -> pa.Array:
            if name not in self._partitions:
                return batch.column(name)
            text = self._partitions[name]
            return pa.repeat(pa.scalar(None if text == _NULL_PARTITION else text, pa.string()), len(batch))

        columns = {position: column(self.binding.names[position]) for position in self.binding.used}
        return Rows(
            self.binding, columns, lambda row: f"{self._label}, row {row + 1}", first, na=self._na, file=str(self.path)
        )

    @contextmanager
    def _opened(self, int96_unit: str) -> Iterator[pq.ParquetFile]:
        try:
            # Buffered reads hold a page of each column, not a whole row group.
            with (
                pa.OSFile(str(self.path)) as raw,
                pq.ParquetFile(
                    raw, pre_buffer=False, buffer_size=_BUFFER_BYTES, coerce_int96_timestamp_unit=int96_unit
                ) as file,
            ):
                yield file
        except (pa.ArrowException, OSError) as error:
            raise FeedError(f"Cannot read {self._label} as Parquet: {printable(str(error)).rstrip('.')}.") from None
