"""Cuts the UTF-8 bytes of a CSV file at the ends of rows, and has Arrow parse each stretch on every core."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from onnxloom.errors import quoted

_BLOCKS_AT_A_TIME = 8
_ANY_ROW = re.compile(rb"[^\r\n]")
_QUOTE = ord('"')


class MalformedError(ValueError):
    """The bytes are not rows of the expected width."""


@dataclass
class BlockParser:
    """The columns in `floats` come as numbers until a stretch has something else in one, and all others as text.

    With `bare_na`, an NA outside quotes is null. With `keep_malformed`, a row of another width becomes an empty one,
    and its blocks have one more column, which says what was wrong. A row with no cell filled stays with
    `keep_empty`. Otherwise `skipped` counts it, and `before_skipped` is how many rows were given before the first.
    """

    width: int
    floats: Collection[int]
    separator: str
    decimal: str
    block_bytes: int
    bare_na: bool = False
    keep_malformed: bool = False
    keep_empty: bool = False
    skipped: int = 0
    before_skipped: int = 0

    @property
    def has_empty_lines(self) -> bool:
        """Whether an empty line is a row: that is how most programs write a gap in a table of one column."""
        return self.width == 1 and not self.bare_na

    def blocks(self, read: Callable[[int], bytes], rest: bytes) -> Iterator[pa.RecordBatch]:
        """The rows of `rest` and what `read` adds to it. A row must fit in `block_bytes`."""
        size = _BLOCKS_AT_A_TIME * self.block_bytes
        while more := read(size):
            stretch = rest + more
            end = self._rows_end(stretch)
            if not end and len(stretch) > 2 * size:
                raise MalformedError("a row is too long")
            yield from self._parsed(stretch, end)
            rest = stretch[end:]
        if rest and not rest.endswith(b"\n"):
            rest += b"\n"
        if self._rows_end(rest) != len(rest):
            raise MalformedError("a quoted cell is not closed")
        yield from self._parsed(rest, len(rest))

    def _rows_end(self, stretch: bytes) -> int:
        """Just past the last line end that is outside quotes."""

        def line_end(before: int) -> int:
            feed = stretch.rfind(b"\n", 0, before) + 1
            return max(feed, stretch.rfind(b"\r", feed, before) + 1)

        # A carriage return at the very end may be half of a line end.
        end = line_end(len(stretch) - stretch.endswith(b"\r"))
        if b'"' not in stretch:
            return end
        # An even run of quotes changes nothing. An odd one at the start of a cell opens quotes or closes them,
        # and after any other the text is outside quotes, be it a cell's end or an inch mark.
        content = np.frombuffer(stretch, np.uint8)
        quotes = np.flatnonzero(content == _QUOTE)
        firsts = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
        odd = quotes[firsts[np.diff(firsts, append=len(quotes)) & 1 == 1]]
        closing = np.flatnonzero(~np.isin(content[odd - 1], list(f"\r\n{self.separator}".encode())) & (odd > 0))
        while True:
            passed = int(np.searchsorted(odd, end))
            closed = int(np.searchsorted(closing, passed))
            if (passed - (closing[closed - 1] + 1 if closed else 0)) % 2 == 0:
                return end
            end = line_end(int(odd[passed - 1]))

    def _parsed(self, stretch: bytes, end: int) -> Iterator[pa.RecordBatch]:
        if not end or (self.width > 1 and not _ANY_ROW.search(stretch, 0, end)):
            return
        # Arrow takes one set of marks for null. A row of NA must stay, so it cannot look like an empty one.
        null = "NA" if self.bare_na and b"NA" in stretch else ""
        lines, has_quotes = pa.py_buffer(stretch)[:end], b'"' in stretch
        try:
            table = self._read(lines, has_quotes, null)
        except pa.ArrowInvalid:
            if self.floats:
                self.floats = ()
                yield from self._parsed(stretch, end)
                return
            table = self._read_around_odd_rows(lines, null)
        yield from filter(len, (self._without_empty_rows(block, null) for block in table.to_batches()))

    def _read(self, lines: pa.Buffer, has_quotes: bool, null: str, on_odd_row: object = None) -> pa.Table:
        types = {str(p): pa.float64() if p in self.floats else pa.string() for p in range(self.width)}
        return pyarrow.csv.read_csv(
            pa.BufferReader(lines),
            # Only a lone thread can number the odd rows.
            pyarrow.csv.ReadOptions(use_threads=not on_odd_row, block_size=self.block_bytes, column_names=list(types)),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=has_quotes,
                ignore_empty_lines=not self.has_empty_lines,
                invalid_row_handler=on_odd_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                null_values=[null],
                strings_can_be_null=True,
                quoted_strings_can_be_null=not null and not self.has_empty_lines,
                check_utf8=False,
                decimal_point=self.decimal,
            ),
        )

    def _read_around_odd_rows(self, lines: pa.Buffer, null: str) -> pa.Table:
        faults: dict[int, str] = {}
        blanks: list[int] = []

        def on_odd_row(row: pyarrow.csv.InvalidRow) -> str:
            if not row.text.strip(f" \t\x1a{self.separator}"):
                blanks.append(row.number)
            elif self.keep_malformed:
                faults[row.number - 1 - len(blanks)] = wrong_width(row.actual_columns, self.width, row.text, repr)
            else:
                return "error"
            return "skip"

        # Arrow hands each odd row over as text, and could not report bytes that are none.
        lines.to_pybytes().decode()
        try:
            table = self._read(lines, True, null, on_odd_row)
        except pa.ArrowInvalid as error:
            raise MalformedError(str(error)) from None
        if not faults:
            return table
        odd = np.isin(np.arange(len(table) + len(faults)), list(faults))
        table = table.take(pa.array(np.cumsum(~odd) - 1, mask=odd))
        return table.append_column("fault", pa.array(map(faults.get, range(len(odd))), pa.string()))

    def _without_empty_rows(self, block: pa.RecordBatch, null: str) -> pa.RecordBatch:
        empty = None if self.keep_empty else self._empty_rows(block, null)
        if empty is None or not empty.true_count:
            self.before_skipped += 0 if self.skipped else len(block)
            return block
        self.before_skipped += 0 if self.skipped else pc.index(empty, True).as_py()
        self.skipped += empty.true_count
        return block.filter(pc.invert(empty))

    def _empty_rows(self, block: pa.RecordBatch, null: str) -> pa.Array | None:
        """In a table of one column, a row that is not an empty line is an empty cell, and stays."""
        if self.width == 1 and not self.has_empty_lines:
            return None
        rows = None
        for number, column in enumerate(block.columns):
            if self.width == 1 or number == self.width:
                empty = column.is_null()
            elif column.type == pa.string():
                empty = pc.or_(pc.ascii_is_space(column), pc.equal(column, "")).fill_null(not null)
            else:
                empty = pc.and_(column.is_null(), not null)
            rows = empty if rows is None else pc.and_(rows, empty)
            if not rows.true_count:
                break
        return rows


def wrong_width(count: int, width: int, text: str, show: Callable[[str], str] = quoted) -> str:
    return f"{count} cell{'s' * (count != 1)} where the table has {width} column{'s' * (width != 1)}: {show(text)}"
