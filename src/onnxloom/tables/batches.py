"""Feeds whose first axis counts the rows, and models that were exported for batches of one size."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from onnxloom.errors import FeedError, quoted
from onnxloom.graph.model import ValueInfo
from onnxloom.values import Tensor, TensorType, Value

# Given feeds and their number of rows, gives values by name, each with a row for every row fed.
Run: TypeAlias = Callable[[Mapping[str, Value], int], dict[str, Tensor]]


def count_rows(feeds: Mapping[str, Value]) -> int:
    """The length of the first feed that has one."""
    return next((len(value) for value in feeds.values() if isinstance(value, list) or np.ndim(value)), 1)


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


def run_in_batches(run: Run, feeds: Mapping[str, Value], size: int | None) -> dict[str, Tensor]:
    """Runs batches of exactly `size` rows, or with None all rows at once."""
    if size is None:
        return run(feeds, count_rows(feeds))
    batches = full_batches(count_rows(feeds), size)
    return joined_runs([take_rows(run(take_rows(feeds, rows), size), slice(counted)) for rows, counted in batches])


def joined_runs(runs: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    if len(runs) == 1:
        return runs[0]
    for name in runs[0]:
        if len({run[name].shape[1:] for run in runs}) > 1:
            raise FeedError(
                f"The output {quoted(name)} changes its width with the rows fed, so it has no fixed columns."
            )
    return {name: np.concatenate([run[name] for run in runs]) for name in runs[0]}
