"""Data as feeds whose first axis counts the samples."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxloom.errors import FeedError, listed, quoted
from onnxloom.executable.feeds import checked_feed
from onnxloom.graph.model import ValueInfo
from onnxloom.tables.batches import count_rows, full_batches, take_rows, with_open_rows
from onnxloom.training.data.tables import TableReader, is_table
from onnxloom.training.errors import TrainingError
from onnxloom.values import STRING, Tensor, TensorType

Rows: TypeAlias = dict[str, Tensor]
# For each input, what a table calls the columns that feed it.
ColumnNames: TypeAlias = Mapping[str, Sequence[str]]

_CHUNK_ELEMENTS = 1 << 16
_MOST_CHUNK_ROWS = 4096
_SCORES_AN_ELEMENT = 256


def mask_name(names: Iterable[str]) -> str | None:
    """The input that tells tokens from padding, by the names that exporters give it."""
    return next((name for name in names if name.split(":")[0] in ("attention_mask", "input_mask", "mask")), None)


def spread_rows(rows: Rows, count: int) -> Rows:
    """So many rows, from the first to the last, with repeats if there are fewer."""
    return take_rows(rows, np.linspace(0, count_rows(rows) - 1, count).astype(int))


def chunks(rows: Rows, fixed: int | None, scores: int = 0) -> Iterator[tuple[Tensor | slice, int]]:
    """The rows to run at once, and how many of them count. `fixed` is the only number that the model takes, if any.

    `scores` is the size of a row's result, if that is large.
    """
    count = count_rows(rows)
    if fixed:
        return full_batches(count, fixed)
    # Large rows make large activations, so fewer of them go together.
    elements = sum(math.prod(values.shape[1:]) for values in rows.values())
    size = min(max(1, _CHUNK_ELEMENTS // max(1, elements, scores // _SCORES_AN_ELEMENT)), _MOST_CHUNK_ROWS)
    return ((slice(start, start + size), min(size, count - start)) for start in range(0, count, size))


def rows_in(reader: TableReader, data: Any) -> Rows:
    """`rows_from`, for the reader's inputs, where `data` may be a table too."""
    if reader.inputs and is_table(data, reader.inputs):
        try:
            data = reader.feeds(data)
        except FeedError as error:
            raise TrainingError(str(error)) from None
    return rows_from(reader.inputs, data)


def rows_from(inputs: Sequence[ValueInfo], data: Any) -> Rows:
    """An array or a dict of feeds, checked and cast for `inputs`. A dict may hold other names too."""
    if not inputs:
        raise TrainingError("The value to train or predict does not depend on any input of the model.")
    inputs = [with_open_rows(info) for info in inputs]
    try:
        feeds = data if isinstance(data, Mapping) else _feeds_from_array(inputs, data)
        if missing := [info.name for info in inputs if info.name not in feeds]:
            raise FeedError(f"X has no value for the input {listed(missing)}; it holds {listed(feeds) or 'nothing'}.")
        rows = {info.name: _as_array(checked_feed(info, _shaped(info, feeds[info.name]))) for info in inputs}
    except FeedError as error:
        raise TrainingError(str(error)) from None
    lengths = {name: len(values) if values.ndim else None for name, values in rows.items()}
    if None in lengths.values() or len(set(lengths.values())) > 1:
        shapes = ", ".join(f"{quoted(name)} has shape {list(values.shape)}" for name, values in rows.items())
        raise TrainingError(f"Each input needs one entry for each sample along its first axis: {shapes}.")
    if not count_rows(rows):
        raise TrainingError("X has 0 samples.")
    return rows


def _feeds_from_array(inputs: Sequence[ValueInfo], data: Any) -> Mapping[str, Any]:
    if len(inputs) == 1:
        return {inputs[0].name: data}
    # Several inputs take an array's columns in order.
    widths = [math.prod(_row_shape(info) or ()) for info in inputs]
    table = data.toarray() if hasattr(data, "toarray") else np.asarray(data, None if hasattr(data, "dtype") else object)
    if table.ndim != 2 or table.shape[1] != sum(widths):
        raise FeedError(
            f"The model has the inputs {listed(info.name for info in inputs)}, so X must be a dict of feeds, a data "
            f"frame, or an array with a column for each of their elements. Its shape is {list(table.shape)}."
        )
    return {info.name: part for info, part in zip(inputs, np.split(table, np.cumsum(widths)[:-1], axis=1), strict=True)}


def _row_shape(info: ValueInfo) -> tuple[int, ...] | None:
    """The shape of one sample, if the model fixes it."""
    if not (isinstance(info.type, TensorType) and info.type.shape):
        return None
    sizes = tuple(size for size in info.type.shape[1:] if isinstance(size, int) and size >= 0)
    return sizes if len(sizes) == len(info.type.shape) - 1 else None


def _shaped(info: ValueInfo, value: Any) -> Any:
    """Flat rows become images and the like, and a vector becomes the single column that the input takes."""
    shape = _row_shape(info)
    if shape is None or hasattr(value, "toarray") or not isinstance(info.type, TensorType):
        return value
    try:
        array = np.asanyarray(value, STRING if info.type.dtype == STRING else None)
    except ValueError as error:
        raise FeedError(f"The rows for the input {quoted(info.name)} are not all of one shape: {error}") from None
    fits = array.ndim in (1, 2) and math.prod(array.shape[1:]) == math.prod(shape)
    return array.reshape(len(array), *shape) if fits else array


def _as_array(value: Any) -> Tensor:
    if isinstance(value, np.ndarray):
        return value
    # The rows of a map input are dicts.
    return np.fromiter(value if isinstance(value, list) else [value], object)
