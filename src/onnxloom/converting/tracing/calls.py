"""Calls a function on the stand-in. pandas' own functions take none, so the function sees others under their names."""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from onnxloom.converting.features import DATE, Column, Features, column_types
from onnxloom.converting.tracing.table import Traced
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import FLOAT32, Matrix
from onnxloom.errors import sentence


class TextIsDatesError(Exception):
    """The function parses `matrix`, which is text. It should have been an input of dates."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix


def traced(function: Callable[..., Any], options: Mapping[str, Any], x: Features) -> Sequence[Column]:
    # The file may be fed a narrow column as float64, among others.
    cells = list(map(_in_its_type, x.columns, column_types(x.sample)))
    try:
        return _with_stand_ins(function)(Traced(cells, x.names), **options).cells
    except (UnreadableError, TextIsDatesError):
        raise
    except Exception as error:
        raise UnreadableError(f"its function is not plain NumPy arithmetic: {sentence(error).rstrip('.')}") from None


def _in_its_type(column: Column, kind: Any) -> Column:
    if column.is_time or column.is_text:
        return column
    if kind == FLOAT32 and column.matrix.dtype != FLOAT32:
        return Column(column.alone().astype(FLOAT32), 0)
    if isinstance(kind, np.dtype) and kind.kind == "b":
        return Column(column.alone().astype(kind), 0)
    return column._replace(kind=kind if isinstance(kind, np.dtype) and kind.kind in "fiu" else None)


def _to_datetime(values: Any, *arguments: Any, **options: Any) -> Any:
    if not isinstance(values, Traced):
        import pandas

        return pandas.to_datetime(values, *arguments, **options)
    (column,) = values.cells
    if column.is_text:
        raise TextIsDatesError(column.matrix)
    if column.kind != DATE or options.get("utc") or options.get("dayfirst"):
        raise UnreadableError("its function parses dates that are not written as 2024-01-31, or that have a time zone")
    return values.copy()


def _concat(parts: Sequence[Traced], axis: Any = 0) -> Traced:
    if axis not in (1, "columns"):
        raise UnreadableError("its function mixes rows")
    names = [name for part in parts for name in part.columns or [None] * len(part.cells)]
    return Traced([cell for part in parts for cell in part.cells], names)


class _FrameType(type):
    def __call__(cls, data: Any = None, index: Any = None, columns: Any = None) -> Traced:
        frame = data.copy() if isinstance(data, Traced) else Traced([]).assign(**data or {})
        return frame if columns is None else frame[list(columns)] if frame.columns else Traced(frame.cells, columns)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Traced) and bool(value.columns)


class _Pandas:
    DataFrame = _FrameType("DataFrame", (), {})
    to_datetime = staticmethod(_to_datetime)
    concat = staticmethod(_concat)

    def __getattr__(self, name: str) -> Any:
        import pandas

        return getattr(pandas, name)


def _with_stand_ins(function: Any) -> Any:
    """A copy of the function, and of the others in its module, with globals of their own."""
    if isinstance(function, MethodType):
        return MethodType(_with_stand_ins(function.__func__), function.__self__)
    if not isinstance(function, FunctionType):
        return function
    import pandas

    module, names = function.__globals__, dict[str, Any]()
    stand_ins = {id(getattr(pandas, name)): getattr(_Pandas, name) for name in ("DataFrame", "to_datetime", "concat")}
    stand_ins[id(pandas)] = _Pandas()

    def copied(own: FunctionType) -> FunctionType:
        copy = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
        copy.__kwdefaults__ = own.__kwdefaults__
        return copy

    for name, value in module.items():
        is_beside = isinstance(value, FunctionType) and value.__globals__ is module
        names[name] = copied(value) if is_beside else stand_ins.get(id(value), value)
    return copied(function)
