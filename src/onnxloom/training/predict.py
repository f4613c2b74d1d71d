"""What a tuned model says of new samples. It runs the graph that `get_trained_onnx` returns."""

from collections.abc import Callable

import numpy as np

from onnxloom.graph.model import Model
from onnxloom.opset.prepare import prepare_model
from onnxloom.tables.batches import take_rows
from onnxloom.training.data.rows import Rows, chunks, rows_from
from onnxloom.training.data.runner import BatchRunner
from onnxloom.training.data.tables import TableInputs
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.state import TrainingState
from onnxloom.training.model.original import as_served
from onnxloom.training.model.outputs import Outputs
from onnxloom.training.model.storage import with_weights
from onnxloom.training.model.windows import LeastSizes
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor


class Predictor:
    def __init__(self, model: Model, outputs: Outputs, state: TrainingState, settings: Settings) -> None:
        self._state = state
        names = [outputs.scores, *filter(None, [outputs.label])]
        served = prepare_model(as_served(with_weights(model, state.weights), state))
        self._least_sizes = LeastSizes(served.graph)
        self._runner = BatchRunner(served, names, settings.engine, settings.threads)
        self.tables = TableInputs(model, self._runner.inputs, settings.columns)

    def values(self, data: Rows) -> Tensor:
        """A regressor's predictions, as a vector if it was trained on one."""
        scores = self._run(data)[0]
        return scores.reshape(-1) if self._state.flat_target and scores.size == len(scores) else scores

    def probabilities(self, data: Rows) -> Tensor:
        """The classes are on the last axis."""
        return (
            self._by_chunk(self._probabilities, data)
            if self._state.class_axis
            else self._probabilities(self._run(data)[0])
        )

    def labels(self, data: Rows) -> Tensor:
        if self._state.class_axis:
            return self._by_chunk(self._token_labels, data)
        scores, *label = self._run(data)
        if self._state.multilabel:
            return (self._probabilities(scores) > 0.5).astype(np.int64)
        assert self._state.classes is not None
        if label:
            return label[0].reshape(-1)
        return self._state.classes[self._probabilities(scores).argmax(axis=1)]

    def _by_chunk(self, reduce: Callable[[Tensor], Tensor], data: Rows) -> Tensor:
        """The scores of all tokens over a vocabulary may not fit in memory at once."""
        assert self._state.classes is not None
        scores = len(self._state.classes) * max(values[0].size for values in data.values())
        parts = chunks(data, self._runner.fixed_batch(data), scores)
        return np.concatenate([reduce(self._run(take_rows(data, chunk))[0])[:count] for chunk, count in parts])

    def _token_labels(self, scores: Tensor) -> Tensor:
        axis, classes = self._state.class_axis, self._state.classes
        assert axis and classes is not None
        return classes[scores.argmax(axis) if scores.shape[axis] > 1 else self._probabilities(scores).argmax(-1)]

    def _probabilities(self, scores: Tensor) -> Tensor:
        if not self._state.class_axis:
            return self._row_probabilities(scores.reshape(len(scores), -1))
        scores = np.moveaxis(scores, self._state.class_axis, -1)
        return self._row_probabilities(scores.reshape(-1, scores.shape[-1])).reshape(*scores.shape[:-1], -1)

    def _row_probabilities(self, scores: Tensor) -> Tensor:
        from scipy.special import expit, softmax

        scores = scores.astype(np.float64)
        if self._state.multilabel or scores.shape[1] == 1:
            chances = expit(scores) if self._state.raw_scores else scores
            return chances if self._state.multilabel else np.hstack([1 - chances, chances])
        if self._state.raw_scores:
            return softmax(scores, axis=1)
        # One-against-the-rest sigmoids do not sum to 1, and all of them may round to 0.
        scores = np.maximum(scores, np.finfo(np.float64).tiny)
        return scores / scores.sum(axis=1, keepdims=True)

    def _run(self, data: Rows) -> list[Tensor]:
        rows = rows_from(self._runner.inputs, data)
        results = self._runner.run(rows)
        if not np.isfinite(results[0]).all():
            if not all(np.isfinite(values).all() for values in rows.values() if values.dtype.kind == "f"):
                raise TrainingError("Input X contains NaN or infinity, which the model passes on to its output.")
            self._least_sizes.check(rows)
        return results
