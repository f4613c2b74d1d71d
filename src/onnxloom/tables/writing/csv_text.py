"""A table as CSV text. Arrow's own writer quotes all text or none; this quotes the cells that need it."""

import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxloom.tables.columns.cells import plain

_TEXT = pa.large_string()
# A spreadsheet may trim a cell first, and in East Asian locales it takes the full-width signs too.
_FORMULA = r"^([\t\r\n]|\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
# A column that is kept from a CSV file is text, in which numbers are spelled as the user's locale has them.
_SIGNED_NUMBER = r"(?i)^ *[+-]([.,]?\d[\d.,' \x{a0}\x{202f}]*(e[+-]?\d+)?%?|inf|infinity) *$"
_CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"


@dataclass(frozen=True)
class CsvStyle:
    """`escape_formulas` is for a spreadsheet, and `escape_controls` for a terminal."""

    separator: str = ","
    escape_formulas: bool = True
    escape_controls: bool = False

    def header(self, names: list[str]) -> pa.Buffer:
        return self.lines(pa.table([pa.array([name], _TEXT) for name in names], names))

    def lines(self, table: pa.Table) -> pa.Buffer:
        if not len(table):
            return pa.py_buffer(b"")
        # An empty line would not count as a row.
        empty = '""' if table.num_columns == 1 else ""
        cells = [self._cells(plain(column)).fill_null(empty) for column in table.columns]
        separator, line_end, nothing = (pa.scalar(text, _TEXT) for text in (self.separator, "\n", ""))
        lines = pc.binary_join_element_wise(pc.binary_join_element_wise(*cells, separator), nothing, line_end)
        _, offsets, text = lines.buffers()
        return text[: int(np.frombuffer(offsets, np.int64)[len(lines)])]

    def _cells(self, column: pa.Array) -> pa.Array:
        kind = column.type
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            return column.cast(_TEXT)
        text = as_text(column)
        if self.escape_controls:
            text = pc.replace_substring_regex(text, _CONTROLS, "\N{REPLACEMENT CHARACTER}")
        if self.escape_formulas and (signed := pc.match_substring_regex(text, _FORMULA)).true_count:
            formula = pc.and_not(signed, pc.match_substring_regex(text, _SIGNED_NUMBER))
            text = pc.if_else(formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)
        # A search of all the bytes at once clears most columns.
        content, special = bytes(text.buffers()[2] or b""), f'"\r\n{self.separator}'
        if pc.min(pc.binary_length(text)).as_py() != 0 and not any(byte in content for byte in special.encode()):
            return text
        needs_quotes = pc.match_substring_regex(text, f"^$|[{special}]")
        quote, nothing = pa.scalar('"', _TEXT), pa.scalar("", _TEXT)
        in_quotes = pc.binary_join_element_wise(quote, pc.replace_substring(text, '"', '""'), quote, nothing)
        return pc.if_else(needs_quotes, in_quotes, text)


def as_text(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    column = plain(column)
    try:
        return column.cast(_TEXT)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        # Kept columns of lists, structs or raw bytes.
        def spelled(cell: object) -> str:
            return json.dumps(cell, default=spelled) if isinstance(cell, list | dict) else _scalar_text(cell)

        return pa.array([None if cell is None else spelled(cell) for cell in column.to_pylist()], _TEXT)


def _scalar_text(cell: object) -> str:
    return cell.hex() if isinstance(cell, bytes) else str(cell)
