"""Takes steps and measures losses, with graphs that are made once for each batch size."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.training.data.rows import Rows, chunks
from onnxloom.training.fitting.devices import Function, open_device
from onnxloom.training.fitting.step import step_model
from onnxloom.training.loss.objective import Objective
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor

_MOST_CACHED_FUNCTIONS = 16


class Stepper:
    def __init__(self, objective: Objective, settings: Settings) -> None:
        self.objective, self._settings = objective, settings
        self.device = open_device(settings)
        self._functions: dict[tuple[object, ...], Function] = {}
        self._scales: Mapping[str, Tensor] = {}

    def scale_steps(self, scales: Mapping[str, Tensor]) -> None:
        """From now on, each number of these weights steps as if its column were multiplied by its scale."""
        before = self._scales
        if scales.keys() != before.keys() or not all(np.array_equal(scales[name], before[name]) for name in scales):
            self._scales, self._functions = scales, {}

    def take_steps(
        self, state: Sequence[Tensor], examples: Rows, batches: Tensor, scalars: Sequence[Tensor]
    ) -> tuple[list[Tensor], Tensor]:
        """A step for each row of `batches`, which index `examples`. Gives the new state and the figures of each."""
        size = batches.shape[1]

        def make() -> Function:
            model = step_model(self.objective, self._settings, examples, size, len(scalars), self._scales)
            return self.device.steps(model)

        data = (values.take(batches, axis=0) for values in examples.values())
        *new_state, figures = self._function("steps", size, examples, make)([*state, *data, *scalars])
        return new_state, self.device.get(figures).reshape(len(batches), -1)

    def mean_loss(self, weights: Sequence[Tensor], examples: Rows) -> float:
        """The loss in inference mode, with no penalty."""
        total = 0.0
        for chunk, count in chunks(examples, self.objective.fixed_batch):
            total += count * self._batch_loss(weights, take_rows(examples, chunk))
        return total / count_rows(examples)

    def loss_of(self, weights: Iterable[Tensor], examples: Rows) -> float:
        """`mean_loss`, for weights on the host."""
        with self.device.active(), np.errstate(all="ignore"):
            return self.mean_loss([self.device.put(weight) for weight in weights], examples)

    def _batch_loss(self, weights: Sequence[Tensor], batch: Rows) -> float:
        def make() -> Function:
            return self.device.function(self.objective.inference_model(batch, count_rows(batch)))

        data = map(self.device.put, batch.values())
        return float(self._function("loss", count_rows(batch), batch, make)([*weights, *data])[0])

    def _function(self, kind: str, size: int, examples: Rows, make: Callable[[], Function]) -> Function:
        key = (kind, size, *(values.shape[1:] for values in examples.values()))
        if key not in self._functions:
            if len(self._functions) >= _MOST_CACHED_FUNCTIONS:
                del self._functions[next(reversed(self._functions))]
            self._functions[key] = make()
        return self._functions[key]
