"""A fitted estimator of any library, as a list of steps."""

import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from onnxloom.converting.trees.libraries import is_a, is_gblinear
from onnxloom.errors import OnnxLoomError
from onnxloom.values import Tensor

METHODS = ("predict_proba", "decision_function", "predict", "transform", "score_samples")
_HOLDERS = ("steps", "transformers_", "transformer_list", "estimators_", "calibrated_classifiers_")
_WRAPPED = ("best_estimator_", "final_estimator_", "estimator_", "regressor_")


class Step(NamedTuple):
    name: str
    estimator: Any

    def __str__(self) -> str:
        kinds = ", ".join(type(step.estimator).__name__ for step in steps_of(self.estimator))
        return f"{self.name} ({kinds or self.estimator})" if self.name else kinds


def steps_of(estimator: Any, name: str = "") -> list[Step]:
    """Nested pipelines and searches are opened. Samplers, which act in training alone, are left out."""
    if estimator is None or isinstance(estimator, str) or hasattr(estimator, "fit_resample"):
        return []
    if is_a(estimator, "sklearn", "FrozenEstimator"):
        return steps_of(estimator.estimator, name)
    if hasattr(estimator, "best_estimator_"):
        return steps_of(estimator.best_estimator_, name)
    if not hasattr(estimator, "steps"):
        return [Step(name, estimator)]
    return [step for key, inner in estimator.steps for step in steps_of(inner, f"{name}__{key}" if name else key)]


def checked_steps(estimator: Any) -> list[Step]:
    steps = steps_of(estimator)
    if not steps or isinstance(estimator, type) or not any(hasattr(steps[-1].estimator, name) for name in METHODS):
        kind = type(estimator).__name__
        raise OnnxLoomError(f"The estimator must be a fitted model or pipeline, and a {kind} cannot predict.")
    return steps


def parts_within(estimator: Any) -> Iterator[Any]:
    """`estimator`, and each fitted one that it holds."""
    yield estimator
    state = getattr(estimator, "__dict__", {})
    if is_a(estimator, "sklearn", "BaseForest", "BaseGradientBoosting", "IsolationForest"):
        return
    held = [item[1] if isinstance(item, tuple) else item for key in _HOLDERS for item in state.get(key, ())]
    # Beside its fitted members, an ensemble keeps an unfitted pattern as `estimator_`.
    held += [state[key] for key in _WRAPPED if key in state and not (held and key == "estimator_")]
    if is_a(estimator, "sklearn", "_CalibratedClassifier", "FrozenEstimator"):
        held.append(estimator.estimator)
    for inner in held:
        yield from parts_within(inner)


def feature_names(first: Any) -> list[str] | None:
    """The columns that the first step was fitted on, unless its library made their names up."""
    found = (getattr(first, key, None) for key in ("feature_names_in_", "feature_names_", "feature_names"))
    names: Any = (
        first.feature_name() if is_a(first, "lightgbm", "Booster") else next((n for n in found if n is not None), [])
    )
    made_up = all(re.fullmatch(f"(Column_)?{number}", str(name)) for number, name in enumerate(names))
    return None if made_up or is_a(first, "sklearn", "DictVectorizer") else list(map(str, names))


def call(estimator: Any, method: str, data: Any) -> Any:
    with warnings.catch_warnings():
        # Libraries warn of names that an array lacks, which the caller has already matched.
        warnings.simplefilter("ignore")
        if not is_a(estimator, "xgboost", "Booster"):
            answer = getattr(estimator, method)(data)
            is_by_label = method == "predict_proba" and isinstance(answer, list) and has_labels(estimator)
            return np.column_stack([pair[:, 1] for pair in answer]) if is_by_label else answer
        from xgboost import DMatrix

        return estimator.predict(DMatrix(data)) if is_gblinear(estimator) else estimator.inplace_predict(data)


def as_matrix(values: Any) -> Tensor:
    array = values.toarray() if scipy.sparse.issparse(values) else np.asarray(values)
    return array.reshape(len(array), -1)


def like(pattern: Any, matrix: Tensor) -> Any:
    """`matrix` in the container and the types in which a step gave `pattern`."""
    if scipy.sparse.issparse(pattern):
        return type(pattern)(matrix.astype(pattern.dtype))
    if hasattr(pattern, "iloc"):
        return type(pattern)(matrix, columns=pattern.columns).astype(pattern.dtypes)
    if hasattr(pattern, "schema"):
        return type(pattern)(matrix, schema=pattern.schema, orient="row")
    return matrix.astype(pattern.dtype).reshape(-1, *pattern.shape[1:])


def is_classifier(estimator: Any) -> bool:
    """CatBoost's regressors have a list of classes too, which is empty."""
    classes = getattr(estimator, "classes_", None)
    return classes is not None and len(classes) > 0


def has_labels(classifier: Any) -> bool:
    """Whether it has several sets of classes, and each is 0 and 1. Each then has one probability, as in XGBoost."""
    classes = getattr(classifier, "classes_", None)
    return isinstance(classes, list) and all(np.array_equal(own, [0, 1]) for own in classes)


def plain_classes(classifier: Any) -> Tensor:
    """The classes as ONNX has labels: whole numbers, or else text."""
    classes = np.asarray(classifier.classes_).tolist()
    if all(isinstance(label, int | float) and float(label).is_integer() for label in classes):
        return np.array(classes, np.int64)
    return np.array(list(map(str, classes)), object)
