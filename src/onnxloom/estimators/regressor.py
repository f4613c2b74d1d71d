"""OnnxRegressor."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from sklearn.base import RegressorMixin

from onnxloom.estimators.trainable import TrainableEstimator
from onnxloom.training.data.samples import Samples
from onnxloom.values import Tensor


@dataclass(repr=False, eq=False)
class OnnxRegressor(RegressorMixin, TrainableEstimator):  # type: ignore[misc]
    """Fine-tunes an ONNX model so that its output matches numbers, or so that a loss of its own falls.

    `model_onnx` is a path, bytes or a ModelProto. `weights_to_train` holds names or patterns; see `list_weights`.
    `loss` is "squared_error", "absolute_error", "elastic", "huber", "log_loss", "poisson", "tweedie", "quantile", or
    the name of a value of the model; None is the one that the file records or shows, or else "squared_error".
    `max_iter` counts epochs. docs/training.md describes every parameter.
    """

    _: KW_ONLY
    tweedie_power: float | None = None
    quantile: float | Sequence[float] | None = None

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """One more epoch, on these samples."""
        return self._partial_fit(Samples(X, y, sample_weight))

    def predict(self, X: Any) -> Tensor:
        predictor = self._predictor()
        return predictor.values(self._rows(X, predictor.tables, reset=False))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
