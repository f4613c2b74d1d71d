"""What the classifier and the regressor share: the parameters, fitting, and the trained state."""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np
import onnx
from sklearn.base import is_classifier
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from onnxloom.estimators.base import OnnxEstimator
from onnxloom.graph.load import ModelSource
from onnxloom.inspection.runs.own_nodes import OwnNodes
from onnxloom.inspection.runs.profile import Profile, record_profile
from onnxloom.tables.columns.matching import column_names
from onnxloom.training.data.batches import Batches, samples_or_batches
from onnxloom.training.data.samples import Samples
from onnxloom.training.data.tables import TableInputs
from onnxloom.training.data.targets import are_all_left_out
from onnxloom.training.errors import TrainingError
from onnxloom.training.fitting.state import TrainingState, read_checkpoint, write_checkpoint
from onnxloom.training.model.original import Original
from onnxloom.training.predict import Predictor
from onnxloom.training.reports.plot import plot_loss
from onnxloom.training.schedules import Schedule
from onnxloom.training.settings import Monotone, Settings
from onnxloom.training.tuner import Tuner
from onnxloom.values import Tensor

Path = str | os.PathLike[str]


# A dataclass writes the long __init__ that scikit-learn reads the parameters from.
@dataclass(repr=False, eq=False)
class TrainableEstimator(OnnxEstimator):
    model_onnx: ModelSource
    weights_to_train: str | Iterable[str] | None = None
    loss: str | None = None
    penalty: str | None = None
    optimizer: str = Settings.optimizer
    learning_rate: float | str | Schedule = Settings.learning_rate
    batch_size: int = Settings.batch_size
    max_iter: int = Settings.max_iter
    tol: float | None = Settings.tol
    early_stopping: bool | str = Settings.early_stopping
    warm_start: bool = False
    device: str = Settings.device
    random_state: Any = None
    verbose: int = 0
    _: KW_ONLY
    output_name: str | None = None
    head: str | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    columns: Iterable[str] | None = None
    huber_delta: float | None = None
    loss_l1_ratio: float = Settings.loss_l1_ratio
    anchor: float = Settings.anchor
    monotone: Monotone | None = Settings.monotone
    alpha: float = Settings.alpha
    l1_ratio: float = Settings.l1_ratio
    learning_rate_init: float = Settings.learning_rate_init
    momentum: float = Settings.momentum
    beta_1: float = Settings.beta_1
    beta_2: float = Settings.beta_2
    epsilon: float = Settings.epsilon
    weight_decay: float = Settings.weight_decay
    shuffle: bool = True
    n_iter_no_change: int = Settings.n_iter_no_change
    validation_fraction: float = Settings.validation_fraction
    checkpoint: Path | None = None
    engine: str = Settings.engine
    threads: int | None = None

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        *,
        resume_from: Path | None = None,
    ) -> Self:
        """Trains for up to `max_iter` epochs. X is an array, a table or a dict of feeds.

        With no y, X may be batches: anything that gives `(X, y)` anew in each epoch. So may X_val.

        `resume_from` is a checkpoint of this same fit, which then goes on to the result that it would have had.
        """
        if X_val is None and y_val is not None:
            raise TrainingError("y_val is given without X_val.")
        validation = None if X_val is None else samples_or_batches(X_val, y_val)
        samples = samples_or_batches(X, y, sample_weight)
        if resume_from is not None:
            return self._train(samples, validation, read_checkpoint(resume_from), "resume")
        start = self._state if self.warm_start and self.__sklearn_is_fitted__() else None
        return self._train(samples, validation, start, "fit")

    def get_trained_onnx(self, model: ModelSource | None = None) -> onnx.ModelProto:
        """The tuned model, in inference mode, or else `model` with the weights that it shares by name."""
        state = self._state
        target, state = self._tuner.adaptation.exported(state, None if model is None else Original.load(model))
        return target.tuned(state, partly=model is not None)

    def save_onnx(self, path: Path) -> None:
        """Writes the tuned model atomically. Past protobuf's limit its tensors go to a file beside it."""
        state = self._state
        target, state = self._tuner.adaptation.exported(state)
        target.save_tuned(state, path)

    def get_state(self) -> dict[str, Any]:
        """A copy of the weights, the optimizer's memory and the history, as plain data and arrays."""
        return self._state.to_dict()

    def set_state(self, state: Mapping[str, Any]) -> Self:
        """Makes the estimator what it was at `get_state`. It need not have been fitted."""
        return self._adopt(Original.load(self.model_onnx), TrainingState.from_dict(state))

    def save_checkpoint(self, path: Path) -> None:
        write_checkpoint(self._state, path)

    def load_checkpoint(self, path: Path) -> Self:
        return self._adopt(Original.load(self.model_onnx), read_checkpoint(path))

    def profile_step(self, X: Any, y: Any = None, *, runs: int = 3) -> Profile:
        """The time and bytes of each kernel of a step on the first batch of X. The estimator stays as it is."""
        check_is_fitted(self)
        tuner = self._tuner
        if tuner.asked != (settings := self._settings()):
            tuner = Tuner(tuner.original, settings, classifier=is_classifier(self))
            tuner.adopt(self._state)
        step = tuner.dry_step(self._checked(Samples(X, y), tuner, reset=False))
        parsed = step.session._parsed
        with np.errstate(all="ignore"):
            return record_profile(step.run, runs, OwnNodes(parsed.graph, parsed.running))

    def plot_loss(self, ax: Any = None) -> Any:
        """Draws the loss of each epoch on Matplotlib axes, and returns them."""
        return plot_loss(self._state, ax)

    @property
    def trained_coef_(self) -> dict[str, Tensor]:
        return {name: value.copy() for name, value in self._state.weights.items()}

    @property
    def loss_curve_(self) -> list[float]:
        return list(self._state.loss_curve)

    @property
    def validation_loss_curve_(self) -> list[float]:
        return list(self._state.validation_loss_curve)

    @property
    def holdout_(self) -> dict[str, Any] | None:
        """The loss and the score of the original and the tuned model on the last fit's holdout, if it had one."""
        return copy.copy(self._state.holdout)

    @property
    def best_epoch_(self) -> int | None:
        """The epoch whose weights early stopping kept. 0 is the original model."""
        return self._state.best_epoch

    @property
    def n_iter_(self) -> int:
        return len(self._state.loss_curve)

    @property
    def stop_reason_(self) -> str | None:
        return self._state.stop_reason

    def __sklearn_is_fitted__(self) -> bool:
        return "_tuner" in vars(self)

    @property
    def _state(self) -> TrainingState:
        check_is_fitted(self)
        assert self._tuner.state is not None
        return self._tuner.state

    def _settings(self) -> Settings:
        # A copy, so that a later change to a schedule or a list of names is seen as a change.
        params: dict[str, Any] = {field.name: getattr(self, field.name, field.default) for field in fields(Settings)}
        if isinstance(names := self.weights_to_train, Iterable) and not isinstance(names, str):
            params["weights_to_train"] = tuple(names)
        if isinstance(levels := params["quantile"], Iterable) and not isinstance(levels, str):
            params["quantile"] = tuple(levels)
        if is_classifier(self) and self.loss is None:
            params["loss"] = "log_loss"
        params["columns"] = column_names(self.columns)
        if hasattr(directions := params["monotone"], "tolist"):
            # A pandas Series is a mapping, and an array a list.
            params["monotone"] = getattr(directions, "to_dict", directions.tolist)()
        for name in ("learning_rate", "monotone", "class_weight"):
            params[name] = copy.copy(params[name])
        return Settings(**params)

    def _partial_fit(self, samples: Samples, classes: Any = None) -> Self:
        return self._train(samples, None, self._state if self.__sklearn_is_fitted__() else None, "partial", classes)

    def _train(
        self,
        samples: Samples | Batches,
        validation: Samples | Batches | None,
        start: TrainingState | None,
        mode: str,
        classes: Any = None,
    ) -> Self:
        settings, going_on = self._settings(), start is not None and mode != "resume"
        if start is not None and start.fixed_defaults:
            settings = settings.with_fixed_defaults()
        if going_on and self._tuner.asked == settings:
            tuner = self._tuner
        else:
            model = self._tuner.original if going_on else Original.load(self.model_onnx)
            tuner = Tuner(model, settings, classifier=is_classifier(self))
        before, features = tuner.state, self._features()
        try:
            samples = self._all_checked(samples, tuner, reset=not going_on)
            labels = samples.y if isinstance(samples, Samples) and is_classifier(self) else None
            if mode == "partial" and are_all_left_out(labels):
                return self
            validation = self._all_checked(validation, tuner, reset=False) if validation else None
            # The levels are Tuner.fit, this method, the public one and its caller.
            warn = partial(warnings.warn, stacklevel=4 + (mode == "partial"))
            seed = None if start else self._seed()
            tuner.fit(samples, validation, start=start, mode=mode, seed=seed, classes=classes, warn=warn)
        finally:
            if tuner.state is before or tuner.state is None or (not going_on and self._failed_early(tuner.state)):
                self._set_features(*features)
            else:
                tuner.state.n_features, tuner.state.feature_names = self._features()
                self._tuner: Tuner = tuner
        if self.stop_reason_ == "interrupted":
            warnings.warn(f"Training was interrupted after {self.n_iter_} epochs; the weights are kept.", stacklevel=3)
        return self

    def _failed_early(self, state: TrainingState) -> bool:
        """Whether an error ended a new fit before its first step or, if it would replace a fit, in its first epoch."""
        has_progress = state.loss_curve if self.__sklearn_is_fitted__() else state.step
        return state.stop_reason is None and not has_progress

    def _all_checked(self, given: Samples | Batches, tuner: Tuner, *, reset: bool) -> Samples | Batches:
        if isinstance(given, Samples):
            return self._checked(given, tuner, reset=reset)
        if reset:
            self._set_features(None, None)

        def check(batch: Samples) -> Samples:
            # Arrays may differ in length from batch to batch. The columns of the first table hold for the others.
            is_first_table = hasattr(batch.x, "columns") and not hasattr(self, "n_features_in_")
            return self._checked(batch, tuner, reset=reset and is_first_table)

        return given.map(check)

    def _checked(self, samples: Samples, tuner: Tuner, *, reset: bool) -> Samples:
        samples = samples._replace(x=tuner.collated.with_positions(samples.x))
        # A model's own loss takes the labels as an input.
        samples = samples if tuner.settings.own_loss else tuner.collated.with_labels(samples)
        return samples._replace(x=super()._checked_x(samples.x, tuner.reading.x_inputs, reset=reset))

    def _checked_x(self, X: Any, tables: TableInputs, *, reset: bool) -> Any:
        """For predictions."""
        return super()._checked_x(self._tuner.collated.with_positions(X), tables, reset=reset)

    def _seed(self) -> int:
        generator = check_random_state(self.random_state)
        return int(self.random_state if isinstance(self.random_state, Integral) else generator.randint(2**31))

    def _predictor(self) -> Predictor:
        check_is_fitted(self)
        return self._tuner.predictor()

    def _adopt(self, model: Original, state: TrainingState, settings: Settings | None = None) -> Self:
        tuner = Tuner(model, settings or self._settings(), classifier=is_classifier(self))
        tuner.adopt(state)
        self._tuner = tuner
        self._set_features(state.n_features, state.feature_names)
        return self

    def _fitted_data(self) -> dict[str, Any] | None:
        if not self.__sklearn_is_fitted__():
            return None
        # The model and the settings that predictions depend on are those of the fit, whatever was set since.
        names = (
            "loss",
            "output_name",
            "head",
            "lora_rank",
            "lora_alpha",
            "weights_to_train",
            "columns",
            "engine",
            "threads",
        )
        settings = {name: getattr(self._tuner.asked, name) for name in names}
        return {"model": self._tuner.original.to_plain(), "settings": settings, "state": self.get_state()}

    def _restore(self, fitted: dict[str, Any]) -> None:
        state = TrainingState.from_dict(fitted["state"])
        self._adopt(Original.from_plain(*fitted["model"]), state, Settings(**fitted["settings"]))
