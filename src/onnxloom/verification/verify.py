"""`verify`."""

import numbers
from collections.abc import Sequence
from typing import Any

from onnxloom.converting.estimator import Step, checked_steps
from onnxloom.errors import FeedError, OnnxLoomError
from onnxloom.tables.columns.matching import ColumnNames, column_names
from onnxloom.tables.sessions import Scorable
from onnxloom.values import MapType
from onnxloom.verification.answers import refusal
from onnxloom.verification.data import Data, data_of
from onnxloom.verification.export import Export
from onnxloom.verification.report import Verification
from onnxloom.verification.trial import Trial


def verify(
    model: Scorable,
    estimator: Any,
    table: Any,
    *,
    keep: ColumnNames | None = (),
    atol: float | None = None,
    rtol: float | None = None,
) -> Verification:
    """Holds an exported `model` to the fitted `estimator` on every row of `table`, and finds why they differ.

    `estimator` is a scikit-learn, LightGBM, XGBoost or CatBoost model or pipeline, and `table` a data frame or an
    array. A row differs if a score is more than `atol + rtol * abs(score)` off, or if it gets another label. By
    default both follow the size of the estimator's scores, and `atol` alone is the whole tolerance. The
    `keep` columns name the rows in the report. Its `repair()` gives a mended model.
    """
    check_tolerances(atol, rtol)
    steps, export = checked_steps(estimator), Export.of(model)
    data = checked_data(table, keep, steps, isinstance(export.inputs[0].type, MapType))
    return Verification(Trial.begin(export, steps, data, atol, rtol))


def check_tolerances(atol: float | None, rtol: float | None) -> None:
    for name, value in (("atol", atol), ("rtol", rtol)):
        if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
            raise OnnxLoomError(f"{name} must be a number that is not negative, not {value!r}.")


def checked_data(table: Any, keep: ColumnNames | None, steps: Sequence[Step], takes_maps: bool) -> Data:
    try:
        data = data_of(table, column_names(keep) or (), steps, takes_maps)
    except (AttributeError, ValueError) as error:
        raise refusal(error) from error
    if not len(data):
        raise FeedError("The table has no rows, so it can show nothing.")
    return data
