"""Nearest neighbours, whose weights and gaps skl2onnx gets wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper
from scipy.sparse import issparse

from onnxloom.converting import delegated
from onnxloom.converting.arithmetic import clip, looked_up, unless_gap
from onnxloom.converting.conversion import PREDICTORS, TRANSFORMERS, Conversion, rule
from onnxloom.converting.distances import Metric, metric_of
from onnxloom.converting.estimator import as_matrix, has_labels, is_classifier
from onnxloom.converting.features import Column, Features, column_types, columns_of, is_gap
from onnxloom.converting.neighbour_search import with_ties_settled
from onnxloom.converting.rules.scalers import indicator
from onnxloom.converting.ties import Ties, imputer_ties, neighbours_ties
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import FLOAT32, FLOAT64, INT64, Matrix, where

# Distances that are summed a column at a time take three nodes for each.
_MOST_COLUMNS = 256
# A brute-force search shares out the points of the fit among its threads in chunks of so many.
_CHUNK = 256
# Arithmetic on multiples of its inverse is as exact as on whole numbers.
_FRACTIONS = 4

_BY_PROCESSOR = "Which of them scikit-learn takes depends on the processor"
_USE_A_TREE = 'Fit it on dense rows with algorithm="kd_tree" or "ball_tree", whose choice a file follows'
_NOT_FOLLOWED = "A file follows scikit-learn's choice only in KNeighborsClassifier and KNeighborsRegressor"


@rule(PREDICTORS, "KNeighborsClassifier", "KNeighborsRegressor")
def neighbours(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    metric = metric_of(step)
    if metric and not metric.is_euclidean and len(x.columns) > _MOST_COLUMNS:
        metric = None
    near, tied = neighbours_ties(step, x.sample, step.n_neighbors, step._y, _is_product(step, metric))
    why, is_followed = _doubt(step, metric, x)
    conversion.ties.append(Ties(conversion.place, near, tied & ~is_followed, why))
    if metric is None:
        if step.weights == "distance":
            raise UnreadableError(f"it weighs its neighbours by their {step.effective_metric_} distance")
        return delegated.predicted(conversion, step, x, method)
    if callable(step.weights):
        raise UnreadableError("it has weights of its own")
    if method == "predict" and is_classifier(step):
        return None
    writer, rows, points = conversion.writer, x.numbers(FLOAT64), as_matrix(step._fit_X).astype(FLOAT64)
    has_one_class = is_classifier(step) and not has_labels(step)
    targets = np.eye(len(step.classes_))[step._y] if has_one_class else as_matrix(step._y).astype(FLOAT64)
    count, nearest = step.n_neighbors, _nearest(step, metric, rows, points).name

    def of_nearest(table: np.ndarray) -> Matrix:
        """[rows, neighbours, columns]."""
        return Matrix(writer, writer.node("Gather", writer.constant(table), nearest), FLOAT64, table.shape[1])

    def summed(cube: Matrix) -> Matrix:
        return cube.op("ReduceSum", writer.constant([1], INT64), keepdims=0)

    if step.weights != "distance":
        return unless_gap(rows.row_sums(), summed(of_nearest(targets)) / count)
    # The distances to the chosen few are taken again as differences, so that a row of the fit is at exactly 0.
    weights = _weights(metric.lengths(of_nearest(points) - rows.op("Unsqueeze", writer.constant([1], INT64)), count))
    weighted = of_nearest(targets) * weights.op("Unsqueeze", writer.constant([2], INT64), width=1)
    return unless_gap(rows.row_sums(), summed(weighted) / weights.row_sums())


@rule(PREDICTORS, "LocalOutlierFactor")
def outliers(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    _note_ties(conversion, step, x)
    return delegated.predicted(conversion, step, x, method)


@rule(TRANSFORMERS, "KNeighborsTransformer")
def neighbourhoods(conversion: Conversion, step: Any, x: Features) -> Matrix | Sequence[Column]:
    _note_ties(conversion, step, x)
    return delegated.transformed(conversion, step, x)


def _note_ties(conversion: Conversion, step: Any, x: Features) -> None:
    """Of a step that skl2onnx writes."""
    if hasattr(step, "_lrd"):
        # Its neighbours count by their own densities and reaches.
        count, targets = step.n_neighbors_, np.column_stack([step._lrd, step._distances_fit_X_[:, -1]])
    else:
        count, targets = step.n_neighbors + (step.mode == "distance"), np.arange(step.n_samples_fit_)
    near, tied = neighbours_ties(step, x.sample, count, targets, _is_product(step, metric_of(step)))
    conversion.ties.append(Ties(conversion.place, near, tied, _NOT_FOLLOWED))


def _is_product(step: Any, metric: Metric | None) -> bool:
    """Whether the distances come from a product of matrices."""
    return bool(metric and metric.is_euclidean and (step._tree is None or step.n_features_in_ > _MOST_COLUMNS))


def _doubt(step: Any, metric: Metric | None, x: Features) -> tuple[str, np.ndarray]:
    """Why the file may settle a tie otherwise than scikit-learn, if it may, and the rows on which it still does not."""
    points, none = step._fit_X, np.array(False)
    if metric is None:
        return (
            f"{_NOT_FOLLOWED}, with a Euclidean distance or another Minkowski one of {_MOST_COLUMNS} columns at most",
            none,
        )
    if step._tree is None:
        # Only floats of one type go through a heap. The rest go through np.argpartition.
        are_floats = points.dtype == x.dtype and any(kind.kind in "fO" for kind in column_types(x.sample))
        if not are_floats or (metric.is_euclidean and x.is_sparse and issparse(points)):
            return f"{_BY_PROCESSOR}, so no file can follow it. {_USE_A_TREE}", none
        if points.shape[0] > _CHUNK and step.n_neighbors > 1:
            return (
                f"Which of them scikit-learn takes depends on its threads, so no file can follow it. {_USE_A_TREE}",
                none,
            )
    is_narrow = step._tree is None and points.dtype == FLOAT32 and not metric.is_euclidean
    if metric.power not in (1, 2, np.inf):
        advice = "Fit it with p=1 or p=2"
    elif step._tree is None and (is_narrow or metric.is_euclidean):
        advice = _USE_A_TREE
    elif _is_product(step, metric):
        advice = f"Fit it on {_MOST_COLUMNS} columns at most"
    else:
        return "", np.array(True)
    is_exact = _is_exact(metric, as_matrix(x.sample), as_matrix(points), FLOAT32 if is_narrow else FLOAT64)
    return (
        f"Which of them scikit-learn takes depends on how it rounds, which a file does not follow. {advice}",
        is_exact,
    )


def _is_exact(metric: Metric, rows: np.ndarray, points: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """For each row, whether no term of its distances is rounded."""
    power = 1 if metric.power == np.inf else metric.power
    weights = np.ones(points.shape[1]) if metric.weights is None else metric.weights * _FRACTIONS
    rows, points = rows.astype(FLOAT64) * _FRACTIONS, points.astype(FLOAT64) * _FRACTIONS
    if not (metric.multiplies or metric.power == np.inf) or (points % 1).any() or (weights % 1).any():
        return np.array(False)
    largest = (np.abs(rows) + np.abs(points).max(0)) ** power @ weights
    return ~(rows % 1).any(1) & (largest < 1 / np.finfo(dtype).eps)


def _nearest(step: Any, metric: Metric, rows: Matrix, points: np.ndarray) -> Matrix:
    if _is_product(step, metric):
        # Less the row's own square. A centre of whole numbers keeps the distances between whole numbers exact.
        centre = np.median(points, 0).round()
        distances = (rows - centre) @ (2 * (centre - points).T) + ((points - centre) ** 2).sum(1)
    else:
        distances = metric.reduced_to(rows, points)
    if step.n_neighbors == len(points):
        return _largest(-distances, step.n_neighbors)[1]
    return with_ties_settled(step._tree, metric, rows, distances, _largest(-distances, step.n_neighbors + 1)[1])


@rule(TRANSFORMERS, "KNNImputer")
def imputer(conversion: Conversion, step: Any, x: Features) -> list[Column]:
    if step.metric != "nan_euclidean" or step.weights not in ("uniform", "distance"):
        raise UnreadableError("it has a metric or weights of its own")
    rows, sample, known = x.numbers(FLOAT64), as_matrix(x.sample).astype(FLOAT64), ~step._mask_fit_X
    points = np.where(known, step._fit_X, np.nan).astype(FLOAT64)
    if not is_gap(mark := step.missing_values):
        mark = float(x.dtype.type(mark))
        rows, sample = where(rows.equals(mark), np.nan, rows), np.where(sample == mark, np.nan, sample)
    means = np.where(known, points, 0).sum(0) / np.maximum(known.sum(0), 1)
    near, tied = imputer_ties(step, sample, points, x.dtype)
    why = f"{_BY_PROCESSOR}, so no file can follow it. Fill the gaps in another way, as with SimpleImputer"
    conversion.ties.append(Ties(conversion.place, near, tied, why))
    nearness, filled = -_mean_squares(rows - means, points - means), []
    for place, donors in enumerate(map(np.flatnonzero, known.T)):
        cells = rows.take([place])
        if len(donors):
            close, nearest = _largest(nearness.take(donors), min(step.n_neighbors, len(donors)))
            weights = _weights((-close).op("Sqrt")) if step.weights == "distance" else (close > -np.inf).astype(FLOAT64)
            total = weights.row_sums()
            mean = (looked_up(points[donors, place], nearest) * weights).row_sums() / total
            filled.append(where(cells.op("IsNaN"), where(total > 0, mean, means[place]), cells).astype(x.dtype))
        elif step.keep_empty_features:
            filled.append((cells > np.inf).astype(x.dtype))
    return columns_of(*filled) + (indicator(conversion, step.indicator_, x) if step.add_indicator else [])


def _mean_squares(rows: Matrix, points: np.ndarray) -> Matrix:
    """Of each row's differences from each point, in the columns that both have. It is infinite if there are none."""
    present, known = rows.op("IsNaN").op("Not").astype(FLOAT64), ~np.isnan(points.T)
    rows, columns = where(rows.op("IsNaN"), 0, rows), np.nan_to_num(points.T)
    squares, shared = (rows * rows) @ known - rows @ (2 * columns) + present @ columns**2, present @ known
    return where(shared > 0, clip(squares, 0, None) / shared, np.inf)


def _largest(x: Matrix, count: int) -> tuple[Matrix, Matrix]:
    """Each row's largest cells, and their places."""
    writer = x.writer
    values, places = writer.fresh("nearness"), writer.fresh("nearest")
    writer.nodes.append(
        helper.make_node("TopK", [x.name, writer.constant([count], INT64)], [values, places], name=places)
    )
    return Matrix(writer, values, x.dtype, count), Matrix(writer, places, INT64, count)


def _weights(distances: Matrix) -> Matrix:
    """Neighbours at no distance share all the weight."""
    hits = distances.equals(0).astype(FLOAT64)
    return where(hits.row_sums() > 0, hits, distances**-1)
