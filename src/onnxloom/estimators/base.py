"""What every estimator does with its model parameter and its input: a short repr, stable pickles, feature checks."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from onnxloom.graph.model import ValueInfo
from onnxloom.training import schedules
from onnxloom.training.data.rows import Rows, rows_in
from onnxloom.training.data.tables import TableInputs, is_table
from onnxloom.training.errors import TrainingError
from onnxloom.training.settings import FIXED_DEFAULTS
from onnxloom.values import STRING, TensorType

# Formats 2 and 3 added parameters, and format 3 changed some defaults.
_PICKLE_FORMAT = 3
_LONGEST_VALUE = 60
# What scikit-learn's set_output and set_fit_request store on an estimator.
_FRAMEWORK_ATTRIBUTES = ("_sklearn_output_config", "_metadata_request")


class OnnxEstimator(BaseEstimator):  # type: ignore[misc]
    model_onnx: Any

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        defaults = {name: p.default for name, p in inspect.signature(type(self)).parameters.items()}
        shown = {name: _short(getattr(self, name)) for name in defaults}
        changed = (f"{name}={text}" for name, text in shown.items() if text != _short(defaults[name]))
        return f"{type(self).__name__}({', '.join(changed)})"

    def __getstate__(self) -> dict[str, Any]:
        params = {name: schedules.to_plain(value) for name, value in self.get_params(deep=False).items()}
        if is_proto := isinstance(self.model_onnx, onnx.ModelProto):
            params["model_onnx"] = self.model_onnx.SerializeToString()
        return {
            "format": _PICKLE_FORMAT,
            "params": params,
            "model_is_proto": is_proto,
            "fitted": self._fitted_data(),
            "framework": {name: vars(self)[name] for name in _FRAMEWORK_ATTRIBUTES if name in vars(self)},
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["format"] > _PICKLE_FORMAT:
            raise TrainingError("This estimator was pickled by a newer onnxloom. Upgrade onnxloom to open it.")
        params = dict(stored["params"])
        if stored["format"] < 3:
            taken = inspect.signature(type(self)).parameters
            params = {name: value for name, value in FIXED_DEFAULTS.items() if name in taken} | params
        if "learning_rate" in params:
            params["learning_rate"] = schedules.from_plain(params["learning_rate"])
        if stored["model_is_proto"]:
            params["model_onnx"] = onnx.ModelProto.FromString(params["model_onnx"])
        type(self).__init__(self, **params)
        self.__dict__.update(stored["framework"])
        if stored["fitted"] is not None:
            self._restore(stored["fitted"])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fitted_data(self) -> dict[str, Any] | None:
        """What fitting has added, as plain data."""
        raise NotImplementedError

    def _restore(self, fitted: dict[str, Any]) -> None:
        raise NotImplementedError

    def _rows(self, X: Any, tables: TableInputs, *, reset: bool) -> Rows:
        """X as feeds, after a warning for each notice that scoring it would give."""
        reader = tables.reader()
        rows = rows_in(reader, self._checked_x(X, tables, reset=reset))
        for notice in reader.notices.messages():
            warnings.warn(notice, stacklevel=3)
        return rows

    def _checked_x(self, X: Any, tables: TableInputs, *, reset: bool) -> Any:
        """Applies scikit-learn's checks to what goes by position. The model's inputs judge the rest."""
        inputs, as_table = tables.inputs, is_table(X, tables.inputs)
        if len(inputs) == 1 and _takes_numbers(inputs[0]) and not (as_table or isinstance(X, Mapping) or _is_plain(X)):
            X = check_array(
                X, accept_sparse=True, ensure_all_finite=False, allow_nd=True, estimator=self, input_name="X"
            )
        if len(getattr(X, "shape", ())) < 2 or (not as_table and any(map(_has_any_length, inputs))):
            if reset:
                self._set_features(None, None)
        elif reset or (hasattr(self, "n_features_in_") and not (as_table and tables.go_by_name)):
            validate_data(self, X, reset=reset, skip_check_array=True)
        return X

    def _features(self) -> tuple[int | None, list[str] | None]:
        names = getattr(self, "feature_names_in_", None)
        return getattr(self, "n_features_in_", None), None if names is None else names.tolist()

    def _set_features(self, count: int | None, names: list[str] | None) -> None:
        for attribute, value in (("n_features_in_", count), ("feature_names_in_", names and np.array(names, object))):
            self.__dict__.pop(attribute, None)
            if value is not None:
                setattr(self, attribute, value)


def _is_plain(X: Any) -> bool:
    """Whether check_array would return it as it is, which takes longer than a small network's step."""
    return type(X) is np.ndarray and X.ndim > 1 and X.size > 0 and X.dtype.kind in "fiu"


def _takes_numbers(info: ValueInfo) -> bool:
    declared = info.type
    return isinstance(declared, TensorType) and declared.dtype != STRING and len(declared.shape or (0, 0)) > 1


def _has_any_length(info: ValueInfo) -> bool:
    """Whether the second axis counts tokens or frames, which are no features."""
    declared = info.type
    if not (isinstance(declared, TensorType) and declared.shape and len(declared.shape) > 1):
        return False
    are_tokens = declared.dtype is not None and declared.dtype.kind in "iu"
    return not isinstance(declared.shape[1], int) and (are_tokens or len(declared.shape) > 2)


def _short(value: Any) -> str:
    if isinstance(value, onnx.ModelProto):
        return f"<ModelProto {value.graph.name[:24]!r}, {len(value.graph.node)} nodes>"
    if isinstance(value, bytes | bytearray | memoryview):
        return f"<{len(value):,} bytes>"
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE // 2]}...{text[-_LONGEST_VALUE // 2 :]}"
