"""Runs a model over rows, in batches of a size that suits it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from onnxloom.errors import FeedError, OnnxLoomError, RunError, quoted
from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.runtime.session import InferenceSession
from onnxloom.tables.columns.categories import CategoryCheck
from onnxloom.tables.columns.matching import ColumnNames, Request, width_of
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.feeds import required_inputs
from onnxloom.tables.reading.frames import frame_of
from onnxloom.tables.sessions import parts_of
from onnxloom.tables.writing.labels import class_labels
from onnxloom.tables.writing.results import as_rows, check_distinct, result_table
from onnxloom.values import STRING, Tensor, TensorType, Value

# Not a power of two, at which the columns of a batch would compete for the same lines of the cache.
_MOST_ROWS = 16_000
_FEWEST_ROWS = 1 << 8
_MOST_CELLS = 1 << 25


class Scorer:
    """`session` returns no dict per row. A scorer serves several threads at once, and pickles."""

    def __init__(
        self,
        session: InferenceSession,
        *,
        keep: ColumnNames | None = (),
        columns: ColumnNames | None = None,
        outputs: str | Iterable[str] | None = None,
        prefix: str = "",
        batch_rows: int | None = None,
    ) -> None:
        if batch_rows is not None and not (hasattr(batch_rows, "__index__") and batch_rows >= 1):
            raise OnnxLoomError(f"batch_rows must be a positive integer or None, not {batch_rows!r}.")
        graph = parts_of(session).graph
        self.session = session
        self.request = Request.of(required_inputs(graph), keep, columns)
        self.batch_rows = int(batch_rows or _rows_that_fit(graph, self.request.inputs))
        self._outputs = output_names(graph, outputs)
        self._labels, self._prefix = class_labels(graph), prefix
        self._categories = CategoryCheck(graph)
        self._declared = {name: graph.declared_types.get(name) for name in self._outputs}
        self._fixed_rows = next(filter(None, map(_fixed_rows, self.request.inputs)), None)

    def score_frame(self, table: Any, first: int = 0) -> Any:
        """A table in memory gives one of the same kind. Messages count its rows from `first`."""
        frame = frame_of(table)
        rows = replace(frame.rows(self.request), first=first)
        return frame.joined(rows.binding.kept, self._results(rows))

    def score_rows(self, rows: Rows) -> pa.Table:
        """The kept columns, and then the results."""
        results, kept = self._results(rows), rows.binding.kept
        names = [*(rows.binding.names[position] for position in kept), *results.column_names]
        return pa.table([*(rows.columns[position] for position in kept), *results.columns], names)

    def _results(self, rows: Rows) -> pa.Table:
        if len(rows):
            runs = [run for part in rows.split(self.batch_rows) for run in self._checked_runs(part)]
            matrices = {name: _stacked(name, [run[name] for run in runs]) for name in self._outputs}
        else:
            matrices = self._no_rows(rows.feeds())
        results = result_table(matrices, self._labels, self._prefix)
        check_distinct([rows.binding.names[position] for position in rows.binding.kept], results.column_names)
        return results

    def _checked_runs(self, rows: Rows) -> list[dict[str, Tensor]]:
        feeds = rows.feeds()
        self._categories.check(rows)
        try:
            return self._runs(feeds, len(rows))
        except RunError as error:
            if error.operator is None or (row := self._faulty_row(feeds, len(rows))) is None:
                raise
            error.args = (f"In {rows.place(rows.first + row)}: {error}",)
            raise

    def _faulty_row(self, feeds: dict[str, Value], count: int) -> int | None:
        """The first row that makes a node fail, as an unknown category does. None if no one row is to blame."""

        def fails(start: int, stop: int) -> bool:
            try:
                self._runs({name: value[start:stop] for name, value in feeds.items()}, stop - start)
            except RunError:
                return True
            return False

        start, stop = 0, count
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (start, middle) if fails(start, middle) else (middle, stop)
        others_pass = start > 0 or (count > 1 and not fails(count - 1, count))
        return start if others_pass and fails(start, stop) else None

    def _runs(self, feeds: dict[str, Value], count: int) -> list[dict[str, Tensor]]:
        size = self._fixed_rows
        if size is None:
            return [self._run(feeds, count)]
        # The model was exported for batches of one size. The last row fills up the last batch.
        runs = []
        for start in range(0, count, size):
            picked = np.minimum(np.arange(start, start + size), count - 1)
            run = self._run({name: np.asarray(value)[picked] for name, value in feeds.items()}, size)
            runs.append({name: matrix[: count - start] for name, matrix in run.items()})
        return runs

    def _run(self, feeds: dict[str, Value], count: int) -> dict[str, Tensor]:
        values = self.session.run(self._outputs, feeds)
        return {name: as_rows(name, value, count) for name, value in zip(self._outputs, values, strict=True)}

    def _no_rows(self, feeds: dict[str, Value]) -> dict[str, Tensor]:
        """The outputs' widths and types, from two blank rows: exporters often declare them wrongly."""
        try:
            run = self._runs({name: _blank_rows(value, 2) for name, value in feeds.items()}, 2)[0]
            return {name: matrix[:0] for name, matrix in run.items()}
        except RunError:
            # A strict encoder refuses a blank category.
            declared = {name: self._as_declared(name) for name in self._outputs}
            if any(matrix is None for matrix in declared.values()):
                raise
            return {name: matrix for name, matrix in declared.items() if matrix is not None}

    def _as_declared(self, name: str) -> Tensor | None:
        declared = self._declared[name]
        if not isinstance(declared, TensorType):
            return np.zeros((0, len(self._labels[name])), np.float32) if name in self._labels else None
        width = width_of(ValueInfo(name, declared))
        return None if width is None or declared.dtype is None else np.zeros((0, width), declared.dtype)


def output_names(graph: Graph, outputs: str | Iterable[str] | None) -> list[str]:
    names = [outputs] if isinstance(outputs, str) else list(outputs or graph.output_names)
    return list(dict.fromkeys(names))


def _fixed_rows(info: ValueInfo) -> int | None:
    size = info.type.shape[0] if isinstance(info.type, TensorType) and info.type.shape else None
    return size if isinstance(size, int) and size > 0 else None


def _rows_that_fit(graph: Graph, inputs: Iterable[ValueInfo]) -> int:
    """A vocabulary, or the training rows of a neighbours model, makes each row wide inside the graph."""
    widths = [1, 16 * sum(width_of(info) or 1 for info in inputs)]
    widths += [max(tensor.shape, default=1) for tensor in graph.initializers.values()]
    vocabularies = ("ngram_indexes", "string_vocabulary", "cats_strings", "cats_int64s")
    widths += [
        len(node.attributes[key].value) for node in graph.nodes for key in vocabularies if key in node.attributes
    ]
    return min(max(_MOST_CELLS // max(widths), _FEWEST_ROWS), _MOST_ROWS)


def _blank_rows(empty: Value, count: int) -> Value:
    if isinstance(empty, list):
        return [{} for _ in range(count)]
    shape = (count, *(size or 1 for size in empty.shape[1:]))
    return np.full(shape, "" if empty.dtype == STRING else 0, empty.dtype)


def _stacked(name: str, matrices: list[Tensor]) -> Tensor:
    if len({matrix.shape[1] for matrix in matrices}) > 1:
        raise FeedError(f"The output {quoted(name)} changes its width with the rows fed, so it has no fixed columns.")
    return matrices[0] if len(matrices) == 1 else np.concatenate(matrices)
