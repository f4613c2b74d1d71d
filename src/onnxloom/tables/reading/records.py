"""Rows given as dicts, as a web service has them. Plain values reach the model without a table in between."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxloom.executable.record_keys import Records
from onnxloom.tables.columns.matching import Binding, row_shape
from onnxloom.tables.columns.stored import stored_columns
from onnxloom.values import STRING, TensorType, Value

_WHOLE = frozenset({int, bool, np.int64, np.int32})
_NUMBERS = _WHOLE | {float, type(None), np.float64, np.float32}
_TEXTS = frozenset({str})
_INFINITIES = frozenset({math.inf, -math.inf})
PLAIN = _NUMBERS | _TEXTS


def records_of(table: Any) -> Records | None:
    """A dict with a single value in it is one record. One of columns alone is a table."""
    if isinstance(table, dict | Mapping):
        return [table] if any(map(_is_scalar, table.values())) else None
    is_list = isinstance(table, list | tuple)
    return table if is_list and all(type(row) is dict or isinstance(row, Mapping) for row in table) else None


class RecordFeeder:
    """Makes the feeds for records that have the `keys` of `binding`."""

    def __init__(self, binding: Binding, keys: Sequence[Any]) -> None:
        self._gapless, self._finite = ([keys[position] for position in own] for own in binding.refused)
        self._inputs: list[tuple[Any, ...]] | None = []
        for info, positions in binding.inputs:
            dtype, shape = info.type.dtype if isinstance(info.type, TensorType) else None, row_shape(info)
            sizes = tuple(len(positions) if size is None else size for size in shape)
            if dtype is None or dtype.kind not in "fiO" or binding.dated or math.prod(sizes) != len(positions):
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
        return None if (self._gapless or self._finite) and any(map(self._has_refused_cell, records)) else feeds

    def _has_refused_cell(self, record: Mapping[Any, Any]) -> bool:
        has_gap = any(cell is None or cell != cell for cell in map(record.get, self._gapless))
        return has_gap or not _INFINITIES.isdisjoint(map(record.get, self._finite))


def _is_scalar(value: object) -> bool:
    return type(value) in PLAIN or isinstance(value, str | bytes) or not hasattr(value, "__iter__")
