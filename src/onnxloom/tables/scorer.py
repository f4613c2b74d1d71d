"""Runs a model over rows, in batches of a size that suits it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from onnxloom.errors import OnnxLoomError, RunError
from onnxloom.executable.record_keys import check_keys
from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.runtime.session import InferenceSession
from onnxloom.tables.batches import fixed_rows, joined_runs, run_in_batches
from onnxloom.tables.columns.categories import known_categories
from onnxloom.tables.columns.matching import Binding, ColumnNames, Request, bind, column_names, width_of
from onnxloom.tables.columns.notices import Notices, categories_by_column, is_unseen
from onnxloom.tables.columns.rows import Rows
from onnxloom.tables.columns.stored import Category
from onnxloom.tables.feeds import required_inputs
from onnxloom.tables.reading.frames import Frame, RecordsFrame, frame_of
from onnxloom.tables.reading.records import RecordFeeder
from onnxloom.tables.sessions import parts_of
from onnxloom.tables.writing.labels import class_labels
from onnxloom.tables.writing.results import as_rows, check_distinct, result_names, result_table, widened
from onnxloom.values import STRING, Tensor, TensorType, Value

# Not a power of two, at which the columns of a batch would compete for the same lines of the cache.
_MOST_ROWS = 16_000
_FEWEST_ROWS = 1 << 8
_MOST_CELLS = 1 << 25
_MOST_LAYOUTS = 64


class _ColumnBinding(NamedTuple):
    """How tables with one set of columns meet the model."""

    binding: Binding
    feeder: RecordFeeder | None
    categories: dict[int, frozenset[Category]]
    # The names of the results of records, by the prefix and the outputs' widths.
    names: dict[object, list[str]]


class _Facts:
    """What scoring needs to know of a model. Finding it out costs many times what one row does."""

    def __init__(self, session: InferenceSession) -> None:
        parts = parts_of(session)
        self.inputs = Request.of(required_inputs(parts.model), None, None).inputs
        self.batch_rows = _rows_that_fit(parts.graph, self.inputs)
        self.labels, self.categories = class_labels(parts.graph), known_categories(parts.graph, self.inputs)
        self.fixed_rows = fixed_rows(self.inputs)
        self.outputs, self.declared = parts.graph.output_names, dict(parts.graph.declared_types)
        self.layouts: dict[object, _ColumnBinding] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Without what it has cached, so that equal scorers give equal pickles."""
        return vars(self) | {"layouts": {}}


_facts: WeakKeyDictionary[InferenceSession, _Facts] = WeakKeyDictionary()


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
        self._facts = facts = _facts.get(session) or _facts.setdefault(session, _Facts(session))
        self.session = session
        self.request = Request(facts.inputs, column_names(keep) or (), column_names(columns))
        self.batch_rows = int(batch_rows or facts.batch_rows)
        self._outputs, self._prefix = output_names(facts.outputs, outputs), prefix

    def score_frame(self, table: Any, first: int = 0, notices: Notices | None = None) -> Any:
        """A table in memory gives one of the same kind. Messages count its rows from `first`.

        What there is to warn of is added to `notices`, or without them is said at once.
        """
        frame, gathered = frame_of(table), notices or Notices()
        if isinstance(frame, RecordsFrame) and not frame.records:
            return []
        layout = self._layout(frame)
        result = self._plain_records(frame, layout, gathered) if isinstance(frame, RecordsFrame) else None
        if result is None:
            rows = replace(frame.bound(layout.binding), first=first)
            result = frame.joined(rows.binding.kept, self._results(rows, gathered))
        if notices is None:
            gathered.warn()
        return result

    def score_rows(self, rows: Rows, notices: Notices) -> pa.Table:
        """The kept columns, and then the results."""
        results, kept = self._results(rows, notices), rows.binding.kept
        names = [*(rows.binding.names[position] for position in kept), *results.column_names]
        return pa.table([*(rows.columns[position] for position in kept), *results.columns], names)

    def run_part(self, feeds: dict[str, Value], start: int, stop: int) -> dict[str, Tensor]:
        """Each output as a matrix, for some rows of `feeds`."""
        parts = (slice(first, min(first + self.batch_rows, stop)) for first in range(start, stop, self.batch_rows))
        return joined_runs([self._run({name: value[part] for name, value in feeds.items()}) for part in parts])

    def run_placing_faults(self, feeds: dict[str, Value], count: int, where: Callable[[int], str]) -> dict[str, Tensor]:
        """If one row makes a node fail, the error says `where` it is."""
        try:
            return self.run_part(feeds, 0, count)
        except RunError as error:
            if error.operator is None or (row := self._faulty_row(feeds, count)) is None:
                raise
            error.args = (f"In {where(row)}: {error}",)
            raise

    def _layout(self, frame: Frame) -> _ColumnBinding:
        layouts, lists, keys = self._facts.layouts, frame.lists, frame.keys if isinstance(frame, RecordsFrame) else None
        key = (self.request.keep, self.request.columns, frame.names, keys, lists)
        if (layout := layouts.get(key)) is None:
            binding = bind(self.request, frame.names, lists)
            feeder = None if keys is None else RecordFeeder(binding, keys)
            if len(layouts) >= _MOST_LAYOUTS:
                layouts.clear()
            layout = layouts[key] = _ColumnBinding(
                binding, feeder, categories_by_column(binding, self._facts.categories), {}
            )
        return layout

    def _plain_records(self, frame: RecordsFrame, layout: _ColumnBinding, notices: Notices) -> Any:
        """None if there is anything to cast, refuse or count, for which the records go as a table."""
        records, binding = frame.records, layout.binding
        feeds = layout.feeder.feeds(records) if layout.feeder and len(records) <= self.batch_rows else None
        if feeds is None:
            return None
        for position, categories in layout.categories.items():
            if any(is_unseen(record.get(frame.keys[position]), categories) for record in records):
                return None
        try:
            matrices = self._run(feeds)
        except RunError:
            return None
        if len(records) > 1:
            check_keys(records, frame.keys, binding.used)
        notices.order = notices.order or binding.order_notice
        shapes = (self._prefix, *((name, matrix.shape[1]) for name, matrix in matrices.items()))
        if (names := layout.names.get(shapes)) is None:
            names = result_names(matrices, self._facts.labels, self._prefix)
            check_distinct([binding.names[position] for position in binding.kept], names)
            layout.names[shapes] = names
        parts = [widened(matrix).tolist() for matrix in matrices.values()]
        return frame.with_results(binding.kept, names, map(chain, *parts))

    def _results(self, rows: Rows, notices: Notices) -> pa.Table:
        if len(rows):
            parts = rows.split(self.batch_rows)
            matrices = joined_runs([self._checked_run(part, notices) for part in parts])
        else:
            matrices = self._no_rows(rows.feeds())
        notices.order = notices.order or rows.binding.order_notice
        results = result_table(matrices, self._facts.labels, self._prefix)
        check_distinct([rows.binding.names[position] for position in rows.binding.kept], results.column_names)
        return results

    def _checked_run(self, rows: Rows, notices: Notices) -> dict[str, Tensor]:
        feeds = rows.feeds()
        notices.look_at(rows, self._facts.categories)
        return self.run_placing_faults(feeds, len(rows), rows.where)

    def _faulty_row(self, feeds: dict[str, Value], count: int) -> int | None:
        """The first row that makes a node fail, as an unknown category does. None if no one row is to blame."""

        def fails(start: int, stop: int) -> bool:
            try:
                self.run_part(feeds, start, stop)
            except RunError:
                return True
            return False

        start, stop = 0, count
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (start, middle) if fails(start, middle) else (middle, stop)
        others_pass = start > 0 or (count > 1 and not fails(count - 1, count))
        return start if others_pass and fails(start, stop) else None

    def _run(self, feeds: Mapping[str, Value]) -> dict[str, Tensor]:
        return run_in_batches(self._run_batch, feeds, self._facts.fixed_rows)

    def _run_batch(self, feeds: Mapping[str, Value], count: int) -> dict[str, Tensor]:
        values = self.session.run(self._outputs, feeds)
        return {name: as_rows(name, value, count) for name, value in zip(self._outputs, values, strict=True)}

    def _no_rows(self, feeds: dict[str, Value]) -> dict[str, Tensor]:
        """The outputs' widths and types, from two blank rows: exporters often declare them wrongly."""
        try:
            run = self._run({name: _blank_rows(value, 2) for name, value in feeds.items()})
            return {name: matrix[:0] for name, matrix in run.items()}
        except RunError:
            # A strict encoder refuses a blank category.
            declared = {name: self._as_declared(name) for name in self._outputs}
            if any(matrix is None for matrix in declared.values()):
                raise
            return {name: matrix for name, matrix in declared.items() if matrix is not None}

    def _as_declared(self, name: str) -> Tensor | None:
        declared, labels = self._facts.declared.get(name), self._facts.labels
        if not isinstance(declared, TensorType):
            return np.zeros((0, len(labels[name])), np.float32) if name in labels else None
        width = width_of(ValueInfo(name, declared))
        return None if width is None or declared.dtype is None else np.zeros((0, width), declared.dtype)


def output_names(own: Iterable[str], outputs: str | Iterable[str] | None) -> list[str]:
    names = [outputs] if isinstance(outputs, str) else list(outputs or own)
    return list(dict.fromkeys(names))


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
