"""Nearest neighbours, whose weights skl2onnx gets wrong."""

from typing import Any

import numpy as np
from onnx import helper

from onnxloom.converting import delegated
from onnxloom.converting.conversion import PREDICTORS, Conversion, rule
from onnxloom.converting.estimator import as_matrix, is_classifier
from onnxloom.converting.features import Features
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import FLOAT64, INT64, Matrix, where


@rule(PREDICTORS, "KNeighborsClassifier", "KNeighborsRegressor")
def neighbours(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix | None:
    if step.weights != "distance":
        return delegated.predicted(conversion, step, x, method)
    if step.effective_metric_ != "euclidean" or getattr(step, "outputs_2d_", False):
        raise UnreadableError("it weighs by a distance that is not Euclidean, or has several sets of classes")
    if method == "predict" and is_classifier(step):
        return None
    writer, rows, points = conversion.writer, x.numbers(FLOAT64), as_matrix(step._fit_X).astype(FLOAT64)
    targets = np.eye(len(step.classes_))[step._y] if is_classifier(step) else as_matrix(step._y).astype(FLOAT64)
    centre, count = points.mean(0), step.n_neighbors
    nearness = (rows - centre) @ (2 * (points - centre).T) - ((points - centre) ** 2).sum(1)
    unused, nearest = writer.fresh("nearness"), writer.fresh("nearest")
    writer.nodes.append(helper.make_node("TopK", [nearness.name, writer.constant([count], INT64)], [unused, nearest]))

    def of_nearest(table: np.ndarray) -> Matrix:
        """[rows, neighbours, columns]."""
        return Matrix(writer, writer.node("Gather", writer.constant(table), nearest), FLOAT64, table.shape[1])

    # The distances to the chosen few are taken again as differences, so that a row of the fit is at exactly 0.
    apart = of_nearest(points) - rows.op("Unsqueeze", writer.constant([1], INT64))
    distances = (apart * apart).op("ReduceSum", writer.constant([2], INT64), width=count, keepdims=0).op("Sqrt")
    hits = distances.equals(0).astype(FLOAT64)
    weights = where(hits.row_sums() > 0, hits, distances**-1)
    weighted = of_nearest(targets) * weights.op("Unsqueeze", writer.constant([2], INT64), width=1)
    return weighted.op("ReduceSum", writer.constant([1], INT64), keepdims=0) / weights.row_sums()
