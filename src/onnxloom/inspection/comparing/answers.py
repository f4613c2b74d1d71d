"""The source library's saved answers: which output each belongs to, and how it lies beside that output."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnxloom.errors import FeedError, listed, quoted
from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.inspection.comparing.differences import as_array
from onnxloom.inspection.feeding import file_rows, frame_rows, is_frame
from onnxloom.inspection.views.protos import from_bytes
from onnxloom.tables.reading.arrays import ARRAY_SUFFIXES, read_arrays
from onnxloom.tables.writing.labels import class_labels
from onnxloom.values import DType, Tensor, TensorType, Value, is_float

if TYPE_CHECKING:
    from onnxloom.tables.columns.rows import Rows

_OUTPUT_FILE = re.compile(r"output_(\d+)\.(pb|json)")
_FLOAT64 = np.dtype(np.float64)


class SomeClasses(NamedTuple):
    """The probabilities of the classes at `positions`."""

    positions: list[int]
    matrix: Tensor


def answers_by_name(graph: Graph, expected: Any, kept: Collection[str]) -> Mapping[str, Value]:
    """`expected` is a dict, a list in the order of the outputs, a data frame, or one answer."""
    outputs = graph.output_names
    if is_frame(expected):
        expected = _table_answers(graph, frame_rows(expected), None, kept)
    elif not isinstance(expected, Mapping):
        answers = list(expected) if isinstance(expected, list | tuple) else [expected]
        if len(answers) > len(outputs):
            raise FeedError(f"There are {len(answers)} expected answers, and the outputs are {listed(outputs)}.")
        names = [_answered_by(graph, answers[0])] if len(answers) == 1 else outputs
        expected = dict(zip(names, answers, strict=False))
    if not expected:
        raise FeedError("There are no expected answers to compare with.")
    if unknown := [name for name in expected if name not in graph.local_names]:
        raise FeedError(f"The model has no value {listed(unknown)}. Its outputs are {listed(outputs)}.")
    return expected


def read_answers(
    graph: Graph, path: Path, names: Sequence[str] | None, kept: Collection[str], n_rows: int
) -> dict[str, Value]:
    """`names` stands in for the graph's outputs. A table's `kept` columns are no answers."""
    outputs = names or graph.output_names
    if path.is_dir() and (files := {int(m[1]): f for f in path.iterdir() if (m := _OUTPUT_FILE.fullmatch(f.name))}):
        if max(files) >= len(outputs):
            raise FeedError(
                f"{quoted(path)} has an output_{max(files)}, and the model's outputs are {listed(outputs)}."
            )
        return {outputs[number]: _read_file(file) for number, file in files.items()}
    if path.suffix.lower() in ARRAY_SUFFIXES:
        by_position = {f"arr_{number}": name for number, name in enumerate(outputs)}
        found = read_arrays([], path, [*by_position, *outputs])
        if found.keys() - {"arr_0"}:
            return {by_position.get(key, key): array for key, array in found.items()}
        (array,) = (found or read_arrays([ValueInfo(outputs[0])], path)).values()
        return {names[0] if names else _answered_by(graph, array): array}
    runs = file_rows(path)
    # Class labels make a header that looks like data, and data that looks like a header.
    if (surplus := sum(map(len, runs)) - n_rows) in (-1, 1):
        runs = file_rows(path, header=surplus == 1)
    return _table_answers(graph, runs, names, kept)


def side_by_side(result: Value, answer: Value) -> tuple[Value, Value]:
    """A library's `predict` gives [N] where its export gives [N, 1], and whole numbers of whatever type.

    One column beside two classes is the second one's.
    """
    matrix = as_array(result)
    if not isinstance(matrix, np.ndarray) or as_array(answer) is not answer:
        return result, answer
    if isinstance(answer, SomeClasses):
        fits = matrix.ndim == 2 and max(answer.positions) < matrix.shape[1]
        return matrix[:, answer.positions] if fits else matrix, answer.matrix
    answer = np.asarray(answer)
    if matrix.shape[1:] == (2,) and answer.shape in ((len(matrix),), (len(matrix), 1)) and is_float(matrix.dtype):
        matrix = matrix[:, 1]
    is_flattened = answer.ndim == 2 and matrix.ndim > 2 and (len(answer), answer.size) == (len(matrix), matrix.size)
    if is_flattened or answer.squeeze().shape == matrix.squeeze().shape:
        answer = answer.reshape(matrix.shape)
    if answer.dtype.kind in "biuf" and matrix.dtype.kind in "biuf" and is_float(answer.dtype) != is_float(matrix.dtype):
        with np.errstate(invalid="ignore"):
            cast = answer.astype(matrix.dtype)
        return matrix, cast if is_float(matrix.dtype) or np.array_equal(cast, answer) else answer
    return matrix, answer


def _answered_by(graph: Graph, answer: Value) -> str:
    """The first output, unless the answer holds fractions or columns, which a classifier's label cannot."""
    first, classes = graph.output_names[0], class_labels(graph)
    scores = next((name for name in graph.output_names if name in classes), first)
    if scores == first or (dtype := _dtype_of(graph, first)) is None or is_float(dtype):
        return first
    array = np.asarray(as_array(answer))
    return scores if array.dtype.kind == "f" and (array.shape[1:] > (1,) or (array % 1).any()) else first


def _table_answers(
    graph: Graph, runs: Sequence[Rows], names: Sequence[str] | None, kept: Collection[str]
) -> dict[str, Value]:
    """Columns that are named after an output or a class answer that. Otherwise all of them answer one output."""
    binding, classes = runs[0].binding, class_labels(graph)
    columns = {binding.names[position]: position for position in binding.fed if binding.names[position] not in kept}
    if not columns:
        raise FeedError(f"The table of answers has no column but {listed(kept)}.")

    def cast(chosen: Sequence[str], dtype: DType | None) -> Tensor:
        dtype = _FLOAT64 if dtype is None or is_float(dtype) else dtype
        return np.concatenate([np.column_stack([rows.cast(columns[c], dtype) for c in chosen]) for rows in runs])

    found: dict[str, Value] = {}
    for name in names or graph.output_names:
        spare = [column for column in columns if column not in graph.output_names]
        if by_class := _class_columns(spare, classes.get(name, ())):
            found[name] = SomeClasses(list(by_class), cast(list(by_class.values()), None))
        elif name in columns:
            found[name] = cast([name], _dtype_of(graph, name))
    if found:
        return found
    try:
        name = names[0] if names else _answered_by(graph, cast(list(columns), None))
    except FeedError:
        name = graph.output_names[0]
    return {name: cast(list(columns), _dtype_of(graph, name))}


def _class_columns(columns: Sequence[str], labels: Sequence[object]) -> dict[int, str]:
    """By its position, the column of each class that has one: "yes", or "probability_yes"."""
    found = {}
    for column in columns:
        fits = [at for at, label in enumerate(labels) if f"_{column}".endswith(f"_{label}")]
        if fits:
            found[max(fits, key=lambda at: len(str(labels[at])))] = column
    # pandas numbers the columns of an array, and so does the reader of a file with no header. Those are no labels.
    numberings = ([str(at) for at in range(len(columns))], [f"column_{at + 1}" for at in range(len(columns))])
    return {} if list(columns) in numberings else found


def _dtype_of(graph: Graph, name: str) -> DType | None:
    declared = graph.declared_types.get(name)
    return declared.dtype if isinstance(declared, TensorType) else None


def _read_file(path: Path) -> Value:
    try:
        return json.loads(path.read_bytes()) if path.suffix == ".json" else from_bytes(path.read_bytes())
    except (OSError, ValueError, FeedError) as error:
        raise FeedError(f"Cannot read {quoted(path)}: {str(error).rstrip('.')}.") from None
