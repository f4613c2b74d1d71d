"""Puts an exporter's known fault into the estimator. If that gives the file's answers, the fault is confirmed."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from onnxloom.converting.estimator import Step, parts_within
from onnxloom.converting.trees.forest import Forest
from onnxloom.values import Tensor
from onnxloom.verification.trial import Trial


def careless_forests(forest: Forest) -> Iterator[Forest]:
    """The forest as exporters misread it: with no number for a gap, and then with no direction for one."""
    if forest.blank is not None:
        yield (forest := replace(forest, blank=None))
    for side in (False, True):
        yield replace(forest, trees=[replace(t, nan_left=np.full(len(t.left), side)) for t in forest.trees])


def without_interpolation(trial: Trial) -> Tensor:
    def curves(estimator: Any) -> list[Any]:
        parts = (curve for part in parts_within(estimator) for curve in getattr(part, "calibrators", [part]))
        return [curve for curve in parts if hasattr(curve, "X_thresholds_")]

    def nearest(curve: Any, scores: Tensor) -> Tensor:
        knots = curve.X_thresholds_
        return curve.y_thresholds_[np.searchsorted((knots[1:] + knots[:-1]) / 2, np.ravel(scores))]

    if not curves(trial.steps[-1].estimator):
        return np.zeros(len(trial.data), bool)
    stepped = copy.deepcopy(trial.steps[-1].estimator)
    for curve in curves(stepped):
        curve.predict = partial(nearest, curve)
    return _repeats_the_file(trial, stepped)


def with_probabilities_calibrated(trial: Trial) -> Tensor:
    """In place of the raw scores that the calibration was fitted on. An isotonic one has become steps as well."""
    last = trial.steps[-1]
    if not any(hasattr(part, "calibrators") for part in parts_within(last.estimator)):
        return np.zeros(len(trial.data), bool)

    def scoring_by_probability(member: Any) -> Callable[[Any], Tensor]:
        def decision_function(rows: Any) -> Tensor:
            shares = member.predict_proba(rows)
            return shares[:, 1] if shares.shape[1] == 2 else shares

        return decision_function

    altered = copy.deepcopy(last.estimator)
    for member in [part.estimator for part in parts_within(altered) if hasattr(part, "calibrators")]:
        vars(member)["decision_function"] = scoring_by_probability(member)
    stepped = without_interpolation(replace(trial, steps=[*trial.steps[:-1], Step(last.name, altered)]))
    return _repeats_the_file(trial, altered) | stepped


def with_other_weights(power: int, trial: Trial) -> Tensor:
    if getattr(trial.steps[-1].estimator, "weights", None) != "distance":
        return np.zeros(len(trial.data), bool)
    other = copy.copy(trial.steps[-1].estimator)
    other.weights = lambda distances: np.maximum(distances, 1e-12) ** -power
    return _repeats_the_file(trial, other)


def with_faults(faults: Sequence[Callable[[Any], Callable[[Any], None] | None]], trial: Trial) -> Tensor:
    """Each of the `faults` gives, for a part of the estimator that it concerns, a function that puts it in."""

    def parts(steps: Sequence[Step]) -> list[Any]:
        return [part for step in steps for part in parts_within(step.estimator)]

    if not all(any(map(fault, parts(trial.steps))) for fault in faults):
        return np.zeros(len(trial.data), bool)
    steps = copy.deepcopy(trial.steps)
    for part, fault in product(parts(steps), faults):
        if put_in := fault(part):
            put_in(part)
    return ~trial.pairing.differ(trial.got, replace(trial, steps=steps).want)


def with_other_logarithm(part: Any) -> Callable[[Any], None] | None:
    def put_in(part: Any) -> None:
        weighting = getattr(part, "_tfidf", part)
        weighting.sublinear_tf, weighted = False, weighting.transform
        weighting.transform = lambda counts, **options: weighted(counts.astype(np.float64).log1p())

    return put_in if getattr(part, "sublinear_tf", False) else None


def with_stop_words_kept(part: Any) -> Callable[[Any], None] | None:
    has_both = getattr(part, "stop_words", None) is not None and part.ngram_range[1] > 1
    return (lambda part: part.set_params(stop_words=None)) if has_both else None


def _repeats_the_file(trial: Trial, last: Any) -> Tensor:
    return ~trial.pairing.differ(trial.got, replace(trial, steps=[*trial.steps[:-1], Step("", last)]).want)
