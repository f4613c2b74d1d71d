"""A FunctionTransformer's function is called once on a stand-in for its table, which writes down what is done to it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from onnxloom.converting.arithmetic import clip, expm1, log1p, truncated
from onnxloom.converting.conversion import INVERSES, TRANSFORMERS, Conversion, rule
from onnxloom.converting.features import Column, Features, columns_of, joined
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import BOOL, FLOAT32, FLOAT64, Matrix, elementwise, where
from onnxloom.errors import sentence

_OPERATORS = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "sqrt": "Sqrt"},
    **{"absolute": "Abs", "fabs": "Abs", "floor": "Floor", "rint": "Round", "isnan": "IsNaN", "equal": "Equal"},
    **{"less": "Less", "less_equal": "LessOrEqual", "greater": "Greater", "greater_equal": "GreaterOrEqual"},
}
_LOGIC = {"bitwise_and": "And", "logical_and": "And", "bitwise_or": "Or", "logical_or": "Or"}
_LOGIC |= {"invert": "Not", "logical_not": "Not"}
_EXACT: dict[str, Callable[..., Matrix]] = {
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: elementwise("Div", 1, x),
    "ceil": lambda x: -(-x).op("Floor"),
    "trunc": truncated,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "not_equal": lambda x, y: elementwise("Equal", x, y).op("Not"),
    "maximum": lambda x, y: where(elementwise("Less", x, y), y, where(elementwise("GreaterOrEqual", x, y), x, np.nan)),
    "minimum": lambda x, y: where(elementwise("Less", y, x), y, where(elementwise("GreaterOrEqual", y, x), x, np.nan)),
    "floor_divide": lambda x, y: elementwise("Div", x, y).op("Floor"),
    "remainder": lambda x, y: x - elementwise("Div", x, y).op("Floor") * y,
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (np.pi / 180)),
}
# These are computed in float64, and then rounded.
_CURVED: dict[str, Callable[..., Matrix]] = {
    **{name: lambda x, name=name: x.op(name.title()) for name in ("exp", "log", "sin", "cos", "tanh")},
    "log1p": log1p,
    "expm1": expm1,
    "log2": lambda x: x.op("Log") / np.log(2),
    "log10": lambda x: x.op("Log") / np.log(10),
    "exp2": lambda x: elementwise("Pow", 2, x),
    "power": lambda x, y: x * x if np.array_equal(y, 2) else elementwise("Pow", x, y),
    "cbrt": lambda x: where(x < 0, -1.0, 1.0) * abs(x) ** (1 / 3),
    "tan": lambda x: x.op("Sin") / x.op("Cos"),
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "arcsinh": lambda x: where(x < 0, -1.0, 1.0) * log1p(abs(x) + x * x / ((x * x + 1).op("Sqrt") + 1)),
    "expit": lambda x: elementwise("Div", 1, (-x).op("Exp") + 1),
    "logit": lambda x: (x / (1 - x)).op("Log"),
}


class Traced(NDArrayOperatorsMixin):
    """Stands for an array, a frame or one of its columns. What it lacks raises, and the step is refused."""

    def __init__(self, cells: Sequence[Column], names: Sequence[Any] = ()) -> None:
        self.cells, self.columns = list(cells), list(names)

    def matrix(self) -> Matrix:
        if len(self.cells) == 1:
            return self.cells[0].alone()
        return joined(self.cells, np.result_type(*{column.matrix.dtype for column in self.cells}))

    def _holding(self, matrix: Matrix) -> "Traced":
        return Traced(columns_of(matrix), self.columns if matrix.width == len(self.columns) else ())

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> "Traced":
        name, operands = ufunc.__name__, list(map(_operand, inputs))
        if method != "__call__" or options or not any(name in known for known in (_OPERATORS, _LOGIC, _EXACT, _CURVED)):
            raise UnreadableError(f"its function calls {name} in a way that has no equal in ONNX")
        if name in _LOGIC:
            result = elementwise(_LOGIC[name], *(x.astype(BOOL) for x in operands))
        elif name in _CURVED:
            dtype = np.result_type(FLOAT32, *(getattr(x, "dtype", x) for x in operands))
            result = _CURVED[name](*(x.astype(FLOAT64) if isinstance(x, Matrix) else x for x in operands)).astype(dtype)
        else:
            operands = [x.astype(FLOAT64) if isinstance(x, Matrix) and x.dtype == BOOL else x for x in operands]
            result = _EXACT[name](*operands) if name in _EXACT else elementwise(_OPERATORS[name], *operands)
        if out is None:
            return self._holding(result)
        out[0].cells = columns_of(result)
        return out[0]

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> "Traced":
        name = function.__name__
        if name in ("column_stack", "hstack") or (name == "concatenate" and options == {"axis": 1}):
            return Traced([column for part in arguments[0] for column in part.cells])
        if name == "where":
            return self._holding(where(*map(_operand, arguments)))
        if name in ("clip", "round", "reshape", "ravel", "copy", "nan_to_num"):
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

    def __getattr__(self, name: str) -> "Traced":
        if name in ("values", "iloc"):
            return self
        if name in vars(self).get("columns", ()):
            return self[name]
        raise AttributeError(f"'{name}' has no equal in ONNX")

    def __setitem__(self, name: str, value: "Traced") -> None:
        place = self.columns.index(name) if name in self.columns else len(self.columns)
        (column,) = value.cells
        self.cells[place : place + 1], self.columns[place : place + 1] = [column], [name]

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
        return self._holding(truncated(numbers) if kind.kind in "iu" else numbers.astype(kind))

    def clip(self, lower: Any = None, upper: Any = None, **bounds: Any) -> "Traced":
        lower, upper = bounds.get("a_min", bounds.get("min", lower)), bounds.get("a_max", bounds.get("max", upper))
        return self._holding(clip(self.matrix(), _operand(lower), _operand(upper)))

    def round(self, decimals: int = 0) -> "Traced":
        return self._holding((self.matrix() * 10.0**decimals).op("Round") / 10.0**decimals)

    def abs(self) -> "Traced":
        return self._holding(abs(self.matrix()))

    def isna(self) -> "Traced":
        marks = (cell.alone().equals("") if cell.is_text else cell.alone().op("IsNaN") for cell in self.cells)
        return Traced(columns_of(*marks), self.columns)

    def fillna(self, value: Any) -> "Traced":
        pairs = zip(self.isna().cells, self.cells, strict=True)
        filled = (where(gap.alone(), _operand(value), cell.alone()) for gap, cell in pairs)
        return Traced(columns_of(*filled), self.columns)

    def nan_to_num(self, nan: float = 0.0) -> "Traced":
        filled = self.fillna(nan).matrix()
        largest = float(np.finfo(filled.dtype).max)
        return self._holding(clip(filled, -largest, largest))


def _operand(value: Any) -> Any:
    return value.matrix() if isinstance(value, Traced) else np.asarray(value) if np.ndim(value) else value


def _traced(function: Any, options: dict[str, Any] | None, x: Features) -> Sequence[Column]:
    if function is None:
        return x.columns
    # The file may be fed a float32 column as float64, among others.
    narrow = x.dtype == FLOAT32
    try:
        result = function(Traced(columns_of(x.numbers()) if narrow else x.columns, x.names), **options or {})
        return result.cells
    except UnreadableError:
        raise
    except Exception as error:
        raise UnreadableError(f"its function is not plain NumPy arithmetic: {sentence(error).rstrip('.')}") from None


@rule(TRANSFORMERS, "FunctionTransformer")
def function_transformer(conversion: Conversion, step: Any, x: Features) -> Sequence[Column]:
    return _traced(step.func, step.kw_args, x)


@rule(INVERSES, "FunctionTransformer")
def function_inverse(conversion: Conversion, step: Any, x: Features) -> Sequence[Column]:
    return _traced(step.inverse_func, step.inv_kw_args, x)
