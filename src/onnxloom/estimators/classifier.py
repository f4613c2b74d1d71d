"""OnnxClassifier."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from onnxloom.estimators.trainable import TrainableEstimator
from onnxloom.training.data.samples import Samples
from onnxloom.training.data.targets import are_counted, checked_sample_weight
from onnxloom.training.errors import TrainingError
from onnxloom.training.reports.holdout import count_right
from onnxloom.training.tuner import Tuner
from onnxloom.values import Tensor


@dataclass(repr=False, eq=False)
class OnnxClassifier(ClassifierMixin, TrainableEstimator):  # type: ignore[misc]
    """Fine-tunes an ONNX classifier on the scores behind its probabilities, with its own labels.

    `model_onnx` is a path, bytes or a ModelProto. `weights_to_train` holds names or patterns; see `list_weights`.
    `max_iter` counts epochs. docs/training.md describes every parameter.
    """

    loss: str | None = "log_loss"
    _: KW_ONLY
    class_weight: str | Mapping[Any, float] | None = None

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None) -> Self:
        """One more epoch, on these samples. `classes` labels the columns of a model that has no labels itself.

        Samples whose tokens' labels are all -100 change nothing.
        """
        return self._partial_fit(Samples(X, y, sample_weight), classes)

    def predict(self, X: Any) -> Tensor:
        predictor = self._predictor()
        return predictor.labels(self._rows(X, predictor.tables, reset=False))

    def predict_proba(self, X: Any) -> Tensor:
        """The last axis has an entry for each of `classes_`."""
        predictor = self._predictor()
        return predictor.probabilities(self._rows(X, predictor.tables, reset=False))[..., self._column_order()]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The accuracy. If each token or pixel has a label, it is over those whose label is not -100.

        The `labels` of a dict are taken as `fit` takes them.
        """
        is_by_token, collated = self._state.class_axis, self._tuner.collated
        X, y, *_ = collated.with_labels(Samples(collated.with_positions(X), y))
        if y is None:
            raise TrainingError("score needs y, or a dict with labels.")
        if not is_by_token:
            return float(super().score(X, y, sample_weight))
        predicted, labels = self.predict(X), np.asarray(y)
        if labels.shape != predicted.shape:
            raise TrainingError(f"y has shape {list(labels.shape)}, where these samples need {list(predicted.shape)}.")
        weights = checked_sample_weight(sample_weight, len(labels))
        right, total = count_right(predicted, labels, by_token=True, weights=weights)
        return float(right / total)

    @property
    def classes_(self) -> Tensor:
        """Sorted, as scikit-learn's metrics assume, whatever the order of the model's columns."""
        return np.asarray(self._state.classes)[self._column_order()]

    def _column_order(self) -> Tensor:
        return np.argsort(np.asarray(self._state.classes), kind="stable")

    def _checked(self, samples: Samples, tuner: Tuner, *, reset: bool) -> Samples:
        samples = super()._checked(samples, tuner, reset=reset)
        if samples.y is None or hasattr(samples.y, "toarray"):
            return samples
        y = np.asarray(samples.y)
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) and not tuner.has_scores_by_token else y
        assert_all_finite(y, input_name="y")
        # Integers are labels, and scikit-learn would warn that a batch of them has too many distinct ones.
        if y.dtype.kind not in "biu" and (labels := y[are_counted(y)]).size:
            check_classification_targets(labels)
        return samples._replace(y=y)
