"""Refuses gaps and infinities where the estimator behind a converted model does. Its graph would give some answer."""

from collections.abc import Callable

import numpy as np

from onnxloom.errors import FeedError, quoted
from onnxloom.executable.cells import NO_GAPS, NO_INFINITY
from onnxloom.graph.model import ValueInfo
from onnxloom.tables.columns.stored import refused_in, stored_columns
from onnxloom.values import Value


def check_cells(info: ValueInfo, feed: Value, where: Callable[[int], str] = "row {} (counting from 0)".format) -> None:
    """Of a whole feed of numbers. Whether it has the input's shape is for the session to say."""
    refused = refused_in(info)
    if not any(refused) or not isinstance(feed, np.ndarray) or feed.dtype.kind != "f" or feed.ndim != 2:
        return
    for test, places, reason in ((np.isnan, refused.gap, NO_GAPS), (np.isinf, refused.infinity, NO_INFINITY)):
        faulty = test(feed) & np.isin(np.arange(feed.shape[1]), list(places))
        if faulty.any():
            row, place = divmod(int(faulty.argmax()), feed.shape[1])
            names = [column.name for column in stored_columns(info)]
            column = quoted(names[place]) if place < len(names) else f"{place} of the input {quoted(info.name)}"
            raise FeedError(f"In {where(row)}, column {column}: {feed[row, place]} {reason}.")
