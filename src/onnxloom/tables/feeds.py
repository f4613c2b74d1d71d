"""A table in memory as a model's feeds."""

from collections.abc import Callable, Iterable
from typing import Any

from onnxloom.graph.model import Graph, Model, ValueInfo
from onnxloom.tables.columns.categories import with_gap_texts
from onnxloom.tables.columns.matching import ColumnNames, Request
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.columns.stored import named_inputs
from onnxloom.tables.reading.frames import frame_of
from onnxloom.values import Value


def required_inputs(model: Model | Graph) -> tuple[ValueInfo, ...]:
    """The inputs that have no default. They carry what the model knows of their columns: names, codes and gaps."""
    graph, inputs = (model.graph, named_inputs(model)) if isinstance(model, Model) else (model, model.inputs)
    return with_gap_texts(graph, [info for info in inputs if info.name not in graph.initializers])


def table_feeds(
    inputs: Iterable[ValueInfo],
    table: Any,
    *,
    keep: ColumnNames = (),
    columns: ColumnNames | None = None,
    look_at: Callable[[Rows], None] = lambda rows: None,
) -> dict[str, Value]:
    """Every row of a pandas, Polars or Arrow table, cast and shaped for `inputs`. Raises FeedError."""
    rows = frame_of(table).rows(Request.of(inputs, keep, columns))
    look_at(rows)
    return rows.feeds()
