"""What one step hands to the next: columns of the graph, beside what the estimator has there for some rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import FLOAT32, FLOAT64, Matrix, side_by_side
from onnxloom.values import STRING, DType, Tensor


class Column(NamedTuple):
    """In text, the graph has "" where the estimator has `gap`. `is_coded` says that a category is fed as its code."""

    matrix: Matrix
    place: int
    gap: Any = np.nan
    is_coded: bool = False

    @property
    def is_text(self) -> bool:
        return bool(self.matrix.dtype == STRING)

    def alone(self) -> Matrix:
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
        parts.append(matrix.take([column.place for column in run]).astype(dtype))
    if not parts:
        raise UnreadableError("it gets no columns")
    return side_by_side(parts)


def float_type(sample: Any) -> DType:
    """float32 if that is the columns' common type, and otherwise float64."""
    if hasattr(sample, "iloc") and sample.ndim == 2:
        kinds = set(sample.dtypes)
        is_narrow = all(isinstance(kind, np.dtype) for kind in kinds) and np.result_type(bool, *kinds) == FLOAT32
    else:
        is_narrow = (sample if scipy.sparse.issparse(sample) else np.asarray(sample)).dtype == FLOAT32
    return FLOAT32 if is_narrow else FLOAT64


def is_gap(cell: Any) -> bool:
    # pandas' NA equals neither itself nor anything else, and has no truth value.
    return cell is None or str(cell == cell) != "True"


def holds_text(cells: Tensor) -> bool:
    return cells.dtype.kind in "OU" and any(isinstance(cell, str) for cell in cells.tolist())


def gap_in(cells: Tensor) -> Any:
    """What stands for missing text in a column. scikit-learn tells None, NaN and "" apart."""
    listed = cells.tolist()
    return next(filter(is_gap, listed), "" if "" in listed else np.nan)
