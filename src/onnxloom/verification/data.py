"""The rows to verify, as the estimator takes them and as the file does."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import scipy.sparse

from onnxloom.converting.column_kinds import known_gaps
from onnxloom.converting.estimator import Step, call, feature_names
from onnxloom.converting.trees.libraries import category_codes, is_users
from onnxloom.errors import FeedError, listed, quoted
from onnxloom.executable.column_names import NameIndex
from onnxloom.graph.model import ValueInfo
from onnxloom.tables.columns.cells import CellError, cast_column
from onnxloom.tables.columns.matching import Request, row_shape, width_of
from onnxloom.tables.columns.stored import NamedInput, StoredColumn, gap_texts, stored_columns
from onnxloom.tables.reading.frames import frame_of, is_instance
from onnxloom.tables.reading.records import records_of
from onnxloom.values import MapType, Tensor, TensorType, Value

_TRIAL_ROWS = 20

# Given a column's number and its cells, gives other cells of the same type, or None to leave them.
Change: TypeAlias = Callable[[int, Tensor], Tensor | None]


@dataclass(frozen=True)
class Data(ABC):
    """`native` has the estimator's columns, in its order. `columns` is empty if nothing names them."""

    native: Any
    columns: tuple[StoredColumn, ...]

    def __len__(self) -> int:
        return self.native.shape[0]

    @abstractmethod
    def take(self, rows: Tensor) -> Self: ...

    @abstractmethod
    def vectors(self) -> list[Tensor]: ...

    @abstractmethod
    def changed(self, change: Change) -> Self: ...

    @abstractmethod
    def filled(self, columns: Sequence[int], cell: float) -> Self:
        """With the `cell` in all rows of those columns. Whole numbers become floats for it."""

    @abstractmethod
    def feeds(self, inputs: Sequence[ValueInfo]) -> dict[str, Value]: ...

    def for_estimator(self) -> Any:
        return self.native

    def kept(self, rows: Tensor) -> dict[str, list[Any]]:
        return {}

    def ids(self) -> dict[str, list[Any]]:
        """What each row goes by in the report's table."""
        return {}

    def is_float32(self) -> bool:
        """Whether a float32 input loses nothing of these rows."""
        numbers = (vector for vector in self.vectors() if vector.dtype.kind in "fiu")
        with np.errstate(over="ignore"):
            return all(np.array_equal(vector.astype(np.float32), vector, equal_nan=True) for vector in numbers)

    def stored(self, inputs: Sequence[ValueInfo]) -> dict[str, Sequence[StoredColumn]]:
        """What a file with `inputs` should know. Inputs of one column each are named after theirs already."""
        fits = len(inputs) == 1 and isinstance(inputs[0].type, TensorType) and len(self.columns) > 1
        return {inputs[0].name: self.columns} if fits and width_of(inputs[0]) in (None, len(self.columns)) else {}


class ArrayData(Data):
    """A dense or sparse array, which both sides take by position."""

    def take(self, rows: Tensor) -> Self:
        return replace(self, native=self.native[rows])

    def _dense(self) -> Tensor:
        return self.native.toarray() if scipy.sparse.issparse(self.native) else self.native.reshape(len(self), -1)

    def vectors(self) -> list[Tensor]:
        return list(self._dense().T)

    def changed(self, change: Change) -> Self:
        dense = self._dense().copy()
        for number, vector in enumerate(dense.T):
            if (cells := change(number, vector)) is not None:
                dense[:, number] = cells
        return self._from_dense(dense)

    def filled(self, columns: Sequence[int], cell: float) -> Self:
        kind = self.native.dtype.kind
        dense = self._dense().astype(self.native.dtype if kind == "f" else np.float64 if kind in "iub" else object)
        dense[:, list(columns)] = cell
        return self._from_dense(dense)

    def _from_dense(self, dense: Tensor) -> Self:
        sparse = scipy.sparse.issparse(self.native)
        return replace(self, native=type(self.native)(dense) if sparse else dense.reshape(self.native.shape))

    def feeds(self, inputs: Sequence[ValueInfo]) -> dict[str, Value]:
        if isinstance(inputs[0].type, MapType):
            return {inputs[0].name: [_vectorized(record) for record in self.native]}
        dense, feeds = self._dense(), {}
        widths = [width_of(info) or (dense.shape[1] if len(inputs) == 1 else 1) for info in inputs]
        if sum(widths) != dense.shape[1]:
            raise FeedError(f"The model takes {sum(widths)} columns, and the array has {dense.shape[1]}.")
        for info, part in zip(inputs, np.split(dense, np.cumsum(widths)[:-1], axis=1), strict=True):
            assert isinstance(info.type, TensorType) and info.type.dtype is not None
            try:
                column = pa.array(part.ravel(), from_pandas=True)
                cells = cast_column(column, info.type.dtype)
            except (CellError, pa.ArrowException) as error:
                raise FeedError(f"The array does not fit the input {quoted(info.name)}: a cell {error}.") from None
            if len(texts := gap_texts(info)) == part.shape[1]:
                cells = np.where(column.is_null().to_numpy(zero_copy_only=False), np.tile(texts, len(part)), cells)
            feeds[info.name] = cells.reshape(len(dense), *(size or -1 for size in row_shape(info)))
        return feeds


@dataclass(frozen=True)
class FrameData(Data):
    """A pandas frame. `order` is that of the user's table, and `rest` has the columns to keep.

    `as_array` is 1 or 2 for an estimator that was fitted on an array of that rank.
    """

    order: tuple[int, ...]
    rest: Any
    as_array: int

    def take(self, rows: Tensor) -> Self:
        return replace(self, native=self.native.iloc[rows])

    def vectors(self) -> list[Tensor]:
        def vector(series: Any) -> Tensor:
            if isinstance(series.dtype, np.dtype):
                return series.to_numpy()
            return series.to_numpy(np.float64 if series.dtype.kind == "f" else object, na_value=np.nan)

        return [
            vector(series.astype(object) if series.dtype == "category" else series) for _, series in self.native.items()
        ]

    def changed(self, change: Change) -> Self:
        frame = self.native.copy()
        for number, vector in enumerate(self.vectors()):
            if (cells := change(number, vector)) is not None:
                series = frame.iloc[:, number]
                column = type(series)(cells, index=frame.index, dtype=cells.dtype)
                if series.dtype == "category":
                    series = series.cat.add_categories(column[~column.isin(series.cat.categories)].dropna().unique())
                frame.isetitem(number, column.astype(series.dtype))
        return replace(self, native=frame)

    def filled(self, columns: Sequence[int], cell: float) -> Self:
        frame = self.native.copy()
        for number in columns:
            series = frame.iloc[:, number]
            dtype = np.float64 if series.dtype.kind in "iub" else series.dtype
            frame.isetitem(number, type(series)(cell, index=frame.index, dtype=dtype))
        return replace(self, native=frame)

    def for_estimator(self) -> Any:
        if self.as_array:
            return self.native.to_numpy() if self.as_array == 2 else self.native.iloc[:, 0].to_numpy()
        return self.native

    def kept(self, rows: Tensor) -> dict[str, list[Any]]:
        return {str(name): series.iloc[rows].tolist() for name, series in self.rest.items()}

    def ids(self) -> dict[str, list[Any]]:
        return {name: cells.to_pylist() for name, cells in frame_of(self.rest).ids(range(self.rest.shape[1])).items()}

    def feeds(self, inputs: Sequence[ValueInfo]) -> dict[str, Value]:
        """As `score` feeds the table. Text, which a numeric input cannot take at all, goes by its codes."""
        if self.stored(inputs) and not stored_columns(inputs[0]):
            columns = (self.columns[number] for number in self.order)
            inputs = with_columns(inputs, [c if c.is_text else StoredColumn(c.name) for c in columns])
        table = self.native.iloc[:, list(self.order)].set_axis([self.columns[n].name for n in self.order], axis=1)
        return frame_of(table).rows(Request.of(inputs, None, None)).feeds()


def with_columns(inputs: Sequence[ValueInfo], columns: Sequence[StoredColumn]) -> list[ValueInfo]:
    only = inputs[0] if isinstance(inputs[0], NamedInput) else NamedInput(inputs[0].name, inputs[0].type)
    return [replace(only, columns=tuple(columns))]


def data_of(table: Any, keep: Sequence[str], steps: Sequence[Step], takes_maps: bool) -> Data:
    first = steps[0].estimator
    names, records = feature_names(first), records_of(table)
    if isinstance(table, str | os.PathLike):
        raise FeedError("The table must be in memory, as the estimator takes it. Read the file as you did to train.")
    if takes_maps or (records is None and not isinstance(table, Mapping) and not _is_frame(table)):
        if takes_maps and records is None:
            table = _as_pandas(table, None).drop(columns=list(keep)).to_dict("records")
        elif keep:
            raise FeedError("An array has no named columns for `keep`. Pass a data frame.")
        array = table.tocsr() if scipy.sparse.issparse(table) else np.asarray(table)
        if not array.ndim:
            raise FeedError(f"The table must be a data frame or an array, not a {type(table).__name__}.")
        codes = category_codes(first, {})
        return ArrayData(array, _columns(names or (), codes))
    frame = _as_pandas(table, records)
    index = NameIndex([str(name) for name in frame.columns])
    kept = [_position(index, name, "`keep` names") for name in keep]
    others = [position for position in range(frame.shape[1]) if position not in kept]
    used = [_position(index, name, "the estimator was fitted on") for name in names] if names else others
    native = frame.iloc[:, used]
    if names:
        gaps = known_gaps(*(step.estimator for step in steps))
        with_none = [number for number, name in enumerate(names) if gaps.get(name, "") is None]
        native = _holding_none(native, with_none, has_nulls=frame is not table and _is_frame(table))
    dtypes = enumerate(native.dtypes)
    codes = category_codes(first, {n: list(dtype.categories) for n, dtype in dtypes if dtype == "category"})
    for number, categories in codes.items():
        series = native.iloc[:, number].astype("category")
        native = native.copy(deep=False)
        native.isetitem(number, series.cat.set_categories(categories))
    columns = _columns([index.names[position] for position in used], codes)
    rank = 0 if names or codes or _takes_frames(first, native) else 1 if hasattr(first, "build_analyzer") else 2
    order = tuple(np.argsort(used).tolist())
    return FrameData(native.set_axis(names, axis=1) if names else native, columns, order, frame.iloc[:, kept], rank)


def _holding_none(frame: Any, columns: Sequence[int], has_nulls: bool) -> Any:
    """Of pandas' types only objects can. A null of Polars or Arrow is None to scikit-learn, and NaN once in pandas."""
    frame = frame.copy(deep=False)
    for number in columns:
        series = frame.iloc[:, number]
        if series.dtype.kind == "O" and (has_nulls or not series.hasnans):
            frame.isetitem(number, series.astype(object).where(series.notna(), None))
    return frame


def _takes_frames(first: Any, frame: Any) -> bool:
    """A transformer of the user's need not record that it was fitted on one."""
    if not is_users(first) or not hasattr(first, "transform") or hasattr(first, "build_analyzer"):
        return False
    try:
        call(first, "transform", frame[:_TRIAL_ROWS].copy())
    except Exception:
        return False
    return True


def _is_frame(table: Any) -> bool:
    frames = is_instance(table, "pandas", "DataFrame") or is_instance(table, "polars", "DataFrame")
    return frames or isinstance(table, pa.Table | pa.RecordBatch)


def _as_pandas(table: Any, records: Any) -> Any:
    if is_instance(table, "pandas", "DataFrame"):
        return table
    if hasattr(table, "to_pandas"):
        return table.to_pandas()
    import pandas

    return pandas.DataFrame(table if records is None else records)


def _position(index: NameIndex, name: str, why: str) -> int:
    positions = index.exactly(name) or index.fitting(name)
    if len(positions) != 1:
        count = "more than one column" if positions else "no column"
        raise FeedError(
            f"The table has {count} {quoted(name)}, which {why}. Its columns are {listed(index.names, 60)}."
        )
    return positions[0]


def _columns(names: Sequence[str], codes: Mapping[int, list[Any]]) -> tuple[StoredColumn, ...]:
    def plain(categories: list[Any]) -> tuple[Any, ...]:
        values = [value.item() if isinstance(value, np.generic) else value for value in categories]
        return tuple(values if all(isinstance(value, int | float) for value in values) else map(str, values))

    return tuple(StoredColumn(name, plain(codes[n]) if n in codes else None) for n, name in enumerate(names))


def _vectorized(record: Mapping[str, Any]) -> dict[str, float]:
    """With the keys that scikit-learn's DictVectorizer gives."""
    pairs = ((f"{key}={value}", 1.0) if isinstance(value, str) else (key, value) for key, value in record.items())
    return {key: math.nan if value is None else float(value) for key, value in pairs}
