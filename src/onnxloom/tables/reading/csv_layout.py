"""Where the table stands in the first lines of a CSV file, as the model's inputs tell it."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from onnxloom.errors import FeedError, quoted
from onnxloom.executable.cells import MISSING_MARKS
from onnxloom.executable.column_names import NameIndex

# The comma is last, because it is also the decimal mark of files that use the others.
_SEPARATORS = "\t;|,"
_MOST_TITLE_ROWS = 50
# One name alone may turn up as a cell, so it is trusted only near the top.
_MOST_TITLE_ROWS_FOR_ONE_NAME = 4
_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}]?(\d[\d.,'\xa0\u202f]*|[.,]\d+|inf|infinity|nan)(e[-+]?\d+)?|true|false", re.IGNORECASE
)
_QUOTED = re.compile(r'"((?:[^"]|"")*)(?:"|\Z)')
_COLUMN_NAME = re.compile(r"(\S+ ){0,2}\S*[^\s.!?]")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")


@dataclass(frozen=True)
class CsvOptions:
    """None leaves a setting to the file. With `empty_rows`, a row with no cell filled is a row of missing values."""

    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    na: Sequence[str] | None = None
    empty_rows: bool = False

    @property
    def marks(self) -> tuple[str, ...]:
        """What the user says stands for a missing value."""
        return (self.na,) if isinstance(self.na, str) else tuple(self.na or ())

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
            "".encode(self.encoding)
        except LookupError:
            raise FeedError(f"{quoted(self.encoding)} is not an encoding. Try cp1252, latin-1 or utf-16.") from None
        if self.separator is not None and not re.fullmatch(r'[\x01-\x7f](?<![\r\n"])', self.separator):
            raise FeedError(f"The separator must be one ASCII character, not {quoted(self.separator)}.")
        if self.decimal not in (None, ".", ","):
            raise FeedError(f"The decimal mark must be '.' or ',', not {quoted(self.decimal)}.")


class _Record(NamedTuple):
    lines_before: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]


@dataclass(frozen=True)
class CsvLayout:
    """`sample` is the first rows of data. `padded` says that a space follows each separator.

    `quotes_text` says that all text is in quotes, as R writes it, so that a bare NA cannot be text.
    `header_is_guess` says that neither names nor numbers tell whether the first row is data. `titles` are the rows
    above it that were passed over, although they might be data.
    """

    separator: str
    skipped_lines: int
    has_header: bool
    names: tuple[str, ...]
    empty_columns: frozenset[int]
    padded: bool
    quotes_text: bool
    sample: Sequence[Sequence[str]]
    header_is_guess: bool
    titles: Sequence[str]

    def decimal_mark(self, numeric: Collection[int]) -> str:
        """The mark that the `numeric` columns use. A comma that may stand for thousands is not taken for one."""
        cells = [row[position].strip() for row in self.sample for position in numeric if position < len(row)]
        # In 1.234,5 the last mark is the decimal one.
        commas = [cell for cell in cells if cell.rfind(",") > cell.rfind(".")]
        points = sum(cell.rfind(".") > cell.rfind(",") for cell in cells)
        if self.separator == ";":
            return "," if len(commas) >= points else "."
        return "," if len(commas) > points and not all(map(_THOUSANDS.fullmatch, commas)) else "."


def find_layout(lines: Sequence[str], wanted: Sequence[str], options: CsvOptions) -> CsvLayout | None:
    """`wanted` are names that the header should hold. None if the lines hold nothing."""
    readings = {separator: _records(lines, separator) for separator in options.separator or _SEPARATORS}
    if not all(readings.values()):
        return None
    wanted = () if options.header is False else wanted
    named = {separator: _named_row(records, wanted) for separator, records in readings.items()}
    separator = max(readings, key=lambda key: (named[key][0], _regularity(readings[key])))
    records, (found, top) = readings[separator], named[separator]
    first = _first_table_row(records)
    # Rows of data above the names are never passed over as a title.
    if not found or any(_is_data(record, len(records[top].filled)) for record in records[first:top]):
        found, top = 0, first
    is_open = options.header is None and not found
    is_guess = is_open and _is_text_alone(records[top:])
    if not is_open:
        has_header = options.header is not False
    elif is_guess and len(records[top].cells) == 1:
        has_header = _heads_texts(records[top:])
    else:
        has_header = _is_header(records[top:], options.marks)
    head, body = records[top], records[top + has_header :]
    titles = [cell.strip() for cell in head.cells] if has_header else []
    width = _usual_width(body or [head])
    if has_header and not _only_blanks_differ(titles, body, width):
        width = len(titles)
    titles = (titles + [""] * width)[:width]
    empty = [p for p in range(width) if not titles[p] and not any("".join(row.cells[p : p + 1]) for row in body)]
    above = records[:top] if width == 1 or not has_header else []
    return CsvLayout(
        separator,
        head.last_line if has_header else _start_of_data(lines, head.lines_before, separator, width),
        has_header,
        tuple(title or f"column_{position + 1}" for position, title in enumerate(titles)),
        frozenset(empty if has_header else _trailing(empty, width)),
        _is_padded([head, *body[:1]]),
        _quotes_text("".join(lines[head.lines_before :]), separator),
        [row.cells for row in body],
        is_guess,
        [separator.join(row.filled) for row in above],
    )


def _records(lines: Sequence[str], separator: str) -> list[_Record]:
    """The rows that are not blank."""
    reader, records, before = csv.reader(lines, delimiter=separator), [], 0
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                records.append(_Record(before, reader.line_num, cells))
            before = reader.line_num
    except csv.Error:
        # A cell past the csv module's limit, which with the wrong separator is any long line.
        return records or [_Record(0, 1, [lines[0]])]
    return records


def _quotes_text(text: str, separator: str) -> bool:
    """Whether some cell is quoted that need not be, and no word stands outside quotes."""
    needless = any(cell and not set(cell) & {separator, *'"\r\n'} for cell in _QUOTED.findall(text))
    bare = re.split(f"[\r\n{re.escape(separator)}]", _QUOTED.sub("", text)) if needless else []
    return needless and not any(cell[:1].isalpha() and not _is_numeric(cell) for cell in set(bare))


def _named_row(records: Sequence[_Record], wanted: Sequence[str]) -> tuple[int, int]:
    """How many of the wanted names the best row holds, and which row it is."""
    best, depth = (0, 0), _MOST_TITLE_ROWS if len(wanted) > 1 else _MOST_TITLE_ROWS_FOR_ONE_NAME
    for position, record in enumerate(records[:depth] if wanted else ()):
        found = NameIndex(record.filled).count_found(wanted)
        best = max(best, (found, position), key=lambda pair: pair[0])
        if found == len(wanted):
            break
    return best


def _usual_width(records: Sequence[_Record]) -> int:
    counts = Counter(len(record.cells) for record in records)
    return max(counts, key=lambda width: (counts[width], width))


def _regularity(records: Sequence[_Record]) -> tuple[bool, float]:
    """Whether a separator splits the rows, and how many of them it splits alike."""
    split = [record for record in records if len(record.cells) > 1]
    # A few rows that split are a table under its title only if they are the last ones.
    if split and (2 * len(split) > len(records) or (len(split) > 1 and split == records[-len(split) :])):
        width = _usual_width(split)
        return True, sum(len(record.cells) == width for record in split) / len(records)
    return False, -len(split)


def _first_table_row(records: Sequence[_Record]) -> int:
    """A title fills few cells of its row, and not with numbers alone."""
    usual = _usual_width(records)
    width = max(len(record.filled) for record in records if len(record.cells) == usual)
    for position, record in enumerate(records):
        if 2 * len(record.filled) > width or all(map(_is_numeric, record.filled)):
            return position
    return 0


def _is_data(record: _Record, width: int) -> bool:
    filled = record.filled
    return len(filled) >= width and 2 * sum(map(_is_number, filled)) > len(filled)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def _is_numeric(cell: str) -> bool:
    return cell in MISSING_MARKS or _is_number(cell)


def _is_header(records: Sequence[_Record], marks: Collection[str]) -> bool:
    """A header has words above the columns of numbers. With no such columns, the first row is taken for one."""
    head, body = [cell.strip() for cell in records[0].cells], records[1:_MOST_TITLE_ROWS]
    if not body:
        return not any(map(_is_number, head))
    numbered = [cell for cell in head if cell] == [str(position) for position in range(len(records[0].filled))]
    if numbered and len(head) > 2 and not all(cell.isdigit() for row in body for cell in row.filled):
        return True  # The names that pandas gives to the columns of an array.
    votes = [
        not _is_number(cell)
        for position, cell in enumerate(head)
        if cell not in (*MISSING_MARKS, *marks)
        and any(_is_number("".join(row.cells[position : position + 1])) for row in body)
    ]
    return 2 * sum(votes) > len(votes) if votes else not all(map(_is_numeric, records[0].filled))


def _is_text_alone(records: Sequence[_Record]) -> bool:
    """Whether the first row has words, and no column below it is mostly numbers."""
    columns = zip_longest(*(row.cells for row in records[1:_MOST_TITLE_ROWS]), fillvalue="")
    filled = ([cell for cell in column if cell.strip() not in MISSING_MARKS] for column in columns)
    has_numbers = any(2 * sum(map(_is_number, cells)) > len(cells) for cells in filled)
    return not has_numbers and not all(map(_is_numeric, records[0].filled))


def _heads_texts(records: Sequence[_Record]) -> bool:
    """The name of a lone column is a few words that are no sentence, and that are not among its cells."""
    first = records[0].filled
    return bool(_COLUMN_NAME.fullmatch(first[0])) and all(row.filled != first for row in records[1:])


def _start_of_data(lines: Sequence[str], first_filled: int, separator: str, width: int) -> int:
    """With no header, the table may begin with rows of gaps."""
    start = first_filled
    while start and lines[start - 1].replace('""', "").strip(" \r\n") == separator * (width - 1):
        start -= 1
    return start


def _only_blanks_differ(titles: Sequence[str], body: Sequence[_Record], width: int) -> bool:
    """Whether the header and the rows differ in length only by separators at their ends."""
    return not any(titles[width:]) and not any(any(row.cells[len(titles) :]) for row in body)


def _is_padded(records: Sequence[_Record]) -> bool:
    """Most cells will do, because one in quotes has no space before it."""
    rows = ([cell.startswith(" ") for cell in record.cells[1:] if cell] for record in records)
    return all(2 * sum(spaced) > len(spaced) for spaced in rows)


def _trailing(empty: Sequence[int], width: int) -> list[int]:
    return [position for rank, position in enumerate(reversed(empty), 1) if position == width - rank]
