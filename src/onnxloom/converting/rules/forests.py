"""Forests and boosters of every library."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from onnxloom.converting.arithmetic import codes, looked_up
from onnxloom.converting.conversion import PREDICTORS, Conversion, rule, rule_for
from onnxloom.converting.estimator import as_matrix, is_classifier
from onnxloom.converting.features import Column, Features, is_gap, joined
from onnxloom.converting.rules.category_statistics import catboost_features
from onnxloom.converting.trees.boosters import catboost_dump, catboost_trees, xgboost_linear, xgboost_objective
from onnxloom.converting.trees.forest import Forest, Tree
from onnxloom.converting.trees.libraries import category_codes, is_a, is_gblinear, read_forest
from onnxloom.converting.trees.scikit import averaged, isolating
from onnxloom.converting.trees.thresholds import float32_thresholds
from onnxloom.converting.trees.writing import counts_votes, forest_scores, linked, most_voted
from onnxloom.converting.writer import FLOAT32, FLOAT64, INT64, Matrix, elementwise, side_by_side, where
from onnxloom.values import Tensor

# Some thousand steps of float64, which is more than a logarithm or a product of matrices loses.
_SLACK = 1e-12
# A scaler makes exactly 0 of a column's median, and boosters split just beside 0.
_ZERO, _SLACK_AT_ZERO = 1e-30, 1e-9
_SCIKIT = (
    "BaseDecisionTree",
    "ForestClassifier",
    "ForestRegressor",
    "BaseGradientBoosting",
    "BaseHistGradientBoosting",
)


@rule(PREDICTORS, *_SCIKIT)
@rule(PREDICTORS, "LGBMModel", "Booster", library="lightgbm")
@rule(PREDICTORS, "XGBModel", "Booster", library="xgboost")
@rule(PREDICTORS, "CatBoost", library="catboost")
def trees(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    if method == "predict" and is_classifier(step):
        if is_a(step, "sklearn", "ForestClassifier") and counts_votes(forest := averaged(step)):
            shares = conversion.answer(step, "predict_proba", x)
            if step.n_outputs_ == 1:
                return most_voted(shares, forest)
            labels = (shares.take([place]) for place in range(shares.width))
            return side_by_side([most_voted(side_by_side([1 - share, share]), forest) for share in labels])
        if (threshold := _own_threshold(step)) is None:
            return None
        return (conversion.answer(step, "predict_proba", x).take([1]) > threshold).astype(INT64)
    scores = _gblinear(step, x) if is_gblinear(step) else _tree_scores(conversion, step, x, method)
    if is_a(step, "xgboost", "Booster") and xgboost_objective(step) == "multi:softmax":
        return scores.argmax().astype(FLOAT32)
    is_one_of_two = method == "predict_proba" and scores.width == 1 and len(step.classes_) == 2
    return side_by_side([1 - scores, scores]) if is_one_of_two else scores


def is_plain_forest(step: Any) -> bool:
    """Whether its trees and their link give all its answers."""
    return rule_for(PREDICTORS, step) is trees and not is_gblinear(step) and _own_threshold(step) is None


def _own_threshold(step: Any) -> float | None:
    has_one = is_a(step, "catboost", "CatBoostClassifier") and len(step.classes_) == 2
    return step.get_probability_threshold() if has_one and step.get_probability_threshold() != 0.5 else None


def _tree_scores(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix:
    forest, features = prepared(conversion, step, x)
    if method == "decision_function":
        return forest_scores(features, replace(forest, link="identity"), conversion.needs_digits) / forest.steepness
    return forest_scores(features, forest, conversion.needs_digits)


def _gblinear(step: Any, x: Features) -> Matrix:
    """A missing value adds nothing."""
    weights, intercepts, link = xgboost_linear(step)
    cells, mark = x.numbers(FLOAT32), getattr(step, "missing", np.nan)
    cells = where(cells.op("IsNaN"), 0, cells)
    if not is_gap(mark):
        cells = where(cells.equals(float(mark)), 0, cells)
    return linked(cells.astype(FLOAT64) @ weights + intercepts, link)


@rule(PREDICTORS, "IsolationForest")
def isolation(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix:
    if method == "predict":
        return 1 - (conversion.answer(step, "decision_function", x) < 0).astype(INT64) * 2
    forest = isolating(step)
    trees = [replace(tree, threshold=float32_thresholds(tree.threshold, True)) for tree in forest.trees]
    # The offset is the score of a row of the fit, which float32 would put on either side of it.
    lengths = forest_scores(x.numbers(FLOAT32), replace(forest, trees=trees), needs_digits=True)
    return -elementwise("Pow", 2, -lengths) - (float(step.offset_) - _SLACK)


def prepared(conversion: Conversion, step: Any, x: Features) -> tuple[Forest, Matrix]:
    """The forest with thresholds for the type of the matrix that it is to read."""
    if is_a(step, "catboost", "CatBoost"):
        dump = catboost_dump(step)
        return catboost_trees(step, dump), catboost_features(conversion, step, dump, x)
    forest = read_forest(step, x.is_sparse)
    assert forest is not None
    dtypes = enumerate(getattr(x.sample, "dtypes", ()))
    known = category_codes(step, {place: list(kind.categories) for place, kind in dtypes if kind == "category"})
    columns = [_coded(column, known[place]) if place in known else column for place, column in enumerate(x.columns)]
    is_narrow = forest.rounds or all(column.matrix.dtype == FLOAT32 for column in columns)
    features = joined(columns, FLOAT32 if is_narrow else FLOAT64)

    inexact = {place for place, column in enumerate(columns) if column.matrix.name in features.writer.inexact}
    # LightGBM's thresholds lie between the values of the fit, and float32 hides the last bits of float64.
    slack = _SLACK * is_a(step, "sklearn", "BaseHistGradientBoosting") * (not is_narrow)

    @cache
    def seen(place: int) -> Tensor:
        return np.unique(as_matrix(x.take([place]).sample).astype(FLOAT64))

    def thresholds(tree: Tree) -> Tensor:
        moved = _with_slack(tree, inexact, slack, seen)
        return float32_thresholds(moved, True) if is_narrow else moved

    adapted = [replace(tree, threshold=thresholds(tree)) for tree in forest.trees]
    return replace(forest, trees=adapted).with_whole(known), features


def _with_slack(tree: Tree, inexact: set[int], slack: float, seen: Callable[[int], Tensor]) -> Tensor:
    """A value on a threshold, or a 0 beside one, must keep its side although its last bits are others here.

    A threshold stays where it is if it would pass a value that is `seen` in its column.
    """
    exact = tree.threshold
    is_at_zero, beside_zero = np.abs(exact) < _ZERO, np.where(exact < 0, -_SLACK_AT_ZERO, _SLACK_AT_ZERO)
    moved = np.where(is_at_zero, beside_zero, exact + slack * np.abs(np.nan_to_num(exact)))
    thresholds = exact.copy()
    for feature in inexact.intersection(tree.feature[(tree.left >= 0) & (moved != exact)].tolist()):
        own = np.flatnonzero(tree.feature == feature)
        before, after = (np.searchsorted(seen(feature), side[own], "right") for side in (exact, moved))
        thresholds[own] = np.where(before == after, moved[own], exact[own])
    return thresholds


def _coded(column: Column, categories: list[Any]) -> Column:
    if column.is_coded:
        return column
    keys = list(map(str, categories)) if column.is_text else categories
    places = codes(column.alone(), keys, range(len(keys)), len(keys))
    return Column(looked_up(np.r_[np.arange(len(keys)), np.nan].astype(FLOAT32), places), 0)
