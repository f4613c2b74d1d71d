"""Estimators that hold others: calibrations, votes, stacks, bags and transformed targets."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import scipy.sparse

from onnxloom.converting.arithmetic import interpolated, looked_up
from onnxloom.converting.conversion import PREDICTORS, TRANSFORMERS, Conversion, rule
from onnxloom.converting.estimator import as_matrix, call, steps_of
from onnxloom.converting.features import Column, Features, columns_of
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.trees.libraries import is_a
from onnxloom.converting.writer import FLOAT64, INT64, Matrix, side_by_side, where

# What scikit-learn adds to a probability before it takes the logarithm for a temperature.
_TINY = 1e-12
# What a forest's probability may lose when it is summed in float32.
_FLOAT32_SUM = 1e-5


def _mean(parts: Sequence[Matrix], weights: Any = None) -> Matrix:
    if weights is None:
        return reduce(add, parts) / len(parts)
    return reduce(add, [part * float(weight) for part, weight in zip(parts, weights, strict=True)]) / float(
        sum(weights)
    )


def _both(second: Matrix) -> Matrix:
    return side_by_side([1 - second, second])


def _response(estimator: Any, *methods: str) -> str:
    return next(method for method in methods if hasattr(estimator, method))


def _named_members(step: Any) -> Iterator[tuple[str, Any]]:
    return ((name, member) for name, member in step.named_estimators_.items() if not isinstance(member, str))


def _as_array(x: Features) -> Features:
    """For members that were fitted on arrays."""
    return Features(x.columns, x.sample.tocsr() if scipy.sparse.issparse(x.sample) else np.asarray(x.sample))


def _votes(conversion: Conversion, member: Any, x: Features) -> Matrix:
    return conversion.answer(member, "predict", x).equals(np.arange(len(member.classes_))).astype(FLOAT64)


def _check_classes(member: Any, step: Any) -> None:
    if len(member.classes_) != len(step.classes_):
        raise UnreadableError("one of its members has not seen every class")


@rule(PREDICTORS, "IsotonicRegression")
def isotonic(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix:
    numbers = x.numbers(step.X_thresholds_.dtype)
    curve = interpolated(numbers, step.X_thresholds_, step.y_thresholds_)
    if step.out_of_bounds == "clip":
        return curve
    return where(numbers < step.X_min_, np.nan, where(numbers > step.X_max_, np.nan, curve))


@rule(PREDICTORS, "CalibratedClassifierCV")
def calibrated(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    if method == "predict":
        return None
    return _mean([_calibrated_member(conversion, step, member, x) for member in step.calibrated_classifiers_])


def _calibrated_member(conversion: Conversion, step: Any, member: Any, x: Features) -> Matrix:
    _check_classes(member.estimator, step)
    response = _response(member.estimator, "decision_function", "predict_proba")
    with conversion.with_digits(member.method != "sigmoid"):
        scores = conversion.answer(member.estimator, response, x).astype(FLOAT64)
    if member.method == "temperature":
        logits = side_by_side([-scores, scores]) if scores.width == 1 else scores
        logits = (logits + _TINY).op("Log") if response == "predict_proba" else logits
        return (logits * float(member.calibrators[0].beta_)).op("Softmax", axis=1)
    shares = []
    for place, curve in enumerate(member.calibrators, scores.width - len(member.calibrators)):
        score = scores.take([place])
        if member.method == "sigmoid":
            shares.append((-(score * float(curve.a_) + float(curve.b_))).op("Sigmoid"))
        else:
            knots = curve.X_thresholds_
            shares.append(interpolated(score.astype(knots.dtype), knots, curve.y_thresholds_))
    if len(shares) == 1:
        return _both(shares[0])
    total = reduce(add, shares)
    return where(total.equals(0), 1 / len(shares), side_by_side(shares) / total)


@rule(PREDICTORS, "VotingClassifier", "VotingRegressor")
def vote(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    voting = getattr(step, "voting", None)
    if voting == "soft" and method == "predict":
        if not any(_voters(member) for _, member in _named_members(step)):
            return None
        shares = [_exact_shares(conversion, member, x, name) for name, member in _named_members(step)]
        return _mean(shares, step._weights_not_none).argmax()
    parts = [conversion.answer(member, method, x, name) for name, member in _named_members(step)]
    if voting == "hard":
        parts = [part.equals(np.arange(len(step.classes_))) for part in parts]
    mean = _mean([part.astype(FLOAT64) for part in parts], step._weights_not_none)
    return mean.argmax() if voting == "hard" else mean


def _voters(member: Any) -> int:
    """The trees of a forest whose probabilities are shares of them, or else 0."""
    last = steps_of(member)[-1].estimator
    return len(last.estimators_) if is_a(last, "sklearn", "ForestClassifier") else 0


def _exact_shares(conversion: Conversion, member: Any, x: Features, name: str) -> Matrix:
    """The votes of forests often tie, and then scikit-learn's own rounding of their shares decides."""
    shares = conversion.answer(member, "predict_proba", x, name).astype(FLOAT64)
    if not (count := _voters(member)):
        return shares
    whole = (shares * count).op("Round") / count
    return where(abs(shares - whole) < _FLOAT32_SUM, whole, shares)


@rule(PREDICTORS, "StackingClassifier", "StackingRegressor")
def stack(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    return conversion.answer(step.final_estimator_, method, conversion.transformed(step, x), "final_estimator")


@rule(TRANSFORMERS, "StackingClassifier", "StackingRegressor")
def stacked(conversion: Conversion, step: Any, x: Features) -> list[Column]:
    parts = []
    for (name, member), response in zip(_named_members(step), step.stack_method_, strict=True):
        with conversion.with_digits():
            part = conversion.answer(member, response, x, name)
        parts.append(part.take([1]) if response == "predict_proba" and len(step.classes_) == 2 else part)
    return [*columns_of(*parts), *(x.columns if step.passthrough else ())]


@rule(PREDICTORS, "BaggingClassifier", "BaggingRegressor")
def bag(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    classifies = hasattr(step, "classes_")
    if classifies and method == "predict":
        return None
    x, parts = _as_array(x), []
    for member, places in zip(step.estimators_, step.estimators_features_, strict=True):
        if hasattr(member, method):
            part = conversion.answer(member, method, x.take(places)).astype(FLOAT64)
        else:
            part = _votes(conversion, member, x.take(places))
        if method == "predict_proba" and len(member.classes_) < len(step.classes_):
            # Its draw of the rows lacked a class.
            part = part @ np.eye(len(step.classes_))[member.classes_]
        parts.append(part)
    return _mean(parts)


@rule(PREDICTORS, "AdaBoostClassifier")
def weighted_votes(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    if method == "predict":
        return None
    x, rivals = _as_array(x), len(step.classes_) - 1
    votes = [_votes(conversion, member, x) for member in step.estimators_]
    shares = _mean(votes, step.estimator_weights_[: len(votes)])
    decision = shares - (1 - shares) / rivals
    if method == "predict_proba":
        return (decision / rivals).op("Softmax", axis=1)
    return decision.take([1]) * 2 if rivals == 1 else decision


@rule(PREDICTORS, "OneVsRestClassifier")
def one_against_rest(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    response = _response(step.estimators_[0], "decision_function", "predict_proba") if method == "predict" else method
    parts = [conversion.answer(member, response, x) for member in step.estimators_]
    scores = side_by_side([part.take([part.width - 1]).astype(FLOAT64) for part in parts])
    if method == "predict" and (step.multilabel_ or scores.width == 1):
        return (scores > (0.5 if response == "predict_proba" else 0)).astype(INT64)
    if method == "predict":
        return scores.argmax()
    if method != "predict_proba" or step.multilabel_:
        return scores
    return _both(scores) if scores.width == 1 else scores / where(scores.row_sums().equals(0), 1, scores.row_sums())


def _of_target(conversion: Conversion, member: Any, method: str, x: Features) -> Matrix:
    """Of a label's two probabilities, the second."""
    answer = conversion.answer(member, method, x)
    return answer.take([answer.width - 1])


@rule(PREDICTORS, "MultiOutputRegressor", "MultiOutputClassifier")
def each_target(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix:
    return side_by_side([_of_target(conversion, member, method, x) for member in step.estimators_])


@rule(PREDICTORS, "RegressorChain", "ClassifierChain")
def chained_targets(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix:
    x, link, parts = _as_array(x), getattr(step, "chain_method_", "predict"), []
    for member in step.estimators_:
        with conversion.with_digits():
            parts.append(_of_target(conversion, member, method, x))
            passed_on = _of_target(conversion, member, link, x).astype(FLOAT64)
        cells = [x.sample, as_matrix(call(member, link, x.sample))[:, -1:].astype(FLOAT64)]
        sample = scipy.sparse.hstack(cells, "csr") if x.is_sparse else np.hstack(cells)
        x = Features([*x.columns, *columns_of(passed_on)], sample)
    return side_by_side([parts[place] for place in np.argsort(step.order_)])


@rule(PREDICTORS, "RFE")
def after_elimination(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix:
    return conversion.answer(step.estimator_, method, conversion.transformed(step, x))


@rule(PREDICTORS, "TransformedTargetRegressor")
def transformed_target(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix:
    raw = conversion.answer(step.regressor_, method, x, "regressor")
    sample = as_matrix(call(step.regressor_, method, x.sample))
    return conversion.inverted(step.transformer_, Features(columns_of(raw), sample)).numbers()


@rule(PREDICTORS, "FixedThresholdClassifier", "TunedThresholdClassifierCV")
def thresholded(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix:
    member = getattr(step, "estimator_", step.estimator)

    def answer(method: str) -> Matrix:
        with conversion.with_digits():
            return conversion.answer(member, method, x)

    if method != "predict":
        return answer(method)
    response = step.response_method
    response = _response(member, "predict_proba", "decision_function") if response == "auto" else response
    if hasattr(step, "best_threshold_"):
        threshold, label = step.best_threshold_, step._curve_scorer._get_pos_label()
    else:
        threshold, label = step.threshold, step.pos_label
        threshold = (0.5 if response == "predict_proba" else 0) if threshold == "auto" else threshold
    positive = 1 if label is None else step.classes_.tolist().index(label)
    scores = answer(response)
    score = scores.take([positive]) if scores.width == 2 else scores if positive else -scores
    # A forest's share of votes is often the threshold itself.
    return looked_up(np.array([1 - positive, positive]), (score >= float(threshold) - _TINY).astype(INT64))
