"""Encoders of categories. Each is asked what it gives for every category, a gap and a new one, and that is stored."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from onnxloom.converting.arithmetic import codes, looked_up
from onnxloom.converting.conversion import TRANSFORMERS, Conversion, rule
from onnxloom.converting.estimator import call
from onnxloom.converting.features import Column, Features, columns_of, float_type, is_gap, stands_for_gap
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import Matrix
from onnxloom.values import Tensor


class _Answers(NamedTuple):
    """`rows` has the encoder's whole output for each code. A code past them is a value that the encoder refuses."""

    codes: Matrix
    rows: Any
    name: str

    def chosen(self, table: Tensor) -> Matrix:
        """The node fails where the encoder does, so its name says why."""
        return looked_up(table, self.codes, name=f"{self.codes.name}: a known category of {self.name}")


@rule(TRANSFORMERS, "OneHotEncoder")
def one_hot(conversion: Conversion, step: Any, x: Features) -> list[Column]:
    parts, start = [], 0
    for answers, width in zip(_answers(step, x), step._n_features_outs, strict=True):
        rows, places = scipy.sparse.csr_array(answers.rows)[:, start : start + width].nonzero()
        hot = np.full(answers.rows.shape[0], -1, np.int64)
        hot[rows] = places
        if width:
            parts.append(answers.chosen(hot).equals(np.arange(width)).astype(float_type(answers.rows)))
        start += width
    return columns_of(*parts)


@rule(TRANSFORMERS, "OrdinalEncoder", "TargetEncoder")
def numbering(conversion: Conversion, step: Any, x: Features) -> list[Column]:
    parts = []
    for place, answers in enumerate(_answers(step, x)):
        rows = np.asarray(answers.rows).astype(float_type(answers.rows))
        width = rows.shape[1] // len(x.columns)
        parts.append(answers.chosen(rows[:, place] if width == 1 else rows[:, place * width : (place + 1) * width]))
    return columns_of(*parts)


def _answers(step: Any, x: Features) -> Iterator[_Answers]:
    for place, (column, categories) in enumerate(zip(x.columns, step.categories_, strict=True)):
        name = str(x.names[place]) if x.names else f"column {place}"
        listed = [value for value in categories.tolist() if not stands_for_gap(value)]
        known = [value for value in listed if isinstance(value, str) == column.is_text]
        if any(value != column.gap for value in set(listed) - set(known)):
            raise UnreadableError(f"its categories for {name} and the table's cells are not all text or all numbers")
        if column.is_text:
            _check_gaps(categories.tolist(), column.gap, name)
        new = max(known, key=len, default="") + "?" if column.is_text else max(known, default=0) + 1
        cases = [[*known], [column.gap], [new]]
        results = [_asked(step, x, place, values) for values in cases]
        taken = [result for result in results if result is not None]
        if not taken or (known and results[0] is None):
            raise UnreadableError(f"it refuses its own categories of {name}")
        rows = scipy.sparse.vstack(taken) if scipy.sparse.issparse(taken[0]) else np.vstack(taken)
        refused = rows.shape[0]
        gap_code, new_code = refused if results[1] is None else len(known), refused - (results[2] is not None)
        keys = [*known, "" if column.is_text else np.nan]
        yield _Answers(codes(column.alone(), keys, [*range(len(known)), gap_code], new_code), rows, name)


def _check_gaps(categories: list[Any], gap: Any, name: str) -> None:
    """`gap` is what the table's gaps are when they get here, which may be an imputer's fill."""
    for learned in map(_spelled, filter(stands_for_gap, categories)):
        if learned == _spelled(gap):
            continue
        why = (
            f"which a file cannot tell from a gap of {_spelled(gap)}. The table must have the same gaps as the fit"
            if stands_for_gap(gap)
            else "so the fit had gaps that its imputer did not find. Fit it with NaN for every gap"
        )
        raise UnreadableError(f"it learned {learned} as a category of {name}, {why}")


def _spelled(gap: Any) -> str:
    return "NaN" if gap is not None and is_gap(gap) else repr(gap)


def _asked(step: Any, x: Features, place: int, values: list[Any]) -> Any:
    """The encoder's output with `values` in one column, or None if it refuses them."""
    import pandas

    cells = {number: known[:1].repeat(len(values)) for number, known in enumerate(step.categories_)}
    cells[place] = np.array(values, object if step.categories_[place].dtype.kind in "OU" else None)
    frame = pandas.DataFrame({number: pandas.Series(part, dtype=part.dtype) for number, part in cells.items()})
    if hasattr(step, "feature_names_in_"):
        frame.columns = step.feature_names_in_
    try:
        return call(step, "transform", frame)
    except (ValueError, TypeError):
        return None
