"""Scalers and imputers, in scikit-learn's own order of operations and types, since a tree may split on the last bit."""

from typing import Any

import numpy as np

from onnxloom.converting.arithmetic import clip, normalized, unless_gap
from onnxloom.converting.conversion import INVERSES, TRANSFORMERS, Conversion, rule
from onnxloom.converting.features import Column, Features, columns_of, is_gap, joined
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.trees.libraries import is_a
from onnxloom.converting.writer import FLOAT64, Matrix, side_by_side, where


def _centre_and_scale(step: Any, x: Features) -> tuple[Any, Any]:
    """Each is None where the step has none."""
    if hasattr(step, "with_mean"):
        pair = (step.mean_ if step.with_mean else None, step.scale_)
        centre, scale = (part if part is None or x.is_sparse else part.astype(x.precision) for part in pair)
        return centre, scale
    return getattr(step, "center_", None), step.scale_


@rule(TRANSFORMERS, "StandardScaler", "RobustScaler", "MaxAbsScaler")
def scaler(conversion: Conversion, step: Any, x: Features) -> Matrix:
    (centre, scale), result = _centre_and_scale(step, x), x.numbers()
    if centre is not None:
        result = x.rounded(result - centre)
    if scale is not None:
        result = x.rounded(result * (1 / scale) if x.is_sparse else result / scale)
    return clip(result, -1, 1) if getattr(step, "clip", False) else result


@rule(INVERSES, "StandardScaler", "RobustScaler", "MaxAbsScaler")
def unscaler(conversion: Conversion, step: Any, x: Features) -> Matrix:
    centre, scale = _centre_and_scale(step, x)
    result = x.numbers() if scale is None else x.numbers() * scale
    return result if centre is None else result + centre


@rule(TRANSFORMERS, "MinMaxScaler")
def min_max(conversion: Conversion, step: Any, x: Features) -> Matrix:
    result = x.rounded(x.rounded(x.numbers() * step.scale_) + step.min_)
    return clip(result, *map(float, step.feature_range)) if step.clip else result


@rule(INVERSES, "MinMaxScaler")
def min_max_inverse(conversion: Conversion, step: Any, x: Features) -> Matrix:
    return (x.numbers() - step.min_) / step.scale_


@rule(TRANSFORMERS, "Normalizer")
def normalizer(conversion: Conversion, step: Any, x: Features) -> Matrix:
    return normalized(x.numbers(), step.norm)


@rule(TRANSFORMERS, "Binarizer")
def binarizer(conversion: Conversion, step: Any, x: Features) -> Matrix:
    numbers = x.numbers()
    return unless_gap(numbers, (numbers > step.threshold).astype(x.dtype))


@rule(TRANSFORMERS, "SimpleImputer")
def imputer(conversion: Conversion, step: Any, x: Features) -> list[Column]:
    fills = step.statistics_
    kept = [place for place, fill in enumerate(fills.tolist()) if step.keep_empty_features or fill == fill]
    if any(column.is_text for column in x.columns) or any(isinstance(fill, str) for fill in fills):
        columns = [_filled(x.columns[place], step.missing_values, fills[place]) for place in kept]
    else:
        numbers = x.numbers().take(kept)
        values = fills[kept].astype(getattr(step, "_fill_dtype", fills.dtype)).astype(x.dtype)
        columns = columns_of(where(_missing(numbers, step.missing_values), values, numbers))
    return columns + (indicator(conversion, step.indicator_, x) if step.add_indicator else [])


@rule(TRANSFORMERS, "IterativeImputer")
def iterative_imputer(conversion: Conversion, step: Any, x: Features) -> list[Column]:
    """From a first fill, each regression of the fit in turn fills its column's gaps anew."""
    if step.sample_posterior:
        raise UnreadableError("it draws its values at random")
    is_empty = step._is_empty_feature
    kept = np.flatnonzero(~is_empty | step.keep_empty_features)
    gaps = _missing(x.numbers().take(kept), step.missing_values)
    columns = imputer(conversion, step.initial_imputer_, x)
    for place, others, member in step.imputation_sequence_:
        if not is_a(member, "sklearn", "LinearModel"):
            raise UnreadableError(f"its estimator is a {type(member).__name__}, and only a linear one is written")
        if is_empty[kept[place]]:
            continue
        guess = joined([columns[other] for other in others], FLOAT64) @ member.coef_.reshape(-1, 1) + member.intercept_
        low, high = (
            float(limit[place]) if np.isfinite(limit[place]) else None for limit in (step._min_value, step._max_value)
        )
        columns[place] = Column(
            where(gaps.take([place]), clip(guess, low, high).astype(x.dtype), columns[place].alone()), 0
        )
    return columns + (indicator(conversion, step.indicator_, x) if step.add_indicator else [])


@rule(TRANSFORMERS, "MissingIndicator")
def indicator(conversion: Conversion, step: Any, x: Features) -> list[Column]:
    marks = [_is_missing(x.columns[place], step.missing_values).astype(x.dtype) for place in step.features_]
    return columns_of(side_by_side(marks)) if marks else []


def _missing(numbers: Matrix, mark: Any) -> Matrix:
    return numbers.op("IsNaN") if is_gap(mark) else numbers.equals(float(mark))


def _is_missing(column: Column, mark: Any) -> Matrix:
    cells = column.alone()
    if not column.is_text:
        return cells > np.inf if isinstance(mark, str) else _missing(cells, mark)
    if isinstance(mark, str):
        return cells.equals(mark)
    return cells.equals("") if _finds_gaps(column, mark) else cells.equals("").astype(np.int64) > 1


def _finds_gaps(column: Column, mark: Any) -> bool:
    """An imputer that looks for NaN leaves None as it is, and the other way round. One for pandas' NA finds all."""
    is_alike = type(mark).__name__ == "NAType" or (mark is None) == (column.gap is None)
    return is_alike and is_gap(mark) and is_gap(column.gap)


def _filled(column: Column, mark: Any, fill: Any) -> Column:
    """A fill of the other kind than its column stays a gap in the graph, which an encoder then knows as that fill."""
    if column.is_text != isinstance(fill, str) and not is_gap(fill):
        return column._replace(gap=fill)
    if is_gap(fill):
        return column
    filled = where(_is_missing(column, mark), fill if column.is_text else float(fill), column.alone())
    return Column(filled, 0, fill if column.is_text and _finds_gaps(column, mark) else column.gap)
