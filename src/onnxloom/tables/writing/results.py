"""A model's outputs as the columns of a table."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from onnxloom.errors import FeedError, RunError, listed, quoted
from onnxloom.tables.writing.labels import Labels
from onnxloom.values import STRING, Tensor, Value, is_float, type_of


def has_rows(value: Value, count: int) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype.kind == "c":
        return False
    # Some exporters write a label as [1, N], or squeeze the result of a single row.
    return value.shape[:1] == (count,) or value.shape == (1, count) or count == 1


def as_rows(name: str, value: Value, count: int) -> Tensor:
    """An output as a matrix of `count` rows."""
    if has_rows(value, count):
        return value.reshape(count, value.size // count if count else math.prod(value.shape[1:]))
    raise RunError(
        f"The output {quoted(name)} is {type_of(value)}, which does not give a table's row for each of the {count} "
        "rows fed. Choose the other outputs with `outputs`."
    )


def result_names(matrices: Mapping[str, Tensor], labels: Mapping[str, Labels], prefix: str = "") -> list[str]:
    names = []
    for name, matrix in matrices.items():
        width = matrix.shape[1]
        suffixes = labels[name] if len(labels.get(name, ())) == width else range(width) if width != 1 else None
        names += [prefix + name] if suffixes is None else [f"{prefix}{name}_{suffix}" for suffix in suffixes]
    return names


def result_table(matrices: Mapping[str, Tensor], labels: Mapping[str, Labels], prefix: str = "") -> pa.Table:
    columns = [_column(name, vector) for name, matrix in matrices.items() for vector in np.ascontiguousarray(matrix.T)]
    return pa.table(columns, result_names(matrices, labels, prefix))


def check_distinct(kept: Sequence[str], results: Sequence[str]) -> None:
    if len({*kept, *results}) < len(kept) + len(results):
        repeated = [name for name, count in Counter((*kept, *results)).items() if count > 1]
        advice = "Rename the results with `prefix`" if set(repeated) & set(kept) else "Choose with `outputs`"
        raise FeedError(f"The result would have more than one column named {listed(repeated)}. {advice}.")


def widened(array: Tensor) -> Tensor:
    """The small types of ml_dtypes as ones that NumPy's files and Arrow know."""
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.float32 if is_float(array.dtype) else np.int8)


def _column(name: str, vector: Tensor) -> pa.Array:
    if vector.dtype == STRING:
        try:
            return pa.array(vector, pa.string())
        except UnicodeError:
            raise RunError(f"The output {quoted(name)} holds bytes that are not UTF-8 text.") from None
    return pa.array(vector.astype(np.float32) if vector.dtype == np.float16 else widened(vector))
