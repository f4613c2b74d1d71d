"""What all reports share: one description of their content, printed as text, HTML or JSON."""

import html
import json
import math
import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from onnxloom.errors import SPACES_AND_JOINERS, printable

_WIDEST_CELL = 64
_WIDEST_FACT = 100
# How many rows of a table a report prints, unless it is asked for more.
DEFAULT_ROWS = 40
_ESCAPES = {ascii(letter)[1:-1]: letter for letter in SPACES_AND_JOINERS}


class Place(NamedTuple):
    """Where the page leads: to what writes the value `name`, and in a forest to a `split` of a `tree`.

    `path` has, for each node around the value, that node's first output and the name of its attribute.
    """

    name: str
    path: tuple[tuple[str, str], ...] = ()
    tree: int | None = None
    split: int | None = None


class Note(str):
    """A paragraph about one place."""

    place: Place

    def __new__(cls, text: str, place: Place) -> Self:
        note = super().__new__(cls, text)
        note.place = place
        return note


@dataclass(frozen=True)
class Table:
    """A header that starts with ">" marks a right-aligned column. With no headers, the rows are names and values.

    `places` has one for each row, or none. The headers of the `kept` columns are the user's, and mark nothing. A
    table `of_rows` lists the user's rows, and starts with their positions and then the kept columns.
    """

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    left_out: int = 0
    places: Sequence[Place] = ()
    kept: range = range(0)
    of_rows: bool = False

    @property
    def titles(self) -> list[str]:
        return [header[self.is_right_aligned(column) :] for column, header in enumerate(self.headers)]

    def text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self.rows]
        if self.headers:
            rows = [[*map(printable, self.titles)], *([*map(_cut, row)] for row in rows)]
        else:
            wrapped = ((name, textwrap.wrap(text, _WIDEST_FACT) or [""]) for name, text in rows)
            rows = [["" if index else name, line] for name, lines in wrapped for index, line in enumerate(lines)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.rjust(width) if self.is_right_aligned(column) else cell.ljust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        ]
        return "\n".join(lines + [f"... and {self.left_out:,} more"] * bool(self.left_out))

    def html(self) -> str:
        def row(tag: str, cells: Iterable[str]) -> str:
            sides = ("left", "right")
            return "<tr>{}</tr>".format(
                "".join(
                    f'<{tag} style="text-align:{sides[self.is_right_aligned(column)]}">{escaped(cell)}</{tag}>'
                    for column, cell in enumerate(cells)
                )
            )

        head = row("th", self.titles) if self.headers else ""
        rest = f"<p>... and {self.left_out:,} more</p>" if self.left_out else ""
        return f"<table>{head}{''.join(row('td', cells) for cells in self.rows)}</table>{rest}"

    def is_right_aligned(self, column: int) -> bool:
        return bool(self.headers) and self.headers[column].startswith(">") and column not in self.kept


Block = str | Table


class Report(ABC):
    """Prints as text, renders in Jupyter, and converts to plain data."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The whole report as lists, dicts, strings and finite numbers."""

    @abstractmethod
    def _blocks(self, rows: int | None) -> Iterable[Block]:
        """Paragraphs and tables, each table cut to `rows`."""

    def _blamed(self) -> Iterable[tuple[Place, str]]:
        """The places that a page marks, each with a few words. It opens on the first."""
        return ()

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False)

    def to_text(self, rows: int | None = DEFAULT_ROWS) -> str:
        """The report for a terminal. `rows=None` cuts no table short."""
        return "\n\n".join(printable(b) if isinstance(b, str) else b.text() for b in self._blocks(rows))

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        blocks = self._blocks(DEFAULT_ROWS)
        return "".join(f"<p>{escaped(block)}</p>" if isinstance(block, str) else block.html() for block in blocks)


def escaped(text: str) -> str:
    return html.escape(printable(text))


def unescaped(text: str) -> str:
    """Text with quoted strings in it, whose spaces and joiners are themselves again, as `repr` does not leave them."""
    return re.sub(r"\\(?:\\|x..|u....)", lambda escape: _ESCAPES.get(escape[0], escape[0]), text)


def _cut(text: str) -> str:
    # Exporters' names share long prefixes and differ at the end. A list or a sentence would lose its sense.
    return text if len(text) <= _WIDEST_CELL or " " in text else f"{text[:20]}...{text[23 - _WIDEST_CELL :]}"


def plain(value: Any) -> Any:
    """`value` as JSON can hold it. NaN and the infinities become the strings "nan", "inf" and "-inf"."""
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value) if field.repr}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value


def number(value: Any, digits: int = 6) -> str:
    """A number or a string, short enough for a table."""
    if isinstance(value, str):
        return unescaped(repr(value if len(value) <= 24 else value[:21] + "..."))
    return "" if value is None else f"{value:.{digits}g}" if isinstance(value, float | complex) else str(value)


def exact_number(value: float) -> str:
    """The fewest digits that tell a float32 from its neighbours, or a float64 from its own."""
    with np.errstate(over="ignore"):
        narrow = np.float32(value)
    return str(narrow) if float(narrow) == value else repr(float(value))


def stored_number(value: Any) -> str:
    """With every digit that it needs, and no point if it is whole."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e10 else exact_number(value)


def shortened_list(items: Sequence[object], most: int | None) -> str:
    """The first `most` items, each whole, and how many more there are."""
    shown = items[:most]
    return ", ".join(map(str, shown)) + f" and {len(items) - len(shown):,} more" * (len(shown) < len(items))


def byte_size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
