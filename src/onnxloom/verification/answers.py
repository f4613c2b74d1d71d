"""Pairs the file's outputs with the estimator's methods, and measures how far apart their answers are."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxloom.converting.estimator import METHODS, as_matrix, call
from onnxloom.converting.trees.libraries import is_a
from onnxloom.errors import FeedError, OnnxLoomError, quoted, sentence
from onnxloom.values import Tensor, is_float


class Answers(NamedTuple):
    """A matrix of each, which has no columns if the model gives none."""

    scores: Tensor
    labels: Tensor

    def take(self, rows: Tensor) -> "Answers":
        return Answers(self.scores[rows], self.labels[rows])

    def negated(self) -> "Answers":
        return Answers(-self.scores, self.labels)


@dataclass(frozen=True)
class Pairing:
    """The output `scores` answers the estimator's `method`, in `width` columns. `label` answers `predict`.

    Where each class has an output of its own, `more_scores` are those after the first. `atol` may have a number for
    each column of the scores.
    """

    scores: str | None
    method: str
    width: int
    label: str | None
    more_scores: tuple[str, ...] = ()
    atol: Tensor | float = 0.0
    rtol: float = 0.0

    @property
    def outputs(self) -> list[str]:
        return [name for name in (self.scores, *self.more_scores, self.label) if name]

    def of_file(self, values: dict[str, Tensor]) -> Answers:
        nothing = np.zeros((len(values[self.outputs[0]]), 0))
        scores = np.hstack(
            [nothing, *(values[name] for name in (self.scores, *self.more_scores) if name)],
            dtype=float,
            casting="unsafe",
        )
        if scores.shape[1] != self.width:
            scores = np.full((len(scores), self.width), np.nan)
        return Answers(scores, values[self.label] if self.label else nothing)

    def of_estimator(self, last: Any, features: Any) -> Answers:
        scores = _scores(last, self.method, features, self.width) if self.scores else None
        if not self.label:
            assert scores is not None
            return Answers(scores, scores[:, :0])
        if scores is not None and _is_booster(last):
            return Answers(scores, scores.argmax(1)[:, None])
        labels = as_matrix(call(last, "predict", features))
        return Answers(np.zeros((len(labels), 0)) if scores is None else scores, labels)

    def apart(self, got: Answers, want: Answers, share: float = 1, slack: float = 0) -> Tensor:
        """Which rows have a score beyond the tolerance, or beyond a `share` of it and some `slack`."""
        close = np.isclose(got.scores, want.scores, share * self.rtol, share * self.atol + slack, equal_nan=True)
        return np.asarray(~close.all(1))

    def differ(self, got: Answers, want: Answers) -> Tensor:
        """Which rows are apart, or have another label although rounding cannot have changed the best class."""
        lead = _lead(want.scores)
        # Where both have an exact tie, another label comes of another rule for ties.
        by_rounding = (lead <= np.max(self.atol)) & ((lead != 0) | (_lead(got.scores) != 0))
        return self.apart(got, want) | (flips(got, want) & ~by_rounding)


def _lead(scores: Tensor) -> Tensor:
    """Of each row's best score over the next."""
    best = np.sort(scores, axis=1)[:, -2:]
    return best[:, 1] - best[:, 0] if best.shape[1] == 2 else np.full(len(best), np.inf)


def flips(got: Answers, want: Answers) -> Tensor:
    texts = any(labels.dtype.kind in "OSU" for labels in (got.labels, want.labels))
    return np.asarray(
        (got.labels.astype(str) != want.labels.astype(str) if texts else got.labels != want.labels).any(1)
    )


def gaps(got: Tensor, want: Tensor) -> Tensor:
    """The largest difference in each row. NaN equals NaN, and is infinitely far from any number."""
    with np.errstate(invalid="ignore"):
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        return np.where(same, 0, np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf)).max(1, initial=0)


def pair(values: dict[str, Tensor], last: Any, features: Any) -> Pairing:
    """`values` are the file's outputs for the rows of which the last step gets `features`."""
    floats = [name for name, value in values.items() if is_float(value.dtype)]
    labels = [name for name in values if name not in floats]
    # Exporters give one-hot codes and bins as numbers of any type.
    scores, label = next(iter(floats), None), next(iter(labels), None)
    if not hasattr(last, "predict"):
        scores, label = scores or label, None
    if scores is None:
        return Pairing(None, "predict", 0, label)
    one_each = len(floats) == len(getattr(last, "classes_", ())) and all(values[n].shape[1] == 1 for n in floats)
    more = tuple(floats[1:]) if one_each else ()
    got, distances, failure = np.hstack([values[name] for name in (scores, *more)]).astype(np.float64), {}, None
    for method in (method for method in METHODS if hasattr(last, method)):
        try:
            want = _scores(last, method, features, got.shape[1])
        except Exception as error:
            failure = failure or error
            continue
        if want.shape == got.shape and not (method == "predict" and label and not _is_booster(last)):
            distances[method] = np.median(gaps(got, want))
    if not distances and getattr(last, "boosting_type", None) in ("rf", "random_forest") and label:
        # The export of LightGBM's random forest has two columns, however many classes there are.
        return Pairing(scores, "predict_proba", len(last.classes_), label)
    if not distances:
        if failure is not None:
            raise refusal(failure) from failure
        raise OnnxLoomError(
            f"No method of the {type(last).__name__} gives the {got.shape[1]} columns of the output {quoted(scores)}. "
            "Is this the estimator that was exported?"
        )
    return Pairing(scores, min(distances, key=lambda method: distances[method]), got.shape[1], label, more)


def unpaired(output: str, last: Any, features: Any) -> Pairing:
    """For a file that gives nothing."""
    method = next(method for method in METHODS if hasattr(last, method))
    return Pairing(output, method, as_matrix(call(last, method, features)).shape[1], None)


def refusal(error: Exception) -> FeedError:
    return FeedError(f"The estimator cannot take the table. {type(error).__name__}: {sentence(error)}")


def _is_booster(last: Any) -> bool:
    return is_a(last, "lightgbm", "Booster") or is_a(last, "xgboost", "Booster")


def _scores(last: Any, method: str, features: Any, width: int) -> Tensor:
    scores = as_matrix(call(last, method, features)).astype(np.float64)
    if (scores.shape[1], width) == (1, 2) and (method == "decision_function" or _is_booster(last)):
        return np.hstack([-scores if method == "decision_function" else 1 - scores, scores])
    return scores[:, 1:] if (scores.shape[1], width, method) == (2, 1, "predict_proba") else scores
