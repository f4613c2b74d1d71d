"""An estimator from the file that its library or joblib saved."""

import json
import warnings
from pathlib import Path
from typing import Any

from onnxloom.errors import ModelError, quoted, sentence

_PICKLES = (".joblib", ".pkl", ".pickle")
_CATBOOST_CLASSIFIERS = ("Logloss", "CrossEntropy", "Focal", "MultiClass", "MultiLogloss", "MultiCrossEntropy")


def load_estimator(path: Path) -> Any:
    """Only a file that is named as a pickle is ever unpickled."""
    content = path.read_bytes()
    try:
        if not set(_PICKLES).isdisjoint(suffix.lower() for suffix in path.suffixes):
            return _unpickled(path)
        if content.startswith((b"tree\n", b"tree\r\n")):
            return _lightgbm(content)
        if content.startswith(b"CBM1") or (content.startswith(b"{") and b'"features_info"' in content):
            return _catboost(path, "cbm" if content.startswith(b"CBM1") else "json")
        if content.startswith(b"{") and b"learner" in content:
            return _xgboost(content)
    except ImportError as error:
        raise ModelError(f"Loading {quoted(path)} needs a package that is not installed: {sentence(error)}") from None
    except Exception as error:
        raise ModelError(f"Cannot load {quoted(path)}. {type(error).__name__}: {sentence(error)}") from None
    raise ModelError(
        f"{quoted(path)} is not a model file of LightGBM, XGBoost or CatBoost. "
        "If it is a pickle that you trust, give it a name that ends in .joblib or .pkl."
    )


def _unpickled(path: Path) -> Any:
    import joblib

    warnings.warn(
        f"Loading the pickle {quoted(path)} runs code from it. Convert only files that you trust.", stacklevel=1
    )
    return joblib.load(path)


def _lightgbm(content: bytes) -> Any:
    import lightgbm

    return lightgbm.Booster(model_str=content.decode())


def _xgboost(content: bytes) -> Any:
    """As the class that saved it, which stops at the best iteration and gives labels."""
    import xgboost

    booster = xgboost.Booster(model_file=bytearray(content))
    saved_by = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
    kinds = {"classifier": xgboost.XGBClassifier, "regressor": xgboost.XGBRegressor, "ranker": xgboost.XGBRanker}
    if saved_by not in kinds:
        return booster
    estimator = kinds[saved_by](enable_categorical=True)
    estimator.load_model(bytearray(content))
    return estimator


def _catboost(path: Path, kind: str) -> Any:
    import catboost

    loss = catboost.CatBoost().load_model(str(path), kind).get_all_params().get("loss_function", "")
    estimator = (
        catboost.CatBoostClassifier() if loss.startswith(_CATBOOST_CLASSIFIERS) else catboost.CatBoostRegressor()
    )
    return estimator.load_model(str(path), kind)
