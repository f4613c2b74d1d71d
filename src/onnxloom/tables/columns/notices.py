"""What a table's user should hear although every row was scored."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from onnxloom.errors import quoted
from onnxloom.executable.cells import MISSING_MARKS
from onnxloom.tables.columns.categories import Known
from onnxloom.tables.columns.cells import cast_column, is_list
from onnxloom.tables.columns.matching import Binding
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.columns.stored import Category
from onnxloom.values import STRING

# A column of identifiers must not fill the memory.
_MOST_COUNTED = 1000
_MOST_SHOWN = 5


@dataclass
class _Unseen:
    rows: int = 0
    counts: Counter[Category] = field(default_factory=Counter)

    def add(self, counts: Iterable[tuple[Category, int]]) -> None:
        for value, count in counts:
            if value in self.counts or len(self.counts) < _MOST_COUNTED:
                self.counts[value] += count


@dataclass
class Notices:
    """Gathered from each run of rows, merged, and given once. Cells are never changed to fit a category."""

    order: str | None = None
    unseen: dict[str, _Unseen] = field(default_factory=dict)
    # What to say of the first text in each column that nearly spells a category.
    near_misses: dict[str, str] = field(default_factory=dict)

    def look_at(self, rows: Rows, known: Known) -> None:
        """`rows` have been cast without a fault."""
        self.order = self.order or rows.binding.order_notice
        for position, categories in categories_by_column(rows.binding, known).items():
            if is_list(rows.columns[position].type):
                continue
            name, text = rows.binding.names[position], any(isinstance(item, str) for item in categories)
            distinct = pc.value_counts(rows.cells(position))
            values = cast_column(distinct.field(0), STRING if text else np.dtype(np.float64), rows.decimal).tolist()
            found = zip(values, distinct.field(1).to_pylist(), strict=True)
            new = [(value, count) for value, count in found if is_unseen(value, categories)]
            if new:
                self._count(name, sum(count for _, count in new), new)
            if new and text and name not in self.near_misses:
                self._find_near_miss(rows, position, [value for value, _ in new], categories)

    def merge(self, other: "Notices") -> None:
        self.order, self.near_misses = self.order or other.order, other.near_misses | self.near_misses
        for name, unseen in other.unseen.items():
            self._count(name, unseen.rows, unseen.counts.items())

    def messages(self) -> list[str]:
        unseen = (_unseen_text(name, unseen) for name, unseen in self.unseen.items())
        return list(filter(None, (self.order, *unseen, *self.near_misses.values())))

    def warn(self) -> None:
        if self.order or self.unseen:
            for message in self.messages():
                warnings.warn(message, stacklevel=1)

    def _count(self, name: str, rows: int, counts: Iterable[tuple[Category, int]]) -> None:
        unseen = self.unseen.setdefault(name, _Unseen())
        unseen.rows += rows
        unseen.add(counts)

    def _find_near_miss(self, rows: Rows, position: int, texts: list[str], categories: frozenset[Category]) -> None:
        by_key = {_key(category): category for category in sorted(map(str, categories))}
        text = next((text for text in texts if _key(text) in by_key), None)
        if text is not None:
            name, near = rows.binding.names[position], by_key[_key(text)]
            place = rows.where(int((rows.cast(position, STRING) == text).argmax()), briefly=True)
            # Where the two look the same, show how they differ.
            show = ascii if unicodedata.normalize("NFC", text) == unicodedata.normalize("NFC", near) else quoted
            message = f"the model knows {show(near)} but not {show(text)}, which it takes as a new category"
            self.near_misses[name] = f"In {place}, column {quoted(name)}: {message}."


def categories_by_column(binding: Binding, known: Known) -> dict[int, frozenset[Category]]:
    inputs = binding.inputs if known else ()
    slots = ((position, (info.name, n)) for info, positions in inputs for n, position in enumerate(positions))
    return {position: known[slot] for position, slot in slots if slot in known}


def is_unseen(value: Category | None, categories: frozenset[Category]) -> bool:
    """A gap is no category. An encoder holds fractions as float32."""
    if value in categories or value is None or value == "" or value != value:
        return False
    with np.errstate(over="ignore"):
        return isinstance(value, str) or float(np.float32(value)) not in categories


def _key(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip().rstrip(".")


def _unseen_text(name: str, unseen: _Unseen) -> str:
    def shown(value: Category) -> str:
        return quoted(value) if isinstance(value, str) else f"{value:.15g}"

    common = unseen.counts.most_common(_MOST_SHOWN)
    parts = [f"{shown(value)} ({count:,})" for value, count in common]
    if rest := unseen.rows - sum(count for _, count in common):
        parts.append(f"others ({rest:,})")
    mark = next((value for value, _ in common if value in MISSING_MARKS), None)
    advice = f" If {shown(mark)} marks a missing value, say so with `na`." if mark else ""
    subject = "1 row has" if unseen.rows == 1 else f"{unseen.rows:,} rows have"
    return f"In column {quoted(name)}, {subject} a category that the model has never seen: {', '.join(parts)}.{advice}"
