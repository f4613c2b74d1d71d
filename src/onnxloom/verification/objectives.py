"""Reads the objective and the monotone constraints from a fitted estimator of each library."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxloom.converting.trees.libraries import is_a
from onnxloom.verification.training_record import TrainingRecord

# Each library's names for the losses that training has. Gamma is Tweedie's loss at a power of 2.
_NAMES = {
    "squared_error": ("regression", "reg:squarederror", "RMSE", "MultiRMSE", "friedman_mse"),
    "absolute_error": ("regression_l1", "reg:absoluteerror", "MAE"),
    "huber": ("reg:pseudohubererror", "Huber"),
    "quantile": ("reg:quantileerror", "Quantile", "MultiQuantile"),
    "poisson": ("count:poisson", "Poisson"),
    "tweedie": ("reg:tweedie", "Tweedie"),
    "gamma": ("reg:gamma",),
    "log_loss": (
        *("binary", "multiclass", "multiclassova", "cross_entropy"),
        *("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax"),
        *("Logloss", "CrossEntropy", "MultiClass", "MultiClassOneVsAll"),
    ),
}
_LOSS_OF = {name: loss for loss, names in _NAMES.items() for name in names}


def record_of(estimator: Any) -> TrainingRecord:
    """For the last step of a pipeline. It is empty for an estimator that says nothing of either."""
    if is_a(estimator, "lightgbm", "LGBMModel", "Booster"):
        return _lightgbm(getattr(estimator, "booster_", estimator))
    if is_a(estimator, "xgboost", "XGBModel", "Booster"):
        return _xgboost(estimator)
    if is_a(estimator, "catboost", "CatBoost"):
        return _catboost(estimator)
    if is_a(estimator, "sklearn", "MultiOutputRegressor", "VotingRegressor", "BaggingRegressor"):
        return _of_members(estimator)
    if is_a(estimator, "sklearn", "BaseHistGradientBoosting", "BaseGradientBoosting", "BaseForest", "BaseDecisionTree"):
        return replace(_scikit_trees(estimator), monotone=_scikit_monotone(estimator))
    return _scikit_linear(estimator)


def _objective(name: str, **parameters: Any) -> TrainingRecord:
    """`parameters` are by the loss that would take each."""
    loss = _LOSS_OF.get(name, name)
    if loss == "gamma":
        return TrainingRecord("tweedie", 2.0)
    if parameters.get(loss) is None:
        return TrainingRecord(loss)
    numbers = np.ravel(parameters[loss]).astype(float).tolist()
    return TrainingRecord(loss, numbers[0] if len(numbers) == 1 else tuple(numbers))


def _lightgbm(booster: Any) -> TrainingRecord:
    dump, params = booster.dump_model(num_iteration=1), booster.params
    name, *settings = dump.get("objective", "custom").split()
    alpha, power = params.get("alpha", 0.9), params.get("tweedie_variance_power", 1.5)
    record = _objective(f"{name} sqrt" if "sqrt" in settings else name, quantile=alpha, huber=alpha, tweedie=power)
    return replace(record, monotone=tuple(dump["monotone_constraints"] or [0] * booster.num_feature()))


def _xgboost(estimator: Any) -> TrainingRecord:
    booster = estimator.get_booster() if hasattr(estimator, "get_booster") else estimator
    learner = json.loads(booster.save_config())["learner"]
    objective = learner["objective"]
    params = {key: text for group in objective.values() if isinstance(group, dict) for key, text in group.items()}
    record = _objective(
        "custom" if callable(getattr(estimator, "objective", None)) else objective["name"],
        quantile=_numbers(params.get("quantile_alpha", "0.5")),
        huber=params.get("huber_slope"),
        tweedie=params.get("tweedie_variance_power"),
    )
    trees = learner["gradient_booster"].get("gbtree", learner["gradient_booster"])
    signs = _numbers(trees.get("tree_train_param", {}).get("monotone_constraints", "()"))
    # A booster that was loaded from a model file has forgotten its constraints, so having none proves nothing.
    return replace(record, monotone=_directions(dict(enumerate(signs)), booster.num_features()) if signs else None)


def _catboost(estimator: Any) -> TrainingRecord:
    params = estimator.get_all_params()
    name, _, rest = params["loss_function"].partition(":")
    own = dict(part.split("=", 1) for part in rest.split(";") if part)
    record = _objective(
        name, quantile=_numbers(own.get("alpha", "0.5")), huber=own.get("delta"), tweedie=own.get("variance_power")
    )
    signs = {int(feature): sign for feature, sign in params.get("monotone_constraints", {}).items()}
    return replace(record, monotone=_directions(signs, len(estimator.feature_names_)))


def _of_members(estimator: Any) -> TrainingRecord:
    """The objective that they share. Their constraints may differ, and are left to be seen in the trees."""
    records = {replace(record_of(member), monotone=None) for member in estimator.estimators_}
    return records.pop() if len(records) == 1 else TrainingRecord()


def _scikit_trees(estimator: Any) -> TrainingRecord:
    if is_a(estimator, "sklearn", "BaseHistGradientBoosting"):
        return _objective(
            estimator.loss if isinstance(estimator.loss, str) else "custom",
            quantile=getattr(estimator, "quantile", None),
        )
    if is_a(estimator, "sklearn", "BaseGradientBoosting"):
        # Huber's delta is a quantile of the residuals, which the loss keeps from the last stage.
        delta = estimator._loss.closs.delta if estimator.loss == "huber" else None
        return _objective(estimator.loss, quantile=getattr(estimator, "alpha", None), huber=delta)
    return _objective(estimator.criterion) if is_a(estimator, "sklearn", "RegressorMixin") else TrainingRecord()


def _scikit_monotone(estimator: Any) -> tuple[int, ...]:
    given = getattr(estimator, "monotonic_cst", None)
    if isinstance(given, Mapping):
        given = [given.get(name, 0) for name in estimator.feature_names_in_]
    return _directions({} if given is None else dict(enumerate(given)), estimator.n_features_in_)


def _scikit_linear(estimator: Any) -> TrainingRecord:
    if is_a(estimator, "sklearn", "PoissonRegressor"):
        return _objective("poisson")
    if is_a(estimator, "sklearn", "GammaRegressor"):
        return _objective("gamma")
    if is_a(estimator, "sklearn", "TweedieRegressor"):
        return _objective("tweedie" if estimator.power else "squared_error", tweedie=estimator.power)
    if is_a(estimator, "sklearn", "QuantileRegressor"):
        return _objective("quantile", quantile=estimator.quantile)
    if is_a(estimator, "sklearn", "HuberRegressor"):
        return _objective("huber", huber=estimator.epsilon * estimator.scale_)
    if is_a(estimator, "sklearn", "SGDRegressor") and estimator.loss == "huber":
        return _objective("huber", huber=estimator.epsilon)
    return TrainingRecord()


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.strip("()[] ").split(",") if part.strip()]


def _directions(signs: Mapping[int, float], width: int) -> tuple[int, ...]:
    return tuple(int(signs.get(feature, 0)) for feature in range(width))
