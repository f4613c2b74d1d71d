"""Streams a CSV file through Arrow's parser. Whatever is not a plain number arrives as text."""

import codecs
import csv
import io
import string
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc

from onnxloom.errors import FeedError, listed, printable, quoted
from onnxloom.reports import counted
from onnxloom.tables.columns.matching import Binding, Request, bind
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.reading.csv_blocks import BlockParser, MalformedError, wrong_width
from onnxloom.tables.reading.csv_layout import CsvOptions, find_layout
from onnxloom.tables.reading.totals import Totals
from onnxloom.values import STRING, TensorType, is_float

_SAMPLE_CHARACTERS = 1 << 16
_FEWEST_SAMPLE_LINES = 20
# Small blocks keep memory flat. A row must fit in one.
_BLOCK_BYTES = 1 << 20
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def codec_of(path: Path) -> str | None:
    return _CODECS.get(path.suffix.lower())


def uncompressed_suffix(path: Path) -> str:
    return (path.with_suffix("") if codec_of(path) else path).suffix.lower()


class CsvFile:
    """`done` is the share of the file that has been read. With `lenient`, a row of another width is no error here."""

    def __init__(self, path: Path, request: Request, options: CsvOptions, lenient: bool = False) -> None:
        self.done, self._lenient = 0.0, lenient
        self._path, self._label, self._options = path, quoted(path), options
        self._encoding = codecs.lookup(options.encoding).name.removesuffix("-sig")
        with self._text() as text:
            lines = text.readlines(_SAMPLE_CHARACTERS)
            lines += islice(text, max(_FEWEST_SAMPLE_LINES - len(lines), 0))
        lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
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
        numeric = [p for p in numeric if p not in self.binding.dated]
        self._numeric = [p for p in numeric if p not in self.binding.coded or not self.binding.coded[p].is_text]
        self._decimal = options.decimal or layout.decimal_mark(self._numeric)

    def batches(self, size: int) -> Iterator[Rows]:
        """Runs of about `size` rows; always one at least."""
        self._warn_of_guesses()
        pending, count, first = list[pa.RecordBatch](), 0, 0
        totals = Totals(self._numeric, self._decimal)
        for block in self._blocks():
            if count >= size or (count and block.schema != pending[0].schema):
                yield self._rows(pending, first)
                pending, count, first = [], 0, first + count
            pending.append(block)
            totals.add(block)
            count += len(block)
        if evidence := totals.evidence():
            where = f"The last row of {self._label}, row {first + count},"
            warnings.warn(f"{where} looks like a row of totals: {evidence}. It is read as data.", stacklevel=1)
        if count or not first:
            yield self._rows(pending, first)

    def _rows(self, blocks: list[pa.RecordBatch], first: int) -> Rows:
        columns = {p: self._column([block.column(p) for block in blocks]) for p in self.binding.used}
        width, marks = len(self._layout.names), self._options.marks
        faults = [block.column(width) for block in blocks if block.num_columns > width]
        malformed = pa.concat_arrays(faults) if faults else None
        return Rows(self.binding, columns, self._place, first, self._decimal, marks, str(self._path), malformed)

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
        if len(self._layout.names) == 1 and not self._layout.quotes_text:
            # The parser left `""` as text, to tell it from an empty line.
            column = pc.if_else(pc.equal(column, ""), None, column)
        if not self._layout.padded:
            return column
        # An empty cell has its space too, and is still a gap.
        column = pc.ascii_ltrim(column, " ")
        return pc.if_else(pc.equal(column, ""), None, column)

    def _blocks(self) -> Iterator[pa.RecordBatch]:
        layout, floats = self._layout, _float_columns(self.binding)
        parser = BlockParser(
            len(layout.names),
            floats,
            layout.separator,
            self._decimal,
            self._block_bytes,
            layout.quotes_text,
            self._lenient,
            self._options.empty_rows,
        )
        with self._bytes() as (raw, stream):
            if self._encoding != "utf-8":
                stream = pa.transcoding_input_stream(stream, self._encoding, "utf-8")
            head = len(self._head.encode())
            start = stream.read(head + len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)[head:]
            try:
                for block in parser.blocks(stream.read, start):
                    self.done = raw.tell() / raw.size()
                    yield block
            except MalformedError as error:
                self._check_rows()
                raise FeedError(f"Cannot read {self._label}: {printable(str(error))[:300]}.") from None
        if parser.skipped:
            place = f"after row {parser.before_skipped:,}" if parser.before_skipped else "at the top"
            warnings.warn(
                f"Skipped {counted(parser.skipped, 'row')} of {self._label} with no cell filled, the first {place}. "
                "With --empty-rows, run and explain take such rows as missing values.",
                stacklevel=1,
            )

    def _warn_of_guesses(self) -> None:
        """No line that may be data is passed over in silence."""
        layout = self._layout
        if layout.titles:
            count = counted(len(layout.titles), "row")
            warnings.warn(
                f"Skipped {count} at the top of {self._label} as a title: {listed(layout.titles)}.", stacklevel=1
            )
        if layout.header_is_guess and not self._numeric:
            first = layout.separator.join(layout.names if layout.has_header else layout.sample[0])
            role = "its header, not as data" if layout.has_header else "data, not as a header"
            warnings.warn(
                f"The first row of {self._label}, {quoted(first)}, is read as {role}. "
                "Say which it is with --header or --no-header.",
                stacklevel=1,
            )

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
        with self._bytes() as (_, stream):
            yield io.TextIOWrapper(stream, self._encoding, newline="")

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
                    if self._is_row(cells):
                        yield line, cells or [""]
                    line = skipped + reader.line_num + 1
            except csv.Error:
                if strict:
                    raise FeedError(f"In {self._label}, line {line}: a quoted cell is not closed properly.") from None

    def _is_row(self, cells: list[str]) -> bool:
        width, keep_empty = len(self._layout.names), self._options.empty_rows
        if not cells:
            return keep_empty and width == 1 and not self._layout.quotes_text
        is_filled = any(cell.strip(string.whitespace) for cell in cells)
        return is_filled or (len(cells) == width and (keep_empty or width == 1))

    def _check_rows(self) -> None:
        width = len(self._layout.names)
        for line, cells in self._records(strict=True):
            if len(cells) != width and not self._lenient:
                fault = wrong_width(len(cells), width, self._layout.separator.join(cells))
                raise FeedError(f"In {self._label}, line {line}: {fault}.")

    def _place(self, row: int) -> str:
        line, _ = next(islice(self._records(), row, None), (None, None))
        return f"{self._label}, row {row + 1}" + (f" (line {line})" if line else "")


def _float_columns(binding: Binding) -> set[int]:
    """Those whose text is wanted for nothing else."""
    others = {*binding.kept, *binding.coded, *binding.dated}
    for info, positions in binding.inputs:
        dtype = info.type.dtype if isinstance(info.type, TensorType) else None
        others.update(() if dtype is not None and is_float(dtype) else positions)
    return set(binding.fed) - others
