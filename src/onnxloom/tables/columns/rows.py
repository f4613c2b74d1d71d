"""A run of a table's rows, and the feeds that it makes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxloom.errors import FeedError, quoted
from onnxloom.graph.model import ValueInfo
from onnxloom.tables.columns.cells import CellError, cast_column, is_list, is_text, plain
from onnxloom.tables.columns.matching import Binding, row_shape, width_of
from onnxloom.values import STRING, DType, MapType, Tensor, TensorType, Value

_NUMBER = r"^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*$"


@dataclass(frozen=True)
class Rows:
    """The columns that `binding` uses, by position. `place` words a row's number for a message."""

    binding: Binding
    columns: Mapping[int, pa.Array | pa.ChunkedArray]
    place: Callable[[int], str]
    first: int = 0
    decimal: str = "."

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def split(self, size: int) -> list["Rows"]:
        """Runs of at most `size` rows; always one at least."""
        if len(self) <= size:
            return [self]
        return [
            replace(self, columns={p: c.slice(start, size) for p, c in self.columns.items()}, first=self.first + start)
            for start in range(0, len(self), size)
        ]

    def feeds(self) -> dict[str, Value]:
        return {info.name: self._feed(info, positions) for info, positions in self.binding.inputs}

    def cast(self, position: int, dtype: DType) -> Tensor:
        """One column as `dtype`: a vector, or a matrix if its cells are lists."""
        column = self.columns[position]
        # Text stays in its chunks, because the numbers that it holds are cheaper to join.
        column = column if column.type == pa.string() else plain(column)
        try:
            return _cast_lists(column, dtype) if is_list(column.type) else cast_column(column, dtype, self.decimal)
        except CellError as error:
            cell = column[error.row].as_py()
            value = "an empty cell" if cell is None else quoted(cell)
            where = f"{self.place(self.first + error.row)}, column {quoted(self.binding.names[position])}"
            raise FeedError(f"In {where}: {value} {error}.") from None

    def _feed(self, info: ValueInfo, positions: tuple[int, ...]) -> Value:
        if isinstance(info.type, MapType):
            return self._maps(positions)
        assert isinstance(info.type, TensorType) and info.type.dtype is not None
        parts = [self.cast(position, info.type.dtype) for position in positions]
        if any(part.ndim > 1 for part in parts) or len(parts) == 1:
            matrix = np.column_stack(parts)
        else:
            # Stacked as rows and then turned, which is kinder to the cache than filling columns.
            matrix = np.ascontiguousarray(np.array(parts).T)
        return _shaped(matrix, info)

    def _maps(self, positions: tuple[int, ...]) -> list[dict[str, float]]:
        """A dict per row, with the keys of scikit-learn's DictVectorizer: `name` for numbers, `name=text` for text."""
        maps: list[dict[str, float]] = [{} for _ in range(len(self))]
        for position in positions:
            name, column = self.binding.names[position], plain(self.columns[position])
            if is_text(column.type):
                for row, text in zip(maps, self.cast(position, STRING), strict=True):
                    row[f"{name}={text}"] = 1.0
                column = pc.if_else(pc.match_substring_regex(column, _NUMBER), column, None)
            numbers = replace(self, columns={position: column}).cast(position, np.dtype(np.float64))
            for row, number in zip(maps, numbers.tolist(), strict=True):
                if not math.isnan(number):
                    row[name] = number
        return maps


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
