"""Takes steps and measures losses, with graphs that are made once for all batch sizes and lengths."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from onnxloom.compiler.lock import compiler_lock
from onnxloom.garbage import fewer_collections
from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.training.data.rows import Rows, chunks
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.devices import Function, InPlaceStep, StepRun, open_device
from onnxloom.training.fitting.step import step_model
from onnxloom.training.fitting.tiles import with_usual_sizes, without_tiles
from onnxloom.training.loss.objective import Objective
from onnxloom.training.loss.sizes import Signature
from onnxloom.training.model.draws import step_keys
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor, TensorType

# Examples, and a matrix with a row of positions in them for each step.
Stretch: TypeAlias = tuple[Rows, Tensor]

_MOST_CACHED_FUNCTIONS = 16
# Up to so many weights, a call costs more than a copy of the state, so a Scan takes many steps in each.
_LARGEST_SCANNED = 1 << 18


class Stepper:
    """`has_outliers` turns Winograd's tiles off. The first step that meets any sets it."""

    def __init__(self, objective: Objective, settings: Settings) -> None:
        self.objective, self._settings = objective, settings
        self.device = open_device(settings)
        self.in_place = objective.count_weights() > _LARGEST_SCANNED
        self._functions: dict[tuple[object, ...], Function] = {}
        self._scales: Mapping[str, Tensor] = {}
        self._has_tiles = settings.device == "cpu" and settings.engine == "compiled" and objective.has_convolutions()
        self._usual: Mapping[str, TensorType] = {}
        self.has_outliers = False

    def expect_sizes(self, examples: Rows, batch: int) -> None:
        """Steps that are compiled from now on are quickest on samples of these sizes."""
        self._usual = {name: TensorType(values.dtype, (batch, *values.shape[1:])) for name, values in examples.items()}

    def scalars(self, of_optimizer: Iterable[Tensor], seed: int, steps: Tensor) -> list[Tensor]:
        """All that each of `steps` takes besides its batch: the key of any random draws, and the optimizer's own."""
        keys = [step_keys(seed, steps) for _ in self.objective.key_inputs]
        return [*keys, *(values.astype(self.objective.dtype) for values in of_optimizer)]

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
        if not self._has_tiles or self.has_outliers:
            return self._run_steps(state, examples, batches, scalars)
        new_state, figures = list(state), []
        # One by one, so that the step at which tiles end does not depend on how many are taken in a call.
        for number in range(len(batches)):
            step = (examples, batches[number : number + 1], [values[number : number + 1] for values in scalars])
            after, own = self._run_steps(new_state, *step)
            if not (self.has_outliers or np.isfinite(own[0, 0])):
                self.has_outliers = True
                after, own = self._run_steps(after if self.in_place else new_state, *step)
            new_state = after
            figures.append(own)
        return new_state, np.concatenate(figures)

    def _run_steps(
        self, state: Sequence[Tensor], examples: Rows, batches: Tensor, scalars: Sequence[Tensor]
    ) -> tuple[list[Tensor], Tensor]:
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
        objective, has_tiles = self.objective, self._has_tiles and not self.has_outliers
        signature = (*objective.sizes.signature(examples, size), *objective.key_inputs)
        n_scalars -= len(objective.key_inputs)

        def make() -> Function:
            model = step_model(
                objective, self._settings, signature, n_scalars, self._scales, in_place=in_place, has_tiles=has_tiles
            )
            model = with_usual_sizes(model, self._usual) if has_tiles else without_tiles(model)
            return self.device.step_in_place(model) if in_place else self.device.steps(model)

        return self._function(("step" if in_place else "steps", has_tiles), signature, make)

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
            with compiler_lock, fewer_collections():
                self._functions[key] = make()
        return self._functions[key]
