"""NumPy's functions that ONNX has no operator for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from onnxloom.converting.writer import FLOAT64, INT64, Matrix, elementwise, where
from onnxloom.graph.model import ML
from onnxloom.values import STRING, Tensor

# Below this, three terms of exp's series are exact in float64.
_SMALL = 1e-5


def clip(x: Matrix, low: Any, high: Any) -> Matrix:
    """NaN stays, which Clip, Min and Max do not promise."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def unless_gap(cells: Matrix, result: Matrix) -> Matrix:
    """For a step that refuses NaN, and whose `result` would hide it."""
    return where(cells.op("IsNaN"), np.nan, result)


def log1p(x: Matrix) -> Matrix:
    rounded = x + 1
    lost = x - (rounded - 1)
    return rounded.op("Log") + where(abs(lost) > 0, lost / rounded, 0)


def expm1(x: Matrix) -> Matrix:
    return where(abs(x) < _SMALL, x + x * x * (x / 6 + 0.5), x.op("Exp") - 1)


def truncated(x: Matrix) -> Matrix:
    return where(x < 0, -(-x).op("Floor"), x.op("Floor"))


def divided(x: Any, y: Any) -> tuple[Matrix, Matrix]:
    """As `np.divmod`, which does not round the quotient first: 1 // 0.1 is 9."""
    quotient, rest = elementwise("Div", x, y), elementwise("Mod", x, y, fmod=1)
    borrows = rest * y < 0
    whole = ((-rest + x) / y).op("Round")
    return where(rest.op("IsNaN"), quotient, where(borrows, whole - 1, whole)), where(borrows, rest + y, rest)


def normalized(x: Matrix, norm: str | None) -> Matrix:
    if norm is None:
        return x
    if norm == "max":
        size = abs(x).op("ReduceMax", x.writer.constant([1], INT64), width=1)
    else:
        size = abs(x).row_sums() if norm == "l1" else (x * x).row_sums().op("Sqrt")
    return x / where(size.equals(0), 1, size)


def codes(x: Matrix, keys: Sequence[Any], values: Any, default: int) -> Matrix:
    """The whole number in `values` for each cell's place among `keys`, which are texts or numbers."""
    if x.dtype == STRING:
        table: dict[str, Any] = {"keys_strings": list(keys)}
    else:
        x = x if x.dtype == INT64 else x.astype(FLOAT64)
        table = {"keys_tensor": numpy_helper.from_array(np.array(keys, x.dtype))}
    table["values_tensor"] = numpy_helper.from_array(np.array(values, INT64))
    table["default_tensor"] = numpy_helper.from_array(np.array([default], INT64))
    return x.op("LabelEncoder", dtype=INT64, domain=ML, **table)


def looked_up(table: Tensor, places: Matrix, **attributes: Any) -> Matrix:
    """A vector's entry for each cell of `places`, or a matrix's row for its one column."""
    writer = places.writer
    name = writer.node("Gather", writer.constant(table), places.name, **attributes)
    found = Matrix(writer, name, table.dtype, places.width)
    return found if table.ndim == 1 else found.reshaped(table.shape[1])


def ranks(x: Matrix, edges: Tensor) -> Matrix:
    """How many of the rising `edges` are at most each cell, by a binary search. NaN gives 0."""
    levels = max(len(edges), 1).bit_length()
    padded = np.full(1 << levels, np.nan)
    padded[1 : len(edges) + 1] = edges
    x, step = x.astype(FLOAT64), 1 << levels - 1
    rank = (x >= padded[step]).astype(INT64) * step
    while step := step // 2:
        further = rank + step
        rank = where(x >= looked_up(padded, further), further, rank)
    return rank


def piecewise(x: Matrix, breaks: Tensor, origins: Tensor, coefficients: Tensor) -> Matrix:
    """Polynomials in the distance from each piece's origin. There is one piece more than there are `breaks`.

    `coefficients` has the highest power first, then an axis for the pieces, and may have one for several results.
    """
    piece = ranks(x, breaks)
    distance = x - looked_up(origins.astype(FLOAT64), piece)
    total = looked_up(coefficients[0], piece)
    for row in coefficients[1:]:
        total = total * distance + looked_up(row, piece)
    return total


def interpolated(x: Matrix, knots: Tensor, values: Tensor) -> Matrix:
    """As `np.interp`."""
    knots, values = knots.astype(FLOAT64), values.astype(FLOAT64)
    gaps = np.diff(knots)
    slopes = np.divide(np.diff(values), gaps, out=np.zeros_like(gaps), where=gaps > 0)
    coefficients = np.array([np.r_[0, slopes, 0], np.r_[values[0], values]])
    return piecewise(x, knots, np.r_[knots[0], knots], coefficients)
