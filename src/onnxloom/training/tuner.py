"""Fine-tunes one model. The estimators and the command line are thin layers over this."""

import secrets
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxloom.errors import listed, quoted
from onnxloom.opset.prepare import prepare_model
from onnxloom.tables.batches import take_rows
from onnxloom.training.adapted import Adaptation, Trainable
from onnxloom.training.chosen import ChosenWeights
from onnxloom.training.data.batches import Batches
from onnxloom.training.data.collated import Collated
from onnxloom.training.data.dataset import Dataset
from onnxloom.training.data.examples import examples_of, weights_by_class
from onnxloom.training.data.parts import Parts
from onnxloom.training.data.reading import SampleReader
from onnxloom.training.data.rows import ColumnNames, Rows
from onnxloom.training.data.runner import BatchRunner
from onnxloom.training.data.samples import Checked, Samples
from onnxloom.training.data.targets import choose_classes, distinct_labels
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.devices import StepRun, open_device
from onnxloom.training.fitting.loop import Loop
from onnxloom.training.fitting.probe import fit_head, head_link
from onnxloom.training.fitting.state import TrainingState
from onnxloom.training.fitting.stepper import Stepper
from onnxloom.training.loss.arithmetic import builder_beside
from onnxloom.training.loss.logits import are_probabilities, find_logits
from onnxloom.training.loss.objective import Objective
from onnxloom.training.loss.recorded import has_log_link, with_recorded_loss
from onnxloom.training.loss.sizes import are_by_token, inferred_sizes
from onnxloom.training.loss.svm import with_pair_probabilities
from onnxloom.training.model.decoders import has_cache
from onnxloom.training.model.heads import check_head
from onnxloom.training.model.original import Original
from onnxloom.training.model.outputs import Outputs, find_outputs
from onnxloom.training.model.storage import with_weights
from onnxloom.training.monotone.guard import MonotoneGuard
from onnxloom.training.predict import Predictor
from onnxloom.training.reports.holdout import score_on
from onnxloom.training.reports.overfitting import original_kept, overfitted, unchecked_fit
from onnxloom.training.settings import LOSSES, Settings
from onnxloom.values import Tensor
from onnxloom.verification.training_record import TrainingRecord, stored_record


class Tuner:
    """Keeps a model's analysis and its compiled steps from one fit to the next. `state` is None until a fit starts.

    `asked` are the settings as they were given, and `settings` have the loss that the model's file records.
    """

    def __init__(self, original: Original, settings: Settings, *, classifier: bool) -> None:
        self.original, self.asked, self._classifier = original, settings, classifier
        self.state: TrainingState | None = None
        self._has_lost_order = False
        if settings.own_loss and settings.head:
            raise TrainingError(f"A new head needs one of the losses {listed(LOSSES)}, not {quoted(settings.loss)}.")
        self.adaptation = Adaptation(original, settings, classifier=classifier)
        self._encoder = self.adaptation.encoder
        self._open(self.adaptation.before_fit())

    def _open(self, trainable: Trainable) -> None:
        """Makes it the model that is tuned."""
        settings, classifier, model = self.asked, self._classifier, trainable.model
        settings = replace(settings, output_name=None) if self._encoder else settings
        self._trainable = trainable
        self._working = with_pair_probabilities(model) if classifier else model
        graph = prepare_model(self._working).graph
        settings = replace(settings, loss_is_a_value=not self._encoder and settings.loss in graph.local_names)
        if settings.own_loss and not settings.loss_is_a_value:
            raise TrainingError(
                f"loss must be one of {listed(LOSSES)}, or a value of the model, not {quoted(settings.loss)}. "
                f"The model's outputs are {listed(graph.output_names)}."
            )
        others = tuple(info for info in graph.outputs if not settings.own_loss or info.name != settings.loss)
        self.outputs: Outputs = find_outputs(replace(graph, outputs=others or graph.outputs), settings.output_name)
        self._goal = settings.loss if settings.loss and settings.own_loss else self.outputs.scores
        self._record = TrainingRecord() if self._encoder else stored_record(model)
        # The recorded objective is that of a regressor's own output.
        is_recorded = not classifier and self.outputs.classes is None and self._goal in graph.output_names
        self.settings = with_recorded_loss(settings, self._record if is_recorded else TrainingRecord())
        is_open = is_recorded and settings.loss is None and self._record.objective is None
        self._seems_poisson = is_open and has_log_link(graph, self._goal)
        self.reading = SampleReader(model, graph, self._goal, self.outputs.scores, settings, classifier=classifier)
        self.collated = Collated(model, self.outputs.scores, has_cache=has_cache(self.original.model))
        self._weights: ChosenWeights | None = None
        self._steppers: dict[tuple[object, ...], Stepper] = {}
        self._predictor: Predictor | None = None

    def adopt(self, state: TrainingState) -> None:
        self._open(self.adaptation.of_state(state))
        with_weights(self._working, state.weights)
        if self._classifier and state.classes is None:
            raise TrainingError("The state has no classes, so it is not that of a classifier.")
        self.state, self._predictor = state, None

    def predictor(self) -> Predictor:
        assert self.state is not None
        if self._predictor is None:
            self._predictor = Predictor(self._working, self.outputs, self.state, self.settings)
        return self._predictor

    @cached_property
    def has_scores_by_token(self) -> bool:
        name = self.outputs.scores
        return are_by_token(inferred_sizes(prepare_model(self._working).graph, [name]).get(name, ())[1:])

    def fit(
        self,
        samples: Samples | Batches,
        validation: Samples | Batches | None = None,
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
        open_device(self.settings)
        if start is not None and start is not self.state:
            self._open(self.adaptation.of_state(start))
        self._check_settings(mode)
        seed = start.seed if start else secrets.randbits(32) if seed is None else seed
        readers = {True: self.reading.all_inputs.reader(), False: self.reading.x_inputs.reader()}
        data, held_out, names = self.reading.datasets(
            samples, validation, readers, seed, warn if mode != "partial" else None
        )
        for notice in (notice for reader in readers.values() for notice in reader.notices.messages()):
            warn(UserWarning(notice))
        first = data.parts.sample[0]
        tallies = [part.tally for part in (data, held_out) if part]
        labels = np.concatenate([tally.labels for tally in tallies[: 1 if validation else 2]])
        # With a rate of the user's own and no early stopping, the steps are those asked for, and nothing is guessed.
        may_guess = self.settings.has_automatic_rate or (mode != "partial" and bool(self.settings.early_stopping))
        if self._seems_poisson:
            are_amounts = all(tally.least >= 0 for tally in tallies)
            self.settings = replace(self.settings, loss="poisson" if may_guess and are_amounts else "squared_error")
        new_head = start.new_head if start else self._fit_head(data, labels, classes, seed)
        stepper = self._stepper(first, names, may_guess)
        objective = stepper.objective
        state = self._chosen().first_state(start, seed, mode)
        if start is not None and start is not self.state:
            with_weights(self._working, start.weights)
        state.new_head, state.lora_scale = new_head, self.adaptation.lora_scale
        if start is None and (unused := self._chosen().notice):
            warn(unused)
        state.multilabel, state.raw_scores = objective.task == "multilabel", objective.raw_scores
        state.head_layout = self.adaptation.head_layout(multilabel=state.multilabel)
        state.class_axis, state.flat_target = objective.class_axis, first.y is None or first.y.ndim == 1
        if self._classifier and first.y is None:
            state.classes, state.raw_scores = self._own_loss_classes(first.rows)
        elif self._classifier:
            state.classes = self._classes(state, classes, labels, objective)
        settings, known = self.settings, self._single_classes(state)
        # The holdout takes them too, so that early stopping watches the loss that is trained.
        by_class = weights_by_class(settings.class_weight, data, known)
        examples = examples_of(data, objective, settings, known, by_class)
        held_examples = examples_of(held_out, objective, settings, known, by_class) if held_out else None
        loop = Loop(stepper, settings, state, examples, held_examples)
        more = {"fit": settings.max_iter, "partial": 1, "resume": settings.max_iter - len(state.loss_curve)}[mode]
        is_unchecked = mode != "partial" and held_out is None and not settings.anchor
        n_targets = 1 if objective.task == "classify" else objective.n_columns
        n_samples = data.tally.terms if objective.class_axis else data.parts.count
        if is_unchecked and (warning := unchecked_fit(state.weights, n_samples, n_targets)):
            warn(warning)
        # Earlier fits may have had another holdout.
        earlier = 0 if mode == "resume" else len(state.validation_loss_curve)
        self.state, self._predictor, state.holdout = state, None, None
        state.inference_mode = True
        # A model that is to be made monotone must not come back as it was.
        may_end_as_it_was = settings.early_stopping and held_out and self._guard.original_complies
        original = self._chosen().originals() if may_end_as_it_was else None
        loop.run(len(state.loss_curve) + more, original, may_stop=mode != "partial")
        try:
            found: list[Warning | None] = []
            if held_out and held_examples:
                state.holdout = holdout = self._holdout(stepper, state, held_out, held_examples)
                curve = state.validation_loss_curve[earlier:]
                kept = original_kept(holdout, has_new_head=bool(self._encoder)) if state.best_epoch == 0 else None
                found.append(kept or overfitted(holdout, curve))
            # A stream of partial fits is told once.
            if not (self._keeps_order(may_guess) or (mode == "partial" and self._has_lost_order)):
                found.append(self._guard.check(state.weights, first.rows, names))
                self._has_lost_order = found[-1] is not None
        except KeyboardInterrupt:
            state.stop_reason = "interrupted"
        if mode != "partial":
            stepper.device.release()
        for problem in filter(None, found):
            warn(problem)

    def dry_step(self, samples: Samples) -> StepRun:
        """A step on the first batch of `samples`. It trains nothing."""
        assert self.state is not None
        reader = self.reading.reader_for(samples)
        data, state = self.reading.checked(samples, reader), replace(self.state, rate=self.state.rate or 0.0)
        stepper = self._stepper(data, reader.names, self.settings.has_automatic_rate)
        whole = Dataset.in_memory([data], classifier=self._classifier)
        examples = examples_of(whole, stepper.objective, self.settings, self._single_classes(state), None)
        return Loop(stepper, self.settings, state, examples, None).dry_step()

    def _check_settings(self, mode: str) -> None:
        settings = self.settings
        if settings.loss is None:
            raise TrainingError(
                f"The model was trained for {quoted(self._record.objective)}, which is none of the losses here, and "
                f"another would change what it predicts. To tune it all the same, name a loss: {listed(LOSSES)}."
            )
        if mode == "partial" and settings.early_stopping and settings.early_stopping != "auto":
            raise TrainingError("partial_fit does not stop early: set early_stopping=False.")
        if mode == "partial" and settings.class_weight == "balanced":
            raise TrainingError(
                "partial_fit sees too few samples to balance: give class_weight a number for each label."
            )
        if self._classifier and settings.is_for_amounts:
            raise TrainingError(f"The loss {quoted(settings.loss)} is for counts and amounts, and not for classes.")

    def _fit_head(self, data: Dataset, labels: Tensor, given: Any, seed: int) -> dict[str, Tensor]:
        """Puts it on the model, if one is asked for, and gives its weights."""
        if self._encoder is None:
            return {}
        y, classes = data.parts.sample[0].y, None
        assert y is not None
        multilabel = self._classifier and y.size > len(y)
        if multilabel and not set(labels.tolist()) <= {0, 1}:
            raise TrainingError("A head pools each sample, so y must be one label for each, or a matrix of 0 and 1.")
        if self._classifier and not multilabel:
            classes = distinct_labels(labels if given is None else np.asarray(given))[0]
            if len(classes) < 2:
                raise TrainingError(
                    f"A new head needs two or more classes, and y holds one class, {listed(classes)}. "
                    "partial_fit takes them all as classes=."
                )
            classes = choose_classes(classes, None, labels, len(classes))
        link = head_link(self.settings, classifier=self._classifier, multilabel=multilabel)
        by_class = weights_by_class(self.settings.class_weight, data, classes)
        head = fit_head(self._encoder, data, self.settings, link, classes, by_class, seed)
        self._open(self.adaptation.with_head(head))
        return {"weight": head.weight, "bias": head.bias}

    def _single_classes(self, state: TrainingState) -> Tensor | None:
        """The classes, if each target is one of them."""
        return None if state.multilabel or self.settings.own_loss else state.classes

    def _holdout(
        self, stepper: Stepper, state: TrainingState, held_out: Dataset, examples: Parts[Rows]
    ) -> dict[str, Any]:
        figures: dict[str, Any] = {"samples": held_out.parts.count}
        figures["metric"] = None if self.settings.own_loss else "accuracy" if self._classifier else "r2"
        for when, weights in (("before", self._chosen().originals()), ("after", state.weights)):
            figures[f"loss_{when}"] = stepper.loss_of(weights.values(), examples)
            figures[f"score_{when}"] = score_on(
                held_out.parts, self._working, self.outputs, replace(state, weights=weights), self.settings
            )
        return figures

    def _chosen(self) -> ChosenWeights:
        if self._weights is None:
            self._weights = ChosenWeights(self._working, self._goal, self.adaptation, self._trainable, self.settings)
        return self._weights

    @cached_property
    def _guard(self) -> MonotoneGuard:
        return MonotoneGuard(self._working, self._chosen().roles, self.outputs.scores)

    def _keeps_order(self, may_guess: bool) -> bool:
        return self.settings.monotone == "auto" and (may_guess or self._record.monotone is not None)

    def _stepper(self, data: Checked, names: ColumnNames, may_guess: bool) -> Stepper:
        rows = data.rows
        key = (0 if data.y is None else data.y.ndim, self.settings.loss, self._keeps_order(may_guess))
        if key not in self._steppers or not self._steppers[key].objective.serves(rows):
            monotone, constraints = self.settings.monotone, {}
            if self._keeps_order(may_guess):
                constraints = self._guard.kept(self._record.monotone)
            elif monotone is not None and monotone != "auto":
                constraints = self._guard.projections(monotone, rows, names)
            objective = Objective(
                self._working,
                self._chosen().roles,
                self._goal,
                self.settings,
                data,
                constraints,
                classifier=self._classifier,
            )
            self._steppers = {key: Stepper(objective, self.settings)}
        return self._steppers[key]

    def _own_loss_classes(self, rows: Rows) -> tuple[Tensor, bool]:
        """The classes and whether the scores are logits, where the loss says nothing of either."""
        model, name = prepare_model(self._working), self.outputs.scores
        scores = BatchRunner(model, [name], "numpy").run(take_rows(rows, slice(8)))[0]
        raw = not (find_logits(model.graph, name, builder_beside(model.graph)) or are_probabilities(scores))
        return np.arange(max(2, scores[0].size)) if self.outputs.classes is None else self.outputs.classes, raw

    def _classes(self, state: TrainingState, given: Any, y: Tensor, objective: Objective) -> Tensor:
        if state.multilabel:
            return np.arange(objective.n_columns)
        own = self.outputs.classes if state.classes is None else state.classes
        if own is None and given is None and objective.raw_scores:
            graph = prepare_model(self.original.model).graph
            check_head(graph, self.outputs.scores, objective.n_columns, len(set(y.ravel().tolist())))
        return choose_classes(own, given, y, objective.n_columns)
