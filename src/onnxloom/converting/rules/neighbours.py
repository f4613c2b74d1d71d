"""Nearest neighbours, whose weights and gaps skl2onnx gets wrong."""

from functools import reduce
from operator import add
from typing import Any

import numpy as np
from onnx import helper

from onnxloom.converting import delegated
from onnxloom.converting.arithmetic import clip, looked_up
from onnxloom.converting.conversion import PREDICTORS, TRANSFORMERS, Conversion, rule
from onnxloom.converting.estimator import as_matrix, is_classifier
from onnxloom.converting.features import Column, Features, columns_of, is_gap
from onnxloom.converting.neighbour_search import Size, with_ties_settled
from onnxloom.converting.rules.scalers import indicator
from onnxloom.converting.ties import imputer_margins, neighbours_margins
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import FLOAT64, INT64, Matrix, where

# Distances that are summed a column at a time take three nodes for each.
_MOST_COLUMNS = 256


@rule(PREDICTORS, "KNeighborsClassifier", "KNeighborsRegressor")
def neighbours(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    conversion.margins.append(neighbours_margins(step, x.sample))
    is_euclidean, is_narrow = step.effective_metric_ == "euclidean", len(x.columns) <= _MOST_COLUMNS
    if not (is_euclidean or (step.effective_metric_ == "manhattan" and is_narrow)):
        if step.weights == "distance":
            raise UnreadableError(f"it weighs its neighbours by their {step.effective_metric_} distance")
        return delegated.predicted(conversion, step, x, method)
    if callable(step.weights) or getattr(step, "outputs_2d_", False):
        raise UnreadableError("it has weights of its own, or several sets of classes")
    if method == "predict" and is_classifier(step):
        return None
    writer, rows, points = conversion.writer, x.numbers(FLOAT64), as_matrix(step._fit_X).astype(FLOAT64)
    targets = np.eye(len(step.classes_))[step._y] if is_classifier(step) else as_matrix(step._y).astype(FLOAT64)
    size, count = (lambda apart: apart * apart) if is_euclidean else abs, step.n_neighbors
    nearest = _nearest(step, size, rows, points).name

    def of_nearest(table: np.ndarray) -> Matrix:
        """[rows, neighbours, columns]."""
        return Matrix(writer, writer.node("Gather", writer.constant(table), nearest), FLOAT64, table.shape[1])

    def summed(cube: Matrix, axis: int, width: int = 0) -> Matrix:
        return cube.op("ReduceSum", writer.constant([axis], INT64), width=width, keepdims=0)

    if step.weights != "distance":
        return summed(of_nearest(targets), 1) / count
    # The distances to the chosen few are taken again as differences, so that a row of the fit is at exactly 0.
    distances = summed(size(of_nearest(points) - rows.op("Unsqueeze", writer.constant([1], INT64))), 2, count)
    weights = _weights(distances.op("Sqrt") if is_euclidean else distances)
    weighted = of_nearest(targets) * weights.op("Unsqueeze", writer.constant([2], INT64), width=1)
    return summed(weighted, 1) / weights.row_sums()


def _nearest(step: Any, size: Size, rows: Matrix, points: np.ndarray) -> Matrix:
    if step.effective_metric_ == "euclidean" and (step._fit_method == "brute" or rows.width > _MOST_COLUMNS):
        # Less the row's own square. A centre of whole numbers keeps the distances between whole numbers exact.
        centre = np.median(points, 0).round()
        distances = (rows - centre) @ (2 * (centre - points).T) + ((points - centre) ** 2).sum(1)
    else:
        # In scikit-learn's order, so that where rounding parts two neighbours, it parts them alike.
        distances = reduce(add, (size(rows.take([place]) - cells) for place, cells in enumerate(points.T)))
    if step.n_neighbors == len(points) or step._fit_method == "ball_tree":
        return _largest(-distances, step.n_neighbors)[1]
    return with_ties_settled(step._tree, size, rows, distances, _largest(-distances, step.n_neighbors + 1)[1])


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
    conversion.margins.append(imputer_margins(step, sample - means, points - means))
    nearness, filled = -_mean_squares(rows - means, points - means), []
    for place, donors in enumerate(map(np.flatnonzero, known.T)):
        cells = rows.take([place])
        if len(donors):
            near, nearest = _largest(nearness.take(donors), min(step.n_neighbors, len(donors)))
            weights = _weights((-near).op("Sqrt")) if step.weights == "distance" else (near > -np.inf).astype(FLOAT64)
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
