"""Fine-tunes one model. The estimators and the command line are thin layers over this."""

import secrets
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from onnxloom.errors import OnnxLoomError, listed, quoted
from onnxloom.opset.prepare import prepare_model
from onnxloom.tables.columns.stored import named_inputs
from onnxloom.training.data.rows import ColumnNames, Rows, count_rows, is_frame, rows_from, take_rows
from onnxloom.training.data.runner import Runner, part_for
from onnxloom.training.data.samples import Checked, Samples
from onnxloom.training.data.targets import (
    check_amounts,
    checked_sample_weight,
    checked_target,
    choose_classes,
    class_indices,
    class_weights,
    number_targets,
)
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.devices import open_device
from onnxloom.training.fitting.loop import Loop
from onnxloom.training.fitting.state import TrainingState
from onnxloom.training.fitting.stepper import Stepper
from onnxloom.training.loss.arithmetic import builder_beside, working_dtype
from onnxloom.training.loss.logits import are_probabilities, find_logits
from onnxloom.training.loss.objective import Objective
from onnxloom.training.loss.svm import with_pair_probabilities
from onnxloom.training.model.original import Original
from onnxloom.training.model.outputs import Outputs, find_outputs
from onnxloom.training.model.roles import Role
from onnxloom.training.model.storage import stored_floats, with_weights
from onnxloom.training.monotone.guard import Guard
from onnxloom.training.predict import Predictor
from onnxloom.training.reports.overfitting import accuracy, overfitted, r_squared, unchecked_fit
from onnxloom.training.settings import LOSSES, Settings
from onnxloom.training.weights import choose_weights, weight_roles
from onnxloom.values import Tensor


class Tuner:
    """Keeps a model's analysis and its compiled steps from one fit to the next. `state` is None until a fit starts."""

    def __init__(self, original: Original, settings: Settings, *, classifier: bool) -> None:
        self.original, self._classifier = original, classifier
        model = original.model
        self._working = with_pair_probabilities(model) if classifier else model
        graph = prepare_model(self._working).graph
        self.settings = settings = replace(settings, loss_is_a_value=settings.loss in graph.local_names)
        if settings.own_loss and not settings.loss_is_a_value:
            raise TrainingError(
                f"loss must be one of {listed(LOSSES)}, or a value of the model, not {quoted(settings.loss)}. "
                f"The model's outputs are {listed(graph.output_names)}."
            )
        others = tuple(info for info in graph.outputs if not settings.own_loss or info.name != settings.loss)
        self.outputs: Outputs = find_outputs(replace(graph, outputs=others or graph.outputs), settings.output_name)
        self._goal = settings.loss if settings.own_loss else self.outputs.scores
        # A table is taken by the columns that the model stores, as it is when it is scored.
        named = {info.name: info for info in named_inputs(model)}
        self.inputs = tuple(named.get(info.name, info) for info in part_for(graph, [self._goal]).inputs)
        # The inputs that X feeds. A model's own loss takes y as the input that predictions do without, or its last.
        self.sample_inputs = self.inputs
        if settings.own_loss and len(self.inputs) > 1:
            needed = part_for(graph, [self.outputs.scores]).input_names
            target = next((info for info in self.inputs if info.name not in needed), self.inputs[-1])
            self.sample_inputs = tuple(info for info in self.inputs if info is not target)
        self.state: TrainingState | None = None
        self._roles: dict[str, Role] = {}
        self._steppers: dict[tuple[object, ...], Stepper] = {}
        self._predictor: Predictor | None = None
        self._has_lost_order = False

    def adopt(self, state: TrainingState) -> None:
        with_weights(self._working, state.weights)
        if self._classifier and state.classes is None:
            raise TrainingError("The state has no classes, so it is not that of a classifier.")
        self.state, self._predictor = state, None

    def predictor(self) -> Predictor:
        assert self.state is not None
        if self._predictor is None:
            self._predictor = Predictor(self._working, self.outputs, self.state, self.settings)
        return self._predictor

    def fit(
        self,
        samples: Samples,
        validation: Samples | None = None,
        *,
        start: TrainingState | None = None,
        mode: str = "fit",
        seed: int | None = None,
        classes: Any = None,
        warn: Callable[[Warning], None] = warnings.warn,
    ) -> None:
        """Trains from `start`, or from the model's own weights. A refusal leaves `state` as it was.

        `mode` is "fit" for `max_iter` more epochs, "resume" for `max_iter` in all, or "partial" for one.
        """
        settings = self.settings
        open_device(settings)
        self._check_settings(mode)
        data, held_out = self._checked(samples), validation and self._checked(validation)
        multilabel = self._classifier and data.y is not None and data.y.size > len(data.y)
        names = partial(self._names, samples)
        stepper = self._stepper(data.rows, multilabel, names)
        objective = stepper.objective
        state = self._first_state(start, seed, mode)
        state.multilabel, state.raw_scores = multilabel, objective.raw_scores
        state.flat_target = data.y is None or data.y.ndim == 1
        if self._classifier and data.y is None:
            state.classes, state.raw_scores = self._own_loss_classes(data.rows)
        elif self._classifier and data.y is not None:
            state.classes = self._classes(state, classes, data.y, objective)
        if settings.early_stopping and held_out is None:
            data, held_out = data.split(settings.validation_fraction, state.seed)
        if settings.class_weight is not None:
            if data.y is None or state.classes is None or multilabel or not self._classifier:
                raise TrainingError("class_weight needs a classifier with one label a sample, and a built-in loss.")
            by_class = class_weights(settings.class_weight, state.classes, data.y, data.weight)
            # The holdout takes them too, so that early stopping watches the loss that is trained.
            data = data.weighted(state.classes, by_class)
            held_out = held_out and held_out.weighted(state.classes, by_class)
        examples = self._examples(objective, state, data)
        held_examples = None if held_out is None else self._examples(objective, state, held_out)
        loop = Loop(stepper, settings, state, examples, held_examples)
        more = {"fit": settings.max_iter, "partial": 1, "resume": settings.max_iter - len(state.loss_curve)}[mode]
        is_unchecked = mode != "partial" and held_out is None and not settings.anchor
        n_targets = 1 if self._classifier and not multilabel else objective.n_columns
        if is_unchecked and (warning := unchecked_fit(state.weights, count_rows(data.rows), n_targets)):
            warn(warning)
        # Earlier fits may have had another holdout.
        earlier = 0 if mode == "resume" else len(state.validation_loss_curve)
        self.state, self._predictor, state.holdout = state, None, None
        loop.run(len(state.loss_curve) + more, may_stop=mode != "partial")
        try:
            found: list[Warning | None] = []
            if held_out and held_examples:
                state.holdout = self._holdout(stepper, state, held_out, held_examples)
                found.append(overfitted(state.holdout, state.validation_loss_curve[earlier:]))
            # A stream of partial fits is told once.
            if not (mode == "partial" and self._has_lost_order):
                found.append(self._guard.check(state.weights, data.rows, names))
                self._has_lost_order = found[-1] is not None
        except KeyboardInterrupt:
            state.stop_reason = "interrupted"
        for problem in filter(None, found):
            warn(problem)

    def _check_settings(self, mode: str) -> None:
        settings = self.settings
        if mode == "partial" and settings.early_stopping:
            raise TrainingError("partial_fit does not stop early: set early_stopping=False.")
        if mode == "partial" and settings.class_weight == "balanced":
            raise TrainingError(
                "partial_fit sees too few samples to balance: give class_weight a number for each label."
            )
        if self._classifier and settings.power:
            raise TrainingError(f"The loss {quoted(settings.loss)} is for counts and amounts, and not for classes.")

    def _names(self, samples: Samples) -> ColumnNames:
        if not is_frame(samples.x):
            return samples.names()
        from onnxloom.training.data.names import names_in_frame

        return names_in_frame(self.sample_inputs, samples.x)

    def _holdout(self, stepper: Stepper, state: TrainingState, held_out: Checked, examples: Rows) -> dict[str, Any]:
        figures: dict[str, Any] = {"samples": count_rows(held_out.rows)}
        figures["metric"] = None if held_out.y is None else "accuracy" if self._classifier else "r2"
        for when, weights in (("before", self._original_weights()), ("after", state.weights)):
            figures[f"loss_{when}"] = stepper.loss_of(weights.values(), examples)
            figures[f"score_{when}"] = self._score(replace(state, weights=weights), held_out)
        return figures

    def _score(self, state: TrainingState, data: Checked) -> float | None:
        if data.y is None:
            return None
        try:
            # One pass over a holdout does not repay compiling.
            predictor = Predictor(self._working, self.outputs, state, replace(self.settings, engine="numpy"))
            predicted = predictor.labels(data.rows) if self._classifier else predictor.values(data.rows)
        except OnnxLoomError:
            # A label may need inputs that the loss does not. That must not cost the fit.
            return None
        return accuracy(predicted, data.y) if self._classifier else r_squared(predicted, data.y)

    def _checked(self, samples: Samples) -> Checked:
        rows = self._own_loss_rows(samples) if self.settings.own_loss else rows_from(self.inputs, samples.x)
        y = None if self.settings.own_loss else checked_target(samples.y, count_rows(rows))
        return Checked(rows, y, checked_sample_weight(samples.weight, count_rows(rows)))

    def _own_loss_rows(self, samples: Samples) -> Rows:
        """y feeds the one input that X does not."""
        if samples.y is None or len(self.sample_inputs) == len(self.inputs):
            return rows_from(self.inputs, samples.x)
        rows = samples.x if isinstance(samples.x, Mapping) else rows_from(self.sample_inputs, samples.x)
        missing = [info.name for info in self.inputs if info.name not in rows]
        return rows_from(self.inputs, {**rows, **dict.fromkeys(missing[-1:], samples.y)})

    def _chosen(self) -> dict[str, Role]:
        if not self._roles:
            roles = weight_roles(self._working, self._goal)
            self._roles = {name: roles[name] for name in choose_weights(roles, self.settings.weights_to_train)}
        return self._roles

    @cached_property
    def _guard(self) -> Guard:
        return Guard(self._working, self._chosen(), self.outputs.scores)

    def _original_weights(self) -> dict[str, Tensor]:
        stored = stored_floats(self._working)
        return {name: stored[name].value.astype(working_dtype(stored[name].value.dtype)) for name in self._chosen()}

    def _stepper(self, rows: Rows, multilabel: bool, names: Callable[[], ColumnNames]) -> Stepper:
        key = (multilabel, *(values.shape[1:] for values in rows.values()))
        if key not in self._steppers:
            task = "multilabel" if multilabel else "classify" if self._classifier else "regress"
            monotone = self.settings.monotone
            constraints = {} if monotone is None else self._guard.projections(monotone, rows, names())
            objective = Objective(self._working, self._chosen(), self._goal, task, self.settings, rows, constraints)
            self._steppers = {key: Stepper(objective, self.settings)}
        return self._steppers[key]

    def _first_state(self, start: TrainingState | None, seed: int | None, mode: str) -> TrainingState:
        chosen = self._chosen()
        if start is None:
            return TrainingState(self._original_weights(), secrets.randbits(32) if seed is None else seed)
        if start.weights.keys() != chosen.keys():
            raise TrainingError(
                f"The earlier training was of {listed(start.weights)}, and this one is of {listed(chosen)}. "
                "To train other weights, start a new fit on the tuned model."
            )
        if start is not self.state:
            with_weights(self._working, start.weights)
        curves = {"loss_curve": [*start.loss_curve], "validation_loss_curve": [*start.validation_loss_curve]}
        state = replace(start, weights={name: start.weights[name] for name in chosen}, **curves)  # type: ignore[arg-type]
        # New data has its own best loss.
        return state if mode == "resume" else replace(state, best_loss=None, best_weights={}, stale_epochs=0)

    def _own_loss_classes(self, rows: Rows) -> tuple[Tensor, bool]:
        """The classes and whether the scores are logits, where the loss says nothing of either."""
        model, name = prepare_model(self._working), self.outputs.scores
        scores = Runner(model, [name], "numpy").run(take_rows(rows, slice(8)))[0]
        raw = not (find_logits(model.graph, name, builder_beside(model.graph)) or are_probabilities(scores))
        return np.arange(max(2, scores[0].size)) if self.outputs.classes is None else self.outputs.classes, raw

    def _classes(self, state: TrainingState, given: Any, y: Tensor, objective: Objective) -> Tensor:
        if state.multilabel:
            return np.arange(objective.n_columns)
        own = self.outputs.classes if state.classes is None else state.classes
        return choose_classes(own, given, y, objective.n_columns)

    def _examples(self, objective: Objective, state: TrainingState, data: Checked) -> Rows:
        if data.y is None:
            target = None
        elif self._classifier and not state.multilabel and state.classes is not None:
            target = class_indices(data.y, state.classes)
        else:
            probabilities = state.multilabel or self.settings.loss == "log_loss"
            target = number_targets(data.y, objective.n_columns, probabilities=probabilities)
            if self.settings.power:
                check_amounts(target, self.settings.power)
        return objective.examples(data.rows, target, data.weight)
