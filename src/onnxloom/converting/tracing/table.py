"""The stand-in for an array, a frame or one of its columns."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from operator import add, or_
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from onnxloom.converting.arithmetic import clip, codes, looked_up, truncated
from onnxloom.converting.features import DATE, DURATION, Column, columns_of, is_gap, joined
from onnxloom.converting.tracing.dates import Calendar, seconds_of
from onnxloom.converting.tracing.ufuncs import Cells, applied, typed
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import BOOL, FLOAT64, Matrix, where
from onnxloom.values import STRING

# A frame's methods that are operators by another name.
_BY_NAME = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power},
    **{"subtract": np.subtract, "multiply": np.multiply, "divide": np.divide},
    **{
        "eq": np.equal,
        "ne": np.not_equal,
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
    },
}


class Traced(NDArrayOperatorsMixin):
    """What it lacks raises, and the step is refused."""

    # pandas' timestamps then leave their arithmetic to this class.
    __array_priority__ = 1000

    def __init__(self, cells: Sequence[Column], names: Sequence[Any] = ()) -> None:
        self.cells, self.columns = list(cells), list(names)

    def matrix(self) -> Matrix:
        return Cells(self.cells).matrix()

    def _holding(self, result: Matrix | Sequence[Column]) -> "Traced":
        cells = columns_of(result) if isinstance(result, Matrix) else result
        return Traced(cells, self.columns if len(cells) == len(self.columns) else ())

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> "Traced":
        if method != "__call__" or options:
            raise UnreadableError(f"its function calls {ufunc.__name__} in a way that has no equal in ONNX")
        cells = applied(ufunc, [Cells(x.cells) if isinstance(x, Traced) else _operand(x) for x in inputs])
        if out is None:
            return self._holding(cells)
        out[0].cells = cells
        return out[0]

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> "Traced":
        name = function.__name__
        if name in ("column_stack", "hstack") or (name == "concatenate" and options == {"axis": 1}):
            return Traced([column for part in arguments[0] for column in part.cells])
        if name == "where":
            return self._holding(_chosen(*arguments))
        if name in ("clip", "round", "reshape", "ravel", "copy", "nan_to_num", "sum", "mean", "max", "min"):
            return getattr(self, name)(*arguments[1:], **options)
        raise UnreadableError(f"its function calls {name}, which has no equal in ONNX")

    def __array__(self, *arguments: Any, **options: Any) -> Any:
        raise UnreadableError("its function needs the cells themselves")

    __bool__ = __iter__ = __array__

    def __getitem__(self, key: Any) -> "Traced":
        if isinstance(key, tuple):
            if len(key) != 2 or not (key[0] is Ellipsis or (isinstance(key[0], slice) and key[0] == slice(None))):
                raise UnreadableError("its function picks rows")
            places = np.ravel(np.arange(len(self.cells))[key[1]]).tolist()
        else:
            places = [self.columns.index(name) for name in (key if isinstance(key, list) else [key])]
        return Traced([self.cells[place] for place in places], [self.columns[p] for p in places if self.columns])

    def __getattr__(self, name: str) -> Any:
        if name in ("values", "iloc"):
            return self
        if name == "index":
            return None
        if name == "dt" and len(self.cells) == 1 and self.cells[0].is_time:
            return Times(self.cells[0])
        if name in vars(self).get("columns", ()):
            return self[name]
        if name in _BY_NAME:
            return partial(self._operated, _BY_NAME[name])
        raise AttributeError(f"'{name}' has no equal in ONNX")

    def _operated(self, ufunc: np.ufunc, other: Any, axis: Any = None) -> "Traced":
        """The shape of `other` shows the axis."""
        return self.__array_ufunc__(ufunc, "__call__", self, other)

    def __setitem__(self, name: str | list[str], value: Any) -> None:
        if isinstance(name, list):
            for one, cell in zip(name, value.cells, strict=True):
                self[one] = Traced([cell])
            return
        place = self.columns.index(name) if name in self.columns else len(self.columns)
        (column,) = value.cells if isinstance(value, Traced) else columns_of(self._constant(value))
        self.cells[place : place + 1], self.columns[place : place + 1] = [column], [name]

    def _constant(self, value: float) -> Matrix:
        return where(_gaps(self.cells[0]), float(value), float(value))

    def copy(self, *arguments: Any, **options: Any) -> "Traced":
        return Traced(self.cells, self.columns)

    # These change only the container, which the step's real output shows.
    to_numpy = to_frame = toarray = todense = reshape = ravel = squeeze = copy

    def assign(self, **added: Any) -> "Traced":
        result = self.copy()
        for name, value in added.items():
            result[name] = value(result) if callable(value) else value
        return result

    def drop(self, labels: Any = None, *, columns: Any = None, axis: int = 1) -> "Traced":
        dropped = np.ravel(labels if columns is None else columns).tolist()
        return self[[name for name in self.columns if name not in dropped]]

    def astype(self, dtype: Any) -> "Traced":
        if isinstance(dtype, dict) or str(dtype) == "category" or np.dtype(dtype).kind in "OU":
            return self.copy()
        kind, numbers = np.dtype(dtype), joined(self.cells, FLOAT64)
        return self._holding(typed(truncated(numbers) if kind.kind in "iu" else numbers, kind))

    def clip(self, lower: Any = None, upper: Any = None, **bounds: Any) -> "Traced":
        lower, upper = bounds.get("a_min", bounds.get("min", lower)), bounds.get("a_max", bounds.get("max", upper))
        return self._holding(clip(self.matrix(), _operand(lower), _operand(upper)))

    def round(self, decimals: int = 0) -> "Traced":
        return self._holding((self.matrix() * 10.0**decimals).op("Round") / 10.0**decimals)

    def abs(self) -> "Traced":
        return abs(self)

    def isna(self) -> "Traced":
        return Traced(columns_of(*map(_gaps, self.cells)), self.columns)

    def notna(self) -> "Traced":
        return self._holding(applied(np.logical_not, [Cells(self.isna().cells)]))

    isnull, notnull = isna, notna

    def isin(self, values: Iterable[Any]) -> "Traced":
        return reduce(or_, (self.isna() if is_gap(value) else self == value for value in values))

    def between(self, left: Any, right: Any) -> "Traced":
        return (self >= left) & (self <= right)

    def where(self, cond: "Traced", other: Any = np.nan) -> "Traced":
        return self._holding(_chosen(cond, self, other))

    def mask(self, cond: "Traced", other: Any = np.nan) -> "Traced":
        return self.where(~cond, other)

    def replace(self, to_replace: Any, value: Any) -> "Traced":
        return self.mask(self.isin(np.ravel(to_replace).tolist()), value)

    def map(self, numbers: Any) -> "Traced":
        numbers = _as_dict(numbers)
        if not isinstance(numbers, dict) or any(isinstance(value, str) for value in numbers.values()):
            raise UnreadableError("its function calls map with something other than a dict of numbers")
        (column,) = self.cells
        keys = ["" if column.is_text and is_gap(key) else key for key in numbers]
        places = codes(column.alone(), keys, range(len(keys)), len(keys))
        return self._holding(looked_up(np.array([*numbers.values(), np.nan], FLOAT64), places))

    def sum(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        """A frame skips its gaps, and an array does not."""
        _check_axis(axis)
        numbers = self.astype(FLOAT64).fillna(0) if self.columns else self.astype(FLOAT64)
        return reduce(add, (Traced([cell]) for cell in numbers.cells))

    def mean(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self.sum(axis) / (self.notna().sum(axis) if self.columns else len(self.cells))

    def _extreme(self, pick: np.ufunc, axis: Any) -> "Traced":
        _check_axis(axis)
        parts = [Traced([cell]) for cell in self.astype(FLOAT64).cells]
        return reduce(lambda a, b: pick(a.fillna(b), b.fillna(a)) if self.columns else pick(a, b), parts)

    def max(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self._extreme(np.maximum, axis)

    def min(self, axis: Any = None, keepdims: bool = False) -> "Traced":
        return self._extreme(np.minimum, axis)

    def fillna(self, value: Any) -> "Traced":
        """`value` is one for all, or a dict or Series by column."""
        if not isinstance(value := _as_dict(value), dict):
            return Traced([_filled(cell, value) for cell in self.cells], self.columns)
        pairs = zip(self.columns, self.cells, strict=True)
        return Traced([_filled(cell, value[name]) if name in value else cell for name, cell in pairs], self.columns)

    def nan_to_num(self, nan: float = 0.0) -> "Traced":
        filled = self.fillna(nan).matrix()
        largest = float(np.finfo(filled.dtype).max)
        return self._holding(clip(filled, -largest, largest))


def _operand(value: Any) -> Any:
    return value.matrix() if isinstance(value, Traced) else np.asarray(value) if np.ndim(value) else value


def _chosen(condition: Traced, *choices: Any) -> Matrix | list[Column]:
    """As `np.where`. onnxruntime does not choose among booleans, and whole numbers are floats in the graph."""
    values = list(map(_operand, choices))
    if any(isinstance(x, str) or (isinstance(x, Matrix) and x.dtype == STRING) for x in values):
        return where(condition.matrix().astype(BOOL), *values)
    kind = np.result_type(*(x.dtype if isinstance(x, Matrix) else x for x in values))
    numbers = (x.astype(FLOAT64) if isinstance(x, Matrix) else np.asarray(x, FLOAT64) for x in values)
    return typed(where(condition.matrix().astype(BOOL), *numbers), kind)


def _as_dict(value: Any) -> Any:
    import pandas

    return value.to_dict() if isinstance(value, pandas.Series) else value


def _check_axis(axis: Any) -> None:
    if axis not in (1, -1, "columns"):
        raise UnreadableError("its function mixes rows")


def _gaps(column: Column) -> Matrix:
    return column.alone().equals("") if column.is_text else seconds_of(column).astype(FLOAT64).op("IsNaN")


def _filled(column: Column, value: Any) -> Column:
    if column.matrix.dtype == BOOL:
        return column
    if column.is_text and not isinstance(value, str):
        raise UnreadableError("its function fills the gaps of text with something else")
    return Column(where(_gaps(column), _operand(value), column.alone()), 0)


class Times:
    """A column's `dt`."""

    def __init__(self, column: Column) -> None:
        self._kind, self._seconds = column.kind, seconds_of(column)
        self._calendar = Calendar(self._seconds)

    def __getattr__(self, name: str) -> Traced:
        if self._kind == DURATION and name != "days":
            raise AttributeError(f"'{name}' of a duration has no equal in ONNX")
        return Traced(columns_of(self._calendar.days if self._kind == DURATION else self._calendar.part(name)))

    def total_seconds(self) -> Traced:
        return Traced(columns_of(self._seconds))

    def normalize(self) -> Traced:
        return Traced([Column(self._calendar.midnight(), 0, kind=DATE)])

    def isocalendar(self) -> Traced:
        parts = self._calendar.iso()
        return Traced(columns_of(*parts.values()), list(parts))
