"""Rows given as dicts, as a web service has them. Plain values reach the model without a table in between."""

import difflib
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxloom.errors import FeedError, listed, quoted
from onnxloom.tables.columns.matching import Binding, row_shape
from onnxloom.tables.columns.stored import stored_columns
from onnxloom.values import STRING, TensorType, Value

Records: TypeAlias = Sequence[Mapping[Any, Any]]

_WHOLE = frozenset({int, bool, np.int64, np.int32})
_NUMBERS = _WHOLE | {float, type(None), np.float64, np.float32}
_TEXTS = frozenset({str})
_ALIKE = 0.65
PLAIN = _NUMBERS | _TEXTS


def records_of(table: Any) -> Records | None:
    """A dict with a single value in it is one record. One of columns alone is a table."""
    if isinstance(table, dict | Mapping):
        return [table] if any(map(_is_scalar, table.values())) else None
    is_list = isinstance(table, list | tuple)
    return table if is_list and all(type(row) is dict or isinstance(row, Mapping) for row in table) else None


def keys_of(records: Records) -> tuple[Any, ...]:
    """In the order in which they first appear."""
    keys: dict[Any, Any] = {}
    for record in records:
        keys.update(record)
    return tuple(keys)


def check_keys(records: Records, keys: Sequence[Any], used: Collection[int]) -> None:
    """A record may lack a key that is `used`, but not have a misspelling in its place.

    A key may be one if it is not used and is in no record together with the other. It is refused if they look alike.
    """
    spare = [key for position, key in enumerate(keys) if position not in used]
    if not spare or all(len(record) == len(keys) for record in records):
        return
    layouts = {frozenset(record) for record in records}
    for wanted in (keys[position] for position in used):
        companions = frozenset().union(*(layout for layout in layouts if wanted in layout))
        others = {str(key).casefold(): key for key in spare if key not in companions}
        if close := difflib.get_close_matches(str(wanted).casefold(), others, 1, _ALIKE):
            key = others[close[0]]
            row = next(row for row, record in enumerate(records) if key in record)
            raise FeedError(
                f"In row {row} (counting from 0), the record has the key {quoted(key)} where others have "
                f"{quoted(wanted)}. Spell them alike, or give {quoted(wanted)} as None if it is missing."
            )
        if others:
            message = f"Some records lack the key {quoted(wanted)}, which is taken as missing."
            warnings.warn(f"{message} Only those have {listed(others.values())}, which is not used.", stacklevel=1)


class RecordFeeder:
    """Makes the feeds for records that have the `keys` of `binding`."""

    def __init__(self, binding: Binding, keys: Sequence[Any]) -> None:
        self._inputs: list[tuple[Any, ...]] | None = []
        for info, positions in binding.inputs:
            dtype, shape = info.type.dtype if isinstance(info.type, TensorType) else None, row_shape(info)
            sizes = tuple(len(positions) if size is None else size for size in shape)
            if dtype is None or dtype.kind not in "fiO" or math.prod(sizes) != len(positions):
                self._inputs = None
                return
            kinds = _TEXTS if dtype == STRING else _NUMBERS if dtype.kind == "f" else _WHOLE
            coded = [
                (n, column.codes) for n, column in enumerate(stored_columns(info)) if column.categories is not None
            ]
            self._inputs.append((info.name, [keys[p] for p in positions], dtype, (-1, *sizes), kinds, coded))

    def feeds(self, records: Records) -> dict[str, Value] | None:
        """None if a value needs casting or refusing, which is a table's work."""
        if self._inputs is None:
            return None
        feeds = {}
        try:
            with np.errstate(over="raise"):
                for name, keys, dtype, shape, kinds, coded in self._inputs:
                    cells: list[Any] = []
                    for record in records:
                        cells += map(record.get, keys)
                    for number, codes in coded:
                        cells[number :: len(keys)] = [codes[cell] for cell in cells[number :: len(keys)]]
                    if not kinds.issuperset(map(type, cells)):
                        return None
                    feeds[name] = np.array(cells, dtype).reshape(shape)
        except (KeyError, TypeError, OverflowError, FloatingPointError):
            return None
        return feeds


def _is_scalar(value: object) -> bool:
    return type(value) in PLAIN or isinstance(value, str | bytes) or not hasattr(value, "__iter__")
