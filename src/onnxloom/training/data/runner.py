"""Runs a model over any number of rows, a chunk at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxloom.errors import RunError, quoted
from onnxloom.graph.model import Graph, Model
from onnxloom.passes.zipmap import strip_zipmaps
from onnxloom.runtime.planner import Operators
from onnxloom.runtime.program import select
from onnxloom.runtime.session import InferenceSession
from onnxloom.tables.batches import count_rows, fixed_rows, take_rows, with_open_rows
from onnxloom.tables.writing.results import has_rows
from onnxloom.training.data.rows import Rows, chunks
from onnxloom.training.errors import TrainingError
from onnxloom.training.loss.arithmetic import OPSETS
from onnxloom.training.model.frozen import with_fed_matrices
from onnxloom.values import Tensor, TensorType, Value


def part_for(graph: Graph, outputs: Sequence[str]) -> Graph:
    """What `outputs` need of `graph`, with no ZipMap and none of the sizes that it declares for inner values."""
    part = select(strip_zipmaps(graph, OPSETS[""]), outputs, frozenset())
    infos = (replace(i, type=TensorType(i.type.dtype)) if isinstance(i.type, TensorType) else i for i in part.outputs)
    return replace(part, outputs=tuple(infos), value_info=())


class BatchRunner:
    """Computes some values of a prepared model. With `shares_weights`, it makes no packed copy of large matrices."""

    def __init__(
        self,
        model: Model,
        outputs: Sequence[str],
        engine: str,
        threads: int | None = None,
        operators: Operators | None = None,
        *,
        shares_weights: bool = False,
    ) -> None:
        graph = part_for(model.graph, outputs)
        self.inputs, self.outputs = graph.inputs, tuple(outputs)
        model = replace(model, graph=replace(graph, inputs=tuple(map(with_open_rows, graph.inputs))))
        model, self._weights = with_fed_matrices(model) if shares_weights else (model, {})
        self._session = InferenceSession(model, engine=engine, threads=threads, operators=operators)
        self._fixed_batch = fixed_rows(self.inputs)
        self._tried = False

    def fixed_batch(self, rows: Rows) -> int | None:
        """The only number of rows that the model runs on, if any. Many that declare one run on any number."""
        if self._fixed_batch and not self._tried:
            count = self._fixed_batch + 1
            try:
                results = self.run_once(take_rows(rows, np.arange(count) % count_rows(rows)))
                if all(np.shape(result)[:1] in ((), (count,)) for result in results):
                    self._fixed_batch = None
            except RunError:
                pass
            self._tried = True
        return self._fixed_batch

    def run_once(self, rows: Rows) -> list[Value]:
        return self._session.run(None, {info.name: rows[info.name] for info in self.inputs} | self._weights)

    def run(self, rows: Rows) -> list[Tensor]:
        fixed, parts = self.fixed_batch(rows), []
        for chunk, count in chunks(rows, fixed):
            results = self.run_once(take_rows(rows, chunk))
            pairs = zip(self.outputs, results, strict=True)
            parts.append([_by_row(name, result, fixed or count)[:count] for name, result in pairs])
        for name, pieces in zip(self.outputs, zip(*parts, strict=True), strict=True):
            if len({piece.shape[1:] for piece in pieces}) > 1:
                raise TrainingError(f"The rows of the value {quoted(name)} are not all of one shape.")
        return [np.concatenate(pieces) if len(pieces) > 1 else pieces[0] for pieces in zip(*parts, strict=True)]


def _by_row(name: str, result: Value, count: int) -> Tensor:
    if not has_rows(result, count):
        raise TrainingError(f"The value {quoted(name)} does not have one row for each sample.")
    if result.shape[:1] == (count,):
        return result
    return result[None] if count == 1 else result.T
