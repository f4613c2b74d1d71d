"""pandas, Polars and Arrow tables, seen through one interface. Neither pandas nor Polars is imported for another."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from onnxloom.errors import FeedError, quoted
from onnxloom.executable.record_keys import Records, check_keys, keys_of
from onnxloom.tables.columns.cells import is_list
from onnxloom.tables.columns.matching import Binding, Request, bind
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.reading.records import PLAIN, records_of


class Frame(ABC):
    def __init__(self, native: Any, names: Sequence[object]) -> None:
        self.native = native
        self.names = tuple(map(str, names))

    @abstractmethod
    def column(self, position: int) -> pa.Array | pa.ChunkedArray: ...

    @abstractmethod
    def holds_lists(self, position: int) -> bool: ...

    @abstractmethod
    def joined(self, kept: Sequence[int], results: pa.Table) -> Any:
        """A table of the native kind: the `kept` columns, untouched, and then `results`."""

    def narrowed(self, kept: Sequence[int], count: int) -> "Frame":
        """The `kept` columns of these `count` rows, and then an empty one, so that the rows stay in any case."""
        return frame_of(self.joined(kept, pa.table({"": pa.nulls(count)})))

    def ids(self, kept: Iterable[int]) -> dict[str, pa.Array | pa.ChunkedArray]:
        """What the rows go by in a report: the `kept` columns, and an index that says more than their positions."""
        return {self.names[position]: self.column(position) for position in kept}

    def place(self, row: int) -> str:
        return f"row {row} (counting from 0)"

    @property
    def lists(self) -> tuple[int, ...]:
        return tuple(position for position in range(len(self.names)) if self.holds_lists(position))

    def rows(self, request: Request) -> Rows:
        return self.bound(bind(request, self.names, self.lists))

    def bound(self, binding: Binding) -> Rows:
        return Rows(binding, {position: self.column(position) for position in binding.fed}, self.place)


class ArrowFrame(Frame):
    def __init__(self, native: pa.Table | pa.RecordBatch) -> None:
        super().__init__(native, native.schema.names)

    def column(self, position: int) -> pa.Array | pa.ChunkedArray:
        return self.native.column(position)

    def holds_lists(self, position: int) -> bool:
        return is_list(self.native.field(position).type)

    def joined(self, kept: Sequence[int], results: pa.Table) -> pa.Table | pa.RecordBatch:
        schema = pa.schema([*map(self.native.field, kept), *results.schema])
        batch = isinstance(self.native, pa.RecordBatch)
        added = [column.combine_chunks() if batch else column for column in results.columns]
        return type(self.native).from_arrays([*map(self.column, kept), *added], schema=schema)


class PandasFrame(Frame):
    def __init__(self, native: Any) -> None:
        super().__init__(native, native.columns)
        self._dtypes = list(native.dtypes)

    def column(self, position: int) -> pa.Array | pa.ChunkedArray:
        series = self.native.iloc[:, position]
        if hasattr(series, "sparse"):
            series = series.sparse.to_dense()
        try:
            return pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):
            # Cells of mixed types go by their text, which the input's type then casts or refuses.
            return pa.array([str(cell) for cell in series], pa.string(), mask=series.isna().to_numpy())

    def holds_lists(self, position: int) -> bool:
        dtype = self._dtypes[position]
        if hasattr(dtype, "pyarrow_dtype"):
            return is_list(dtype.pyarrow_dtype)
        if dtype.name != "object":
            return False
        # With no rows to tell, as in Dask's description of a frame, they may be lists.
        return not len(self.native) or _is_vector(self.native.iat[0, position])

    def joined(self, kept: Sequence[int], results: pa.Table) -> Any:
        # Joined by position, because an index may repeat its labels.
        parts = [self.native.iloc[:, list(kept)].reset_index(drop=True), results.to_pandas()]
        return sys.modules["pandas"].concat(parts if kept else parts[1:], axis=1).set_axis(self.native.index)

    def ids(self, kept: Iterable[int]) -> dict[str, pa.Array | pa.ChunkedArray]:
        index, found = self.native.index, {self.names[position]: self.native.iloc[:, position] for position in kept}
        if index.names != [None]:
            for at, name in enumerate(index.names):
                found.setdefault(f"level_{at}" if name is None else str(name), index.get_level_values(at))
        # An index with no name is often just what a split of the rows has left.
        elif not found and not index.equals(sys.modules["pandas"].RangeIndex(len(index))):
            found["index"] = index.to_flat_index()
        return {name: _as_pandas_shows(cells) for name, cells in found.items()}

    def place(self, row: int) -> str:
        (label,) = self.native.index[row : row + 1].tolist()
        return super().place(row) if str(label) == str(row) else f"row {row} (index {quoted(label)})"


class PolarsFrame(Frame):
    def __init__(self, native: Any) -> None:
        super().__init__(native, native.columns)

    def column(self, position: int) -> pa.Array:
        series = self.native.to_series(position)
        if series.dtype == sys.modules["polars"].Object:
            return _array_of(series.to_list())
        return series.cast(self._for_arrow(series.dtype)).to_arrow()

    def _for_arrow(self, dtype: Any) -> Any:
        """Arrow has no integers of 128 bits. As text they lose nothing."""
        polars = sys.modules["polars"]
        if "Int128" not in str(dtype):
            return dtype
        return polars.List(self._for_arrow(dtype.inner)) if hasattr(dtype, "inner") else polars.String

    def holds_lists(self, position: int) -> bool:
        return hasattr(self.native.to_series(position).dtype, "inner")

    def joined(self, kept: Sequence[int], results: pa.Table) -> Any:
        polars = sys.modules["polars"]
        return polars.DataFrame([*map(self.native.to_series, kept), *polars.from_arrow(results).get_columns()])


class RecordsFrame(Frame):
    """A key that a record lacks is an empty cell."""

    def __init__(self, native: Any, records: Records) -> None:
        self.records, self.keys = records, keys_of(records)
        super().__init__(native, self.keys)

    def column(self, position: int) -> pa.Array:
        return _array_of([record.get(self.keys[position]) for record in self.records])

    def bound(self, binding: Binding) -> Rows:
        check_keys(self.records, self.keys, binding.used)
        return super().bound(binding)

    def holds_lists(self, position: int) -> bool:
        return _is_vector(self.records[0].get(self.keys[position]))

    @property
    def lists(self) -> tuple[int, ...]:
        return () if not self.records or PLAIN.issuperset(map(type, self.records[0].values())) else super().lists

    def joined(self, kept: Sequence[int], results: pa.Table) -> Any:
        rows = zip(*(column.to_pylist() for column in results.columns), strict=True)
        return self.with_results(kept, results.column_names, rows)

    def with_results(self, kept: Sequence[int], names: Sequence[str], results: Iterable[Iterable[Any]]) -> Any:
        keys, rows = [self.keys[position] for position in kept], []
        for record, cells in zip(self.records, results, strict=True):
            rows.append({key: record.get(key) for key in keys} if keys else {})
            rows[-1].update(zip(names, cells, strict=True))
        return rows if self.native is self.records else rows[0]


def _is_vector(cell: object) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1


def _as_pandas_shows(cells: Any) -> pa.Array:
    """Arrow's own text for a date has a time of day, and for a period, a duration or a UUID it is what it stores."""
    shown = cells.astype(str) if cells.dtype.kind in "Mmf" else cells
    pairs = zip(shown.tolist(), cells.isna(), strict=True)
    return pa.array([None if gap else str(cell) for cell, gap in pairs], pa.string())


def _array_of(cells: list[Any]) -> pa.Array:
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        gaps = (cell is None or (isinstance(cell, float) and cell != cell) for cell in cells)
        return pa.array([None if gap else str(cell) for cell, gap in zip(cells, gaps, strict=True)], pa.string())


def is_instance(value: object, module: str, *kinds: str) -> bool:
    """`isinstance`, for a library that is imported already if `value` comes from it."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], kind) for kind in kinds))


def frame_of(table: Any) -> Frame:
    if (records := records_of(table)) is not None:
        return RecordsFrame(table, records)
    if is_instance(table, "pandas", "DataFrame"):
        return PandasFrame(table)
    if is_instance(table, "polars", "DataFrame"):
        return PolarsFrame(table)
    if isinstance(table, pa.Table | pa.RecordBatch):
        return ArrowFrame(table)
    if isinstance(table, Mapping) or hasattr(table, "__arrow_c_stream__"):
        try:
            return ArrowFrame(pa.table(dict(table) if isinstance(table, Mapping) else table))
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise FeedError(f"The {type(table).__name__} does not hold a table's columns: {error}.") from None
    advice = " Call its collect() first." if hasattr(table, "collect") else ""
    raise FeedError(f"A table is a data frame, a dict or a list of dicts, not a {type(table).__name__}.{advice}")
