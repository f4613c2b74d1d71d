"""What one step hands to the next: columns of the graph, beside what the estimator has there for some rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import FLOAT16, FLOAT32, FLOAT64, Matrix, side_by_side
from onnxloom.values import STRING, DType, Tensor

DATE = np.dtype("datetime64[s]")
DURATION = np.dtype("timedelta64[s]")


class Tabulated(NamedTuple):
    """What NumPy gives for a column where `source`, from which alone it is computed, holds 0, 1, 2 and so on."""

    source: "Column"
    values: Tensor


class Column(NamedTuple):
    """In text, the graph has "" where the estimator has `gap`. `is_coded` says that a category is fed as its code.

    `kind` is the estimator's own type for it, where that is not the matrix's. Dates and durations are in seconds.
    """

    matrix: Matrix
    place: int
    gap: Any = np.nan
    is_coded: bool = False
    kind: DType | None = None
    tabulated: Tabulated | None = None

    @property
    def is_time(self) -> bool:
        return self.kind is not None and self.kind.kind in "mM"

    @property
    def is_text(self) -> bool:
        return bool(self.matrix.dtype == STRING)

    def alone(self) -> Matrix:
        if self.is_time:
            raise UnreadableError("it takes dates as they are. Only their parts and differences can be written")
        return self.matrix.take([self.place])


@dataclass(frozen=True, eq=False)
class Features:
    """`sample` is the frame or array itself. It shows the names, the types and whether zeros are stored."""

    columns: Sequence[Column]
    sample: Any

    @property
    def names(self) -> list[Any]:
        return list(getattr(self.sample, "columns", ()))

    @property
    def is_sparse(self) -> bool:
        return bool(scipy.sparse.issparse(self.sample))

    @property
    def dtype(self) -> DType:
        return float_type(self.sample)

    def numbers(self, dtype: Any = None) -> Matrix:
        """By default in the type that scikit-learn computes in."""
        return joined(self.columns, self.dtype if dtype is None else dtype)

    @property
    def precision(self) -> DType:
        """`dtype`, or float16, which NumPy makes of small integers and some steps keep."""
        is_half = set(column_types(self.sample)) == {FLOAT16}
        return FLOAT16 if is_half else self.dtype

    def rounded(self, result: Matrix) -> Matrix:
        """As a step that computes in place leaves it."""
        return in_type(result, self.precision)

    def take(self, places: Sequence[int]) -> "Features":
        sample = self.sample.iloc[:, list(places)] if hasattr(self.sample, "iloc") else self.sample[:, list(places)]
        return Features([self.columns[place] for place in places], sample)


def columns_of(*matrices: Matrix) -> list[Column]:
    return [Column(matrix, place) for matrix in matrices for place in range(matrix.width)]


def joined(columns: Iterable[Column], dtype: Any) -> Matrix:
    parts = []
    for matrix, run in groupby(columns, lambda column: column.matrix):
        if matrix.dtype == STRING:
            raise UnreadableError("it gets a column of text where numbers are needed")
        own = list(run)
        if any(column.is_time for column in own):
            raise UnreadableError("it gets dates where numbers are needed")
        parts.append(matrix.take([column.place for column in own]).astype(dtype))
    if not parts:
        raise UnreadableError("it gets no columns")
    return side_by_side(parts)


def in_type(x: Matrix, dtype: DType) -> Matrix:
    """Runtimes are free to compute float16 with more digits, so such values are kept in float32."""
    return x.astype(FLOAT32).astype(FLOAT16).astype(FLOAT32) if dtype == FLOAT16 else x.astype(dtype)


def column_types(sample: Any) -> list[Any]:
    if hasattr(sample, "iloc") and sample.ndim == 2:
        return list(sample.dtypes)
    array = sample if hasattr(sample, "dtype") else np.asarray(sample)
    return [array.dtype] * int(np.prod(array.shape[1:]))


def float_type(sample: Any) -> DType:
    """float32 if that is the columns' common type, and otherwise float64."""
    if hasattr(sample, "iloc") and sample.ndim == 2:
        kinds = set(sample.dtypes)
        are_plain = all(isinstance(kind, np.dtype) and kind.kind in "fiub" for kind in kinds)
        is_narrow = are_plain and np.result_type(bool, *kinds) == FLOAT32
    else:
        is_narrow = (sample if scipy.sparse.issparse(sample) else np.asarray(sample)).dtype == FLOAT32
    return FLOAT32 if is_narrow else FLOAT64


def is_gap(cell: Any) -> bool:
    # pandas' NA equals neither itself nor anything else, and has no truth value.
    return cell is None or str(cell == cell) != "True"


def holds_text(cells: Tensor) -> bool:
    return cells.dtype.kind in "OU" and any(isinstance(cell, str) for cell in cells.tolist())


def stands_for_gap(cell: Any) -> bool:
    """scikit-learn tells None, NaN and "" apart. To a file they are all the same missing text."""
    return is_gap(cell) or cell == ""


def gap_in(cells: Tensor, otherwise: Any) -> Any:
    """What stands for missing text in a column, if it has any."""
    listed = cells.tolist()
    # Gaps come first, since pandas' NA cannot be compared with "".
    for gap in filter(is_gap, listed):
        return gap
    return "" if "" in listed else otherwise
