"""A table in memory as a model's feeds."""

from collections.abc import Iterable
from typing import Any

from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.tables.columns.matching import ColumnNames, Request
from onnxloom.tables.reading.frames import frame_of
from onnxloom.values import Value


def required_inputs(graph: Graph) -> tuple[ValueInfo, ...]:
    """The inputs that have no default."""
    return tuple(info for info in graph.inputs if info.name not in graph.initializers)


def table_feeds(
    inputs: Iterable[ValueInfo], table: Any, *, keep: ColumnNames = (), columns: ColumnNames | None = None
) -> dict[str, Value]:
    """Every row of a pandas, Polars or Arrow table, cast and shaped for `inputs`. Raises FeedError."""
    return frame_of(table).rows(Request.of(inputs, keep, columns)).feeds()
