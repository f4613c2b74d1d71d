"""Puts an exporter's known fault into the estimator. If that gives the file's answers, the fault is confirmed."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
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


def with_other_weights(power: int, trial: Trial) -> Tensor:
    if getattr(trial.steps[-1].estimator, "weights", None) != "distance":
        return np.zeros(len(trial.data), bool)
    other = copy.copy(trial.steps[-1].estimator)
    other.weights = lambda distances: np.maximum(distances, 1e-12) ** -power
    return _repeats_the_file(trial, other)


def _repeats_the_file(trial: Trial, last: Any) -> Tensor:
    return ~trial.pairing.differ(trial.got, replace(trial, steps=[*trial.steps[:-1], Step("", last)]).want)
