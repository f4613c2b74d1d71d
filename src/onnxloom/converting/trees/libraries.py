"""Picks the reader for an estimator, by the names of its classes."""

from collections.abc import Mapping
from typing import Any

from onnxloom.converting.trees import boosters, scikit
from onnxloom.converting.trees.forest import Forest


def is_a(estimator: Any, library: str, *classes: str) -> bool:
    kinds = type(estimator).__mro__
    return any(kind.__module__.partition(".")[0] == library and kind.__name__ in classes for kind in kinds)


def read_forest(estimator: Any, sparse: bool = False) -> Forest | None:
    """None if `estimator` is no forest. Raises UnreadableError for one that ONNX's trees cannot express."""
    if is_a(estimator, "lightgbm", "LGBMModel", "Booster"):
        return boosters.lightgbm_forest(estimator)
    if is_a(estimator, "xgboost", "XGBModel", "Booster"):
        return boosters.xgboost_forest(estimator, sparse)
    if is_a(estimator, "catboost", "CatBoost"):
        return boosters.catboost_forest(estimator)
    if is_a(estimator, "sklearn", "BaseHistGradientBoosting"):
        return scikit.histogram_boosted(estimator)
    if is_a(estimator, "sklearn", "BaseGradientBoosting"):
        return scikit.boosted(estimator)
    if is_a(estimator, "sklearn", "ForestClassifier", "ForestRegressor", "BaseDecisionTree"):
        return scikit.averaged(estimator)
    return None


def category_codes(estimator: Any, in_table: Mapping[int, list[Any]]) -> dict[int, list[Any]]:
    """For each column that the trees see as codes, the values in their order. `in_table` are pandas' categories."""
    if is_a(estimator, "lightgbm", "LGBMModel", "Booster"):
        return boosters.lightgbm_codes(estimator, list(in_table))
    if is_a(estimator, "xgboost", "XGBModel", "Booster"):
        stored = boosters.xgboost_codes(estimator)
        return dict(in_table) if stored is None else stored
    return scikit.histogram_codes(estimator) if is_a(estimator, "sklearn", "BaseHistGradientBoosting") else {}
