"""Streams a CSV file through Arrow's readers. Whatever is not a plain number arrives as text."""

import codecs
import csv
import io
import string
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from onnxloom.errors import FeedError, printable, quoted
from onnxloom.tables.columns.matching import Binding, Request, bind
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.reading.csv_layout import CsvOptions, find_layout
from onnxloom.tables.reading.csv_plain import convert_options, plain_blocks
from onnxloom.values import STRING, TensorType, is_float

_SAMPLE_CHARACTERS = 1 << 16
_FEWEST_SAMPLE_LINES = 20
# Arrow reads up to 32 blocks ahead, so small blocks keep memory flat. A row must fit in one.
_BLOCK_BYTES = 1 << 20
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def codec_of(path: Path) -> str | None:
    return _CODECS.get(path.suffix.lower())


def uncompressed_suffix(path: Path) -> str:
    return (path.with_suffix("") if codec_of(path) else path).suffix.lower()


class CsvFile:
    """`done` is the share of the file that has been read."""

    def __init__(self, path: Path, request: Request, options: CsvOptions) -> None:
        self.done = 0.0
        self._path, self._label, self._options = path, quoted(path), options
        self._encoding = codecs.lookup(options.encoding).name.removesuffix("-sig")
        with self._text() as text:
            lines = text.readlines(_SAMPLE_CHARACTERS)
            lines += islice(text, max(_FEWEST_SAMPLE_LINES - len(lines), 0))
        if lines and "\0" in lines[0]:
            raise self._encoding_error()
        layout = find_layout(lines, request.header_names, options)
        if layout is None:
            raise FeedError(f"{self._label} is empty.")
        self._layout, self._block_bytes = layout, max(_BLOCK_BYTES, 16 * max(map(len, lines)))
        self._head = "".join(lines[: layout.skipped_lines])
        try:
            self.binding = bind(request, layout.names, spare=layout.empty_columns)
        except FeedError as error:
            note = "" if layout.has_header else " has no header, so its columns go by number"
            raise FeedError(f"{self._label}{note}: {error}") from None
        numeric = [p for info, ps in self.binding.inputs if getattr(info.type, "dtype", None) != STRING for p in ps]
        self._decimal = options.decimal or layout.decimal_mark(numeric)

    def batches(self, size: int) -> Iterator[Rows]:
        """Runs of about `size` rows; always one at least."""
        pending, count, first = list[pa.RecordBatch](), 0, 0
        for block in filter(len, map(_without_blank_rows, self._blocks())):
            if count >= size or (count and block.schema != pending[0].schema):
                yield self._rows(pending, first)
                pending, count, first = [], 0, first + count
            pending.append(block)
            count += len(block)
        if count or not first:
            yield self._rows(pending, first)

    def _rows(self, blocks: list[pa.RecordBatch], first: int) -> Rows:
        columns = {p: self._column([block.column(p) for block in blocks]) for p in self.binding.used}
        return Rows(self.binding, columns, self._place, first, self._decimal)

    def _column(self, parts: list[pa.Array]) -> pa.ChunkedArray:
        if parts and parts[0].type != pa.string():
            return pa.chunked_array(parts)
        column = pa.chunked_array(parts, pa.string())
        # Arrow checks UTF-8 cell by cell, which is a third of its time. Most columns are ASCII throughout.
        if not all(bytes(part.buffers()[2] or b"").isascii() for part in parts):
            try:
                column.validate(full=True)
            except pa.ArrowInvalid:
                raise self._encoding_error() from None
        return pc.ascii_ltrim(column, " ") if self._layout.padded else column

    def _blocks(self) -> Iterator[pa.RecordBatch]:
        layout = self._layout
        # Arrow refuses a file that ends with its header.
        if not layout.sample and next(self._records(), None) is None:
            return
        if self._encoding != "utf-8" or codec_of(self._path):
            yield from self._text_blocks(0, layout.skipped_lines)
            return
        floats = _float_columns(self.binding)
        types = {str(p): pa.float64() if p in floats else pa.string() for p in range(len(layout.names))}
        with self._bytes() as (file, _):
            has_mark = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
            file.seek(len(self._head.encode("utf-8-sig" if has_mark else "utf-8")))
            for block in plain_blocks(file, types, layout.separator, self._decimal, self._block_bytes):
                self.done = file.tell() / file.size()
                yield block
            if (start := file.tell()) < file.size():
                yield from self._text_blocks(start, 0)

    def _text_blocks(self, start: int, skipped_lines: int) -> Iterator[pa.RecordBatch]:
        layout, last_cell = self._layout, b""
        names, blanks = [str(position) for position in range(len(layout.names))], f" \t\x1a{layout.separator}"
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=self._block_bytes,
            skip_rows=skipped_lines,
            column_names=names,
            encoding=self._encoding,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=True,
            invalid_row_handler=lambda row: "error" if row.text.strip(blanks) else "skip",
        )
        converting = convert_options(dict.fromkeys(names, pa.string()))
        with self._bytes() as (raw, stream):
            raw.seek(start)
            try:
                for block in pyarrow.csv.open_csv(stream, reading, parsing, converting):
                    self.done = raw.tell() / raw.size()
                    if len(block):
                        last_cell = block.columns[-1].view(pa.binary())[-1].as_py() or b""
                        yield block
            except pa.ArrowInvalid as error:
                self._check_rows()
                raise FeedError(f"Cannot read {self._label}: {printable(str(error))[:300]}.") from None
        # Arrow lets a quote that never closes swallow the rest of the file.
        if b"\n" in last_cell or b"\r" in last_cell:
            self._check_rows()

    @contextmanager
    def _bytes(self) -> Iterator[tuple[pa.NativeFile, pa.NativeFile]]:
        try:
            with pa.OSFile(str(self._path)) as raw:
                yield raw, pa.input_stream(raw, compression=codec_of(self._path))
        except UnicodeError:
            raise self._encoding_error() from None
        except OSError as error:
            raise FeedError(f"Cannot read {self._label}: {printable(str(error))}.") from None

    @contextmanager
    def _text(self) -> Iterator[TextIO]:
        encoding = "utf-8-sig" if self._encoding == "utf-8" else self._encoding
        with self._bytes() as (_, stream):
            yield io.TextIOWrapper(stream, encoding, newline="")

    def _encoding_error(self) -> FeedError:
        return FeedError(
            f"{self._label} is not {self._options.encoding} text. Name its encoding with --encoding: "
            "spreadsheets often save cp1252, or utf-16 as 'Unicode text'."
        )

    def _records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each row of data with its line. Arrow counts no lines, so a message reads the file again for them."""
        with self._text() as text:
            skipped = self._layout.skipped_lines
            reader = csv.reader(islice(text, skipped, None), delimiter=self._layout.separator, strict=strict)
            line = skipped + 1
            try:
                for cells in reader:
                    if any(cell.strip(string.whitespace) for cell in cells) or (
                        len(cells) == len(self._layout.names) == 1
                    ):
                        yield line, cells
                    line = skipped + reader.line_num + 1
            except csv.Error:
                if strict:
                    raise FeedError(f"In {self._label}, line {line}: a quoted cell is not closed properly.") from None

    def _check_rows(self) -> None:
        width = len(self._layout.names)
        for line, cells in self._records(strict=True):
            if len(cells) != width:
                raise FeedError(
                    f"In {self._label}, line {line}: {len(cells)} cell{'s' * (len(cells) != 1)} where the table has "
                    f"{width} column{'s' * (width != 1)}: {quoted(self._layout.separator.join(cells))}."
                )

    def _place(self, row: int) -> str:
        line, _ = next(islice(self._records(), row, None), (None, None))
        return f"{self._label}, row {row + 1}" + (f" (line {line})" if line else "")


def _float_columns(binding: Binding) -> set[int]:
    """Those whose text is wanted for nothing else."""
    others = set(binding.kept)
    for info, positions in binding.inputs:
        dtype = info.type.dtype if isinstance(info.type, TensorType) else None
        others.update(() if dtype is not None and is_float(dtype) else positions)
    return set(binding.fed) - others


def _without_blank_rows(block: pa.RecordBatch) -> pa.RecordBatch:
    """In a table of one column, a row that is not an empty line is an empty cell, and stays."""
    if block.num_columns == 1:
        return block
    blank = None
    for column in block.columns:
        empty = pc.ascii_is_space(column).fill_null(True) if column.type == pa.string() else column.is_null()
        blank = empty if blank is None else pc.and_(blank, empty)
        if not blank.true_count:
            return block
    return block.filter(pc.invert(blank))
