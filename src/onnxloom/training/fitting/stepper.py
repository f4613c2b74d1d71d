"""Takes steps and measures losses, with graphs that are made once for all batch sizes and lengths."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from onnxloom.garbage import fewer_collections
from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.training.data.rows import Rows, chunks
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.devices import Function, InPlaceStep, StepRun, open_device
from onnxloom.training.fitting.step import step_model
from onnxloom.training.fitting.tiles import has_outliers, with_usual_sizes, without_tiles
from onnxloom.training.loss.objective import Objective
from onnxloom.training.loss.sizes import Signature
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor, TensorType

# Examples, and a matrix with a row of positions in them for each step.
Stretch: TypeAlias = tuple[Rows, Tensor]

_MOST_CACHED_FUNCTIONS = 16
# Up to so many weights, a call costs more than a copy of the state, so a Scan takes many steps in each.
_LARGEST_SCANNED = 1 << 18


class Stepper:
    def __init__(self, objective: Objective, settings: Settings) -> None:
        self.objective, self._settings = objective, settings
        self.device = open_device(settings)
        self.in_place = objective.count_weights() > _LARGEST_SCANNED
        self._functions: dict[tuple[object, ...], Function] = {}
        self._scales: Mapping[str, Tensor] = {}
        self._has_tiles = settings.device == "cpu" and objective.has_convolutions()
        self._usual: Mapping[str, TensorType] = {}
        self._has_outliers = False

    def expect_sizes(self, examples: Rows, batch: int) -> None:
        """Steps that are compiled from now on are quickest on samples of these sizes."""
        self._usual = {name: TensorType(values.dtype, (batch, *values.shape[1:])) for name, values in examples.items()}

    def expect_values(self, parts: Iterable[Rows]) -> None:
        """The next steps are on these examples."""
        if self._has_tiles:
            self._has_outliers = any(has_outliers(values) for examples in parts for values in examples.values())

    def scale_steps(self, scales: Mapping[str, Tensor]) -> None:
        """From now on, each number of these weights steps as if its column were multiplied by its scale."""
        before = self._scales
        if scales.keys() != before.keys() or not all(np.array_equal(scales[name], before[name]) for name in scales):
            self._scales, self._functions = scales, {}

    def take_steps(
        self, state: Sequence[Tensor], examples: Rows, batches: Tensor, scalars: Sequence[Tensor]
    ) -> tuple[list[Tensor], Tensor]:
        """A step for each row of `batches`, which index `examples`. Gives the new state and the figures of each.

        With `in_place`, `state` is used up.
        """
        run = self._step(examples, batches.shape[1], len(scalars), in_place=self.in_place)
        if not self.in_place:
            data = (values.take(batches, axis=0) for values in examples.values())
            *new_state, figures = run([*state, *data, *scalars])
            return new_state, self.device.get(figures).reshape(len(batches), -1)
        new_state, figures = list(state), np.empty((len(batches), 2))
        for number, batch in enumerate(batches):
            feeds = [*take_rows(examples, batch).values(), *(values[number, ...] for values in scalars)]
            *new_state, pair = run([*new_state, *map(self.device.put, feeds)])
            figures[number] = self.device.get(pair)
        return new_state, figures

    def dry_step(self, state: Sequence[Tensor], batch: Rows, scalars: Sequence[Tensor]) -> StepRun:
        """One step, on a copy of `state`."""
        step = self._step(batch, count_rows(batch), len(scalars), in_place=True)
        if not isinstance(step, InPlaceStep):
            raise TrainingError("Only a step on the CPU can be profiled: set device='cpu'.")
        return StepRun(partial(step, [*(array.copy() for array in state), *batch.values(), *scalars]), step.session)

    def _step(self, examples: Rows, size: int, n_scalars: int, *, in_place: bool) -> Function:
        signature = self.objective.sizes.signature(examples, size)

        def make() -> Function:
            model = step_model(self.objective, self._settings, signature, n_scalars, self._scales, in_place=in_place)
            if self._has_tiles:
                model = without_tiles(model) if self._has_outliers else with_usual_sizes(model, self._usual)
            return self.device.step_in_place(model) if in_place else self.device.steps(model)

        return self._function(("step" if in_place else "steps", self._has_outliers), signature, make)

    def mean_loss(self, weights: Sequence[Tensor], parts: Iterable[Rows]) -> float:
        """The loss in inference mode, with no penalty."""
        objective, total, terms = self.objective, 0.0, 0
        for examples in parts:
            for chunk, count in chunks(examples, objective.fixed_batch, objective.count_scores(examples)):
                batch = take_rows(examples, chunk)
                counted = objective.count_terms(take_rows(batch, slice(count)))
                total += counted * self._batch_loss(weights, batch)
                terms += counted
        return total / max(1, terms)

    def loss_of(self, weights: Iterable[Tensor], parts: Iterable[Rows]) -> float:
        """`mean_loss`, for weights on the host."""
        with self.device.active(), np.errstate(all="ignore"):
            return self.mean_loss([self.device.put(weight) for weight in weights], parts)

    def _batch_loss(self, weights: Sequence[Tensor], batch: Rows) -> float:
        signature = self.objective.sizes.signature(batch, count_rows(batch))
        run = self._function("loss", signature, lambda: self.device.function(self.objective.inference_model(signature)))
        return float(run([*weights, *map(self.device.put, batch.values())])[0])

    def _function(self, kind: Hashable, signature: Signature, make: Callable[[], Function]) -> Function:
        key = (kind, *(info.type for info in signature))
        if key not in self._functions:
            if len(self._functions) >= _MOST_CACHED_FUNCTIONS:
                del self._functions[next(reversed(self._functions))]
            with fewer_collections():
                self._functions[key] = make()
        return self._functions[key]
