"""Picks the reader for an estimator, by the names of its classes."""

from collections.abc import Mapping
from typing import Any

from onnxloom.converting.trees import boosters, scikit
from onnxloom.converting.trees.forest import Forest

_LIBRARIES = ("sklearn", "lightgbm", "xgboost", "catboost")


def is_a(estimator: Any, library: str, *classes: str) -> bool:
    kinds = type(estimator).__mro__
    return any(kind.__module__.partition(".")[0] == library and kind.__name__ in classes for kind in kinds)


def is_users(step: Any) -> bool:
    return type(step).__module__.partition(".")[0] not in _LIBRARIES


def is_gblinear(estimator: Any) -> bool:
    return is_a(estimator, "xgboost", "XGBModel", "Booster") and boosters.xgboost_is_linear(estimator)


def rounds_its_input(estimator: Any) -> bool:
    """Whether it is a forest that sees float32, whatever it is given."""
    scikit_forests = ("BaseGradientBoosting", "BaseForest", "BaseDecisionTree")
    is_booster = is_a(estimator, "xgboost", "XGBModel", "Booster") or is_a(estimator, "catboost", "CatBoost")
    return is_booster or is_a(estimator, "sklearn", *scikit_forests)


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


def categorical_columns(estimator: Any) -> list[int]:
    """The columns that it wants as pandas categories."""
    if is_a(estimator, "xgboost", "XGBModel", "Booster"):
        return boosters.xgboost_categorical(estimator)
    return list(category_codes(estimator, {}))


def category_codes(estimator: Any, in_table: Mapping[int, list[Any]]) -> dict[int, list[Any]]:
    """For each column that the trees see as codes, the values in their order. `in_table` are pandas' categories."""
    if is_a(estimator, "lightgbm", "LGBMModel", "Booster"):
        return boosters.lightgbm_codes(estimator, list(in_table))
    if is_a(estimator, "xgboost", "XGBModel", "Booster"):
        return boosters.xgboost_codes(estimator, in_table)
    return scikit.histogram_codes(estimator) if is_a(estimator, "sklearn", "BaseHistGradientBoosting") else {}


def textual_columns(estimator: Any) -> list[int]:
    """The columns whose categories are text."""
    if is_a(estimator, "xgboost", "XGBModel", "Booster"):
        return boosters.xgboost_textual(estimator)
    return [number for number, known in category_codes(estimator, {}).items() if any(isinstance(c, str) for c in known)]
