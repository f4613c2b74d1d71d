"""Refuses a gap where the estimator that a model was converted from does. The graph itself would give some answer."""

from collections.abc import Callable

import numpy as np

from onnxloom.errors import FeedError, quoted
from onnxloom.executable.cells import NO_GAPS
from onnxloom.graph.model import ValueInfo
from onnxloom.tables.columns.stored import gapless_places, stored_columns
from onnxloom.values import Value


def refuse_gaps(info: ValueInfo, feed: Value, where: Callable[[int], str] = "row {} (counting from 0)".format) -> None:
    """For a whole feed of numbers. Whether it has the input's shape is for the session to say."""
    if not gapless_places(info) or not isinstance(feed, np.ndarray) or feed.dtype.kind != "f" or feed.ndim != 2:
        return
    for row, place in np.argwhere(np.isnan(feed)).tolist():
        if place in gapless_places(info):
            names = [column.name for column in stored_columns(info)]
            column = quoted(names[place]) if place < len(names) else f"{place} of the input {quoted(info.name)}"
            raise FeedError(f"In {where(row)}, column {column}: nan {NO_GAPS}.")
