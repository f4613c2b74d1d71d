"""A run of a table's rows, and the feeds that it makes."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxloom.errors import FeedError, quoted
from onnxloom.executable.cells import NO_GAPS, NO_INFINITY
from onnxloom.graph.model import ValueInfo
from onnxloom.tables.columns.cells import (
    CellError,
    cast_column,
    is_list,
    is_text,
    plain,
    refuse,
    seconds_since_1970,
    without_marks,
)
from onnxloom.tables.columns.matching import Binding, row_shape, width_of
from onnxloom.tables.columns.refused import check_cells
from onnxloom.tables.columns.stored import StoredColumn, gap_texts
from onnxloom.values import STRING, DType, MapType, Tensor, TensorType, Value

_NUMBER = r"^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*$"


@dataclass(frozen=True)
class Rows:
    """The columns that `binding` uses, by position. `place` words a row's number for a message.

    `na` are the marks of a missing value. `malformed` has, for each row that the reader could not split, the reason.
    """

    binding: Binding
    columns: Mapping[int, pa.Array | pa.ChunkedArray]
    place: Callable[[int], str]
    first: int = 0
    decimal: str = "."
    na: tuple[str, ...] = ()
    file: str = ""
    malformed: pa.Array | None = None
    # Of rows that no longer follow one another, the number of each, counted from `first`.
    numbers: Tensor | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def split(self, size: int) -> list["Rows"]:
        """Runs of at most `size` rows; always one at least."""
        if len(self) <= size:
            return [self]
        return [self._slice(start, size) for start in range(0, len(self), size)]

    def _slice(self, start: int, size: int) -> "Rows":
        columns = {position: column.slice(start, size) for position, column in self.columns.items()}
        if self.numbers is not None:
            return replace(self, columns=columns, numbers=self.numbers[start : start + size])
        malformed = None if self.malformed is None else self.malformed.slice(start, size)
        return replace(self, columns=columns, first=self.first + start, malformed=malformed)

    def without(self, rows: Collection[int]) -> "Rows":
        if not rows:
            return self
        left = np.delete(np.arange(len(self)), list(rows))
        columns = {position: column.take(left) for position, column in self.columns.items()}
        return replace(self, columns=columns, malformed=None, numbers=left)

    def where(self, row: int, briefly: bool = False) -> str:
        """One of these rows, for a message. Its line takes a second reading of the file, which `briefly` spares."""
        number = self.first + (row if self.numbers is None else int(self.numbers[row]))
        return f"{quoted(self.file)}, row {number + 1}" if briefly and self.file else self.place(number)

    def feeds(self) -> dict[str, Value]:
        return {info.name: self._feed(info, positions) for info, positions in self.binding.inputs}

    def cells(self, position: int) -> pa.Array | pa.ChunkedArray:
        column = self.columns[position]
        if self.na:
            return without_marks(plain(column), self.na, self.decimal)
        # Text stays in its chunks, because the numbers that it holds are cheaper to join.
        return column if column.type == pa.string() else plain(column)

    def cast(self, position: int, dtype: DType) -> Tensor:
        """One column as `dtype`: a vector, or a matrix if its cells are lists."""
        column = self.cells(position)
        try:
            return self._cast(position, column, dtype)
        except CellError as error:
            raise FeedError(f"In {self.where(error.row)}, {self._fault(position, column, error)}") from None

    def faults(self) -> dict[int, str]:
        """The first fault of each row that cannot be fed."""
        reasons = () if self.malformed is None else self.malformed.to_pylist()
        faults = {row: f"{reason}." for row, reason in enumerate(reasons) if reason}
        for info, positions in self.binding.inputs:
            dtype = info.type.dtype if isinstance(info.type, TensorType) else None
            for position in positions if dtype is not None else ():
                faults = self._column_faults(position, np.dtype(dtype)) | faults
        return faults

    def _column_faults(self, position: int, dtype: DType) -> dict[int, str]:
        def search(cells: pa.Array, start: int, stop: int) -> dict[int, str]:
            try:
                self._cast(position, cells[start:stop], dtype)
                return {}
            except CellError as error:
                row, reason = start + error.row, self._fault(position, cells[start:stop], error)
            # The rest is halved, so that many faults do not each cost a pass over all of it.
            middle = (row + 1 + stop) // 2
            parts = ((start, row), (row + 1, middle), (middle, stop))
            return {row: reason} | {k: v for a, b in parts if a < b for k, v in search(cells, a, b).items()}

        column = plain(self.cells(position))
        if is_list(column.type):
            return _list_faults(column, lambda cells: search(cells, 0, len(cells)))
        try:
            self._cast(position, column, dtype)
            return {}
        except CellError:
            distinct = pc.dictionary_encode(column, null_encoding="encode")
        reasons = search(distinct.dictionary, 0, len(distinct.dictionary))
        return {row: reasons[code] for row, code in enumerate(distinct.indices.to_pylist()) if code in reasons}

    def _cast(self, position: int, column: pa.Array | pa.ChunkedArray, dtype: DType) -> Tensor:
        if is_list(column.type):
            return _cast_lists(column, dtype)
        if dtype != STRING and position in self.binding.dated:
            column = seconds_since_1970(plain(column))
        if dtype != STRING and position in self.binding.coded:
            column = _codes(column, self.binding.coded[position], self.decimal)
        values = cast_column(column, dtype, self.decimal)
        if position in self.binding.refused.gap:
            gaps = np.asarray(plain(column).is_null(nan_is_null=True)) if dtype == STRING else np.isnan(values)
            refuse(gaps, NO_GAPS)
        if position in self.binding.refused.infinity and dtype != STRING:
            refuse(np.isinf(values), NO_INFINITY)
        return values

    def _fault(self, position: int, column: pa.Array | pa.ChunkedArray, error: CellError) -> str:
        cell = column[error.row].as_py()
        value = "an empty cell" if cell is None else quoted(cell)
        return f"column {quoted(self.binding.names[position])}: {value} {error}."

    def _feed(self, info: ValueInfo, positions: tuple[int, ...]) -> Value:
        if isinstance(info.type, MapType):
            return self._maps(positions)
        assert isinstance(info.type, TensorType) and info.type.dtype is not None
        parts = [self.cast(position, info.type.dtype) for position in positions]
        for number, (position, text) in enumerate(zip(positions, gap_texts(info), strict=False)):
            if text and parts[number].ndim == 1:
                gaps = plain(self.cells(position)).is_null(nan_is_null=True)
                parts[number] = np.where(gaps.to_numpy(zero_copy_only=False), text, parts[number])
        if any(part.ndim > 1 for part in parts) or len(parts) == 1:
            matrix = np.column_stack(parts)
            check_cells(info, matrix, self.where)
        else:
            # Stacked as rows and then turned, which is kinder to the cache than filling columns.
            matrix = np.ascontiguousarray(np.array(parts).T)
        return _shaped(matrix, info)

    def _maps(self, positions: tuple[int, ...]) -> list[dict[str, float]]:
        """A dict per row, with the keys of scikit-learn's DictVectorizer: `name` for numbers, `name=text` for text."""
        maps: list[dict[str, float]] = [{} for _ in range(len(self))]
        for position in positions:
            name, column = self.binding.names[position], plain(self.cells(position))
            if is_text(column.type):
                for row, text in zip(maps, self.cast(position, STRING), strict=True):
                    row[f"{name}={text}"] = 1.0
                column = pc.if_else(pc.match_substring_regex(column, _NUMBER), column, None)
            numbers = replace(self, columns={position: column}).cast(position, np.dtype(np.float64))
            for row, number in zip(maps, numbers.tolist(), strict=True):
                if not math.isnan(number):
                    row[name] = number
        return maps


def _codes(column: pa.Array | pa.ChunkedArray, stored: StoredColumn, decimal: str) -> pa.Array:
    """Null for a gap, and for a value that is no category."""
    dtype, kind = (STRING, pa.string()) if stored.is_text else (np.dtype(np.float64), pa.float64())
    distinct = pc.dictionary_encode(plain(column), null_encoding="encode")
    try:
        values = cast_column(distinct.dictionary, dtype, decimal)
    except CellError as error:
        raise CellError(pc.index(distinct.indices, error.row).as_py(), str(error)) from None
    values = pa.array(values, kind, mask=distinct.dictionary.is_null().to_numpy(zero_copy_only=False))
    return pc.index_in(values, value_set=pa.array(np.array(stored.categories, dtype), kind)).take(distinct.indices)


def _list_faults(column: pa.Array, search: Callable[[pa.Array], dict[int, str]]) -> dict[int, str]:
    """Lists are held to the most usual length, which the first of them may lack."""
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    usual = int(np.bincount(lengths, lengths > 0).argmax()) if len(lengths) else 0
    even = np.flatnonzero(lengths == usual)
    faults = {int(row): f"a list has {lengths[row]} values, not {usual}." for row in np.flatnonzero(lengths != usual)}
    return faults | {int(even[row]): reason for row, reason in search(column.take(even)).items()}


def _cast_lists(column: pa.Array, dtype: DType) -> Tensor:
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    length = int(lengths[0]) if len(lengths) else 0
    if (uneven := (lengths != length) | (lengths == 0)).any():
        raise CellError(int(uneven.argmax()), f"is not a list of {length or 'one or more'} values")
    items = plain(column.flatten())
    try:
        values = _cast_lists(items, dtype) if is_list(items.type) else cast_column(items, dtype)
    except CellError as error:
        raise CellError(error.row // max(length, 1), f"holds a value that {error}") from None
    return values.reshape(len(column), values.size // max(len(column), 1))


def _shaped(matrix: Tensor, info: ValueInfo) -> Tensor:
    sizes, (count, width) = row_shape(info), matrix.shape
    known = math.prod(filter(None, sizes))
    if count and (sizes.count(None) > 1 or width % known or width_of(info) not in (None, width)):
        raise FeedError(f"The input {quoted(info.name)} is {info.type}, which rows of {width} values cannot fill.")
    return matrix.reshape(count, *(width // known if size is None else size for size in sizes))
