"""Sines and cosines of hours, months and the like, to NumPy's last bit.

The sines of 2 and of 10 o'clock differ by rounding alone, and LightGBM splits between them. So what a function makes
of a small whole number is also computed here, and a sine or cosine of it is looked up.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.converting.arithmetic import looked_up
from onnxloom.converting.features import Column, Tabulated
from onnxloom.converting.writer import FLOAT64, INT64, where

# The minutes of a day.
_LARGEST = 1440


def with_table(result: Column, ufunc: np.ufunc, operands: Sequence[Any]) -> Column:
    """`result` is the `ufunc` of the `operands`, of which one is a Column and the others are constants."""
    (column,) = (x for x in operands if isinstance(x, Column))
    kind = column.matrix.dtype if column.kind is None else column.kind
    source, values = column.tabulated or Tabulated(column, np.arange(_LARGEST + 1).astype(kind))
    with np.errstate(all="ignore"):
        values = ufunc(*(values if x is column else x for x in operands))
    if ufunc in (np.sin, np.cos):
        cells, computed = source.alone().astype(FLOAT64), result.alone()
        places = where(abs(cells - _LARGEST / 2) > _LARGEST / 2, 0, where(cells.op("IsNaN"), 0, cells)).op("Floor")
        exact = looked_up(values.astype(computed.dtype), places.astype(INT64))
        result = Column(where(places.equals(cells), exact, computed), 0, kind=result.kind)
    return result._replace(tabulated=Tabulated(source, values))
