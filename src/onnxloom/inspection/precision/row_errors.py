"""Values row by row, where a row is one of the samples in a batch of feeds."""

from typing import Any

import numpy as np

from onnxloom.inspection.comparing.differences import absolute_errors, typical_size
from onnxloom.inspection.values import elements
from onnxloom.values import Tensor, Value, is_float


def by_row(value: Value, n_rows: int) -> Tensor:
    """`value` with its first axis of length `n_rows` in front. If it has none, every row gets the whole of it."""
    array = value if isinstance(value, np.ndarray) else elements(value)
    if n_rows in array.shape:
        return np.moveaxis(array, array.shape.index(n_rows), 0)
    return np.broadcast_to(array, (n_rows, *array.shape))


def row_of(value: Value, n_rows: int, row: int) -> Any:
    """One row as plain Python, and a row of one element as that element."""
    part = by_row(value, n_rows)[row, ...]
    return part.item() if part.size == 1 else part.tolist()


def row_errors(value: Value, reference: Value, n_rows: int, alone: bool = False) -> Tensor:
    """The largest error in each row, relative to the row's size or, if larger and unless `alone`, a typical element's.

    Integers and text are off by 1 if they differ at all, and so is a value of another shape.
    """
    value, reference = (item if isinstance(item, np.ndarray) else elements(item) for item in (value, reference))
    if value.shape != reference.shape:
        return np.ones(n_rows)
    if value.size == 0:
        return np.zeros(n_rows)

    def largest(array: Tensor) -> Tensor:
        rows = by_row(array, n_rows) if n_rows in array.shape else array[None]
        return np.broadcast_to(rows.max(axis=tuple(range(1, rows.ndim))), n_rows).astype(np.float64)

    if not is_float(reference.dtype):
        return largest(np.asarray(value != reference))
    reference = reference.astype(np.float64, copy=False)
    errors = largest(absolute_errors(value.astype(np.float64, copy=False), reference))
    sizes = np.maximum(largest(np.nan_to_num(np.abs(reference), posinf=0)), 0 if alone else typical_size(reference))
    return np.minimum(errors / np.where(sizes > 0, sizes, 1), 1)
