"""NumPy's universal functions, in the types that NumPy gives their results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxloom.converting.arithmetic import divided, expm1, log1p, truncated
from onnxloom.converting.features import Column, columns_of, in_type, joined
from onnxloom.converting.tracing.cycles import with_table
from onnxloom.converting.tracing.dates import is_time, time_ufunc
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import BOOL, FLOAT64, Matrix, elementwise, where
from onnxloom.values import DType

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
    "floor_divide": lambda x, y: divided(x, y)[0],
    "remainder": lambda x, y: divided(x, y)[1],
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


class Cells(list[Column]):
    """An operand that is columns of the graph, and no constant."""

    def matrix(self) -> Matrix:
        if len(self) == 1:
            return self[0].alone()
        return joined(self, np.result_type(*{column.matrix.dtype for column in self}))

    @property
    def kinds(self) -> set[DType]:
        return {column.matrix.dtype if column.kind is None else column.kind for column in self}


def applied(ufunc: np.ufunc, operands: Sequence[Any]) -> list[Column]:
    """The columns of a frame each keep their own type."""
    if not any(ufunc.__name__ in known for known in (_OPERATORS, _LOGIC, _EXACT, _CURVED)):
        raise UnreadableError(f"its function calls {ufunc.__name__}, which has no equal in ONNX")
    own = [x for x in operands if isinstance(x, Cells)]
    width = max(map(len, own))
    has_times = any(column.is_time for x in own for column in x) or any(map(is_time, operands))
    if width > 1 and (has_times or any(len(x.kinds) > 1 for x in own)):
        return [cell for place in range(width) for cell in applied(ufunc, [_part(x, place) for x in operands])]
    if has_times:
        return [time_ufunc(ufunc, [x[0] if isinstance(x, Cells) else x for x in operands], _computed)]
    result = _computed(ufunc, [x.matrix() if isinstance(x, Cells) else x for x in operands])
    if result.dtype == BOOL:
        return columns_of(result)
    examples = [np.ones(1, x.kinds.pop()) if isinstance(x, Cells) else x for x in operands]
    with np.errstate(all="ignore"):
        cells = typed(result, ufunc(*examples).dtype)
    if len(own) > 1 or any(np.ndim(x) for x in operands if x is not own[0]):
        return cells
    pairs = zip(cells, own[0], strict=True)
    return [with_table(cell, ufunc, [column if x is own[0] else x for x in operands]) for cell, column in pairs]


def typed(x: Matrix, kind: DType) -> list[Column]:
    """Whole numbers stay floats in the graph. One that is too large for its `kind` wraps around."""
    if kind.kind in "iu" and kind.itemsize < FLOAT64.itemsize:
        x, period = x.astype(FLOAT64), 2.0 ** (8 * kind.itemsize)
        x = x - ((x - np.iinfo(kind).min) / period).op("Floor") * period
    elif kind.kind in "fb":
        x = in_type(x, kind)
    return [column._replace(kind=kind) for column in columns_of(x)]


def _part(operand: Any, place: int) -> Any:
    if isinstance(operand, Cells):
        return Cells([operand[place % len(operand)]])
    return np.ravel(operand)[place : place + 1] if np.size(operand) > 1 else operand


def _computed(ufunc: np.ufunc, operands: Sequence[Any]) -> Matrix:
    name = ufunc.__name__
    if name in _LOGIC:
        if name.startswith(("bitwise", "invert")) and any(x.dtype != BOOL for x in operands):
            raise UnreadableError("its function works on the bits of numbers")
        return elementwise(_LOGIC[name], *(x.astype(BOOL) for x in operands))
    if name in _CURVED:
        return _CURVED[name](*(x.astype(FLOAT64) if isinstance(x, Matrix) else x for x in operands))
    operands = [x.astype(FLOAT64) if isinstance(x, Matrix) and x.dtype == BOOL else x for x in operands]
    return _EXACT[name](*operands) if name in _EXACT else elementwise(_OPERATORS[name], *operands)
