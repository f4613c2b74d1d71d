"""Feeds whose first axis counts the rows, and models that were exported for batches of one size."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnxloom.graph.model import ValueInfo
from onnxloom.values import Tensor, TensorType, Value


def count_rows(feeds: Mapping[str, Value]) -> int:
    return len(next(iter(feeds.values())))


def take_rows(feeds: Mapping[str, Value], rows: Tensor | slice) -> dict[str, Tensor]:
    return {name: np.asarray(value)[rows] for name, value in feeds.items()}


def fixed_rows(inputs: Iterable[ValueInfo]) -> int | None:
    """The number of rows that the inputs declare, if one of them does."""
    sizes = (info.type.shape[0] for info in inputs if isinstance(info.type, TensorType) and info.type.shape)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


def with_open_rows(info: ValueInfo) -> ValueInfo:
    """`info` with a first axis of any length."""
    if isinstance(info.type, TensorType) and info.type.shape and isinstance(info.type.shape[0], int):
        return replace(info, type=replace(info.type, shape=(None, *info.type.shape[1:])))
    return info


def full_batches(count: int, size: int) -> Iterator[tuple[Tensor, int]]:
    """The rows of each batch of exactly `size`, and how many of them count. Repeats fill up the last batch."""
    for start in range(0, count, size):
        rows = np.arange(start, min(start + size, count))
        yield np.resize(rows, size), len(rows)
