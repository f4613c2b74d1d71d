"""How near a row is to a tie between its last neighbour and the next, where the choice would change the answer.

It tells a difference that comes from a search that the file does not follow from a fault.
"""

import warnings
from typing import Any

import numpy as np

from onnxloom.converting.estimator import as_matrix
from onnxloom.values import Tensor

# As a share of the squared distance: what float32's rounding could make a tie of.
NEAR_TIE = 1e-5
_MORE_NEIGHBOURS = 16
_ROWS_AT_ONCE = 256


def neighbours_margins(step: Any, sample: Any) -> Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        distances, nearest = step.kneighbors(sample, min(step.n_neighbors + _MORE_NEIGHBOURS, step.n_samples_fit_))
    return _margins(step, distances, as_matrix(step._y)[nearest])


def imputer_margins(step: Any, rows: Tensor, points: Tensor) -> Tensor:
    """`rows` and the fit's `points` have NaN for their gaps, and are centred so that little is rounded."""
    margins, gapped = np.full(len(rows), np.inf), np.flatnonzero(np.isnan(rows).any(1))
    for start in range(0, len(gapped), _ROWS_AT_ONCE):
        block = gapped[start : start + _ROWS_AT_ONCE]
        distances = _distances(rows[block], points)
        for cells, values in zip(rows[block].T, points.T, strict=True):
            takers, donors = np.isnan(cells), ~np.isnan(values)
            own = distances[takers][:, donors]
            nearest = _smallest(own, step.n_neighbors + _MORE_NEIGHBOURS)
            found = _margins(step, np.take_along_axis(own, nearest, 1), values[donors][nearest][:, :, None])
            margins[block[takers]] = np.minimum(margins[block[takers]], found)
    return margins


def _distances(rows: Tensor, points: Tensor) -> Tensor:
    """Over the columns that both have, and NaN if there are none."""
    present, known = (~np.isnan(rows)).astype(np.float64), (~np.isnan(points.T)).astype(np.float64)
    rows, columns = np.nan_to_num(rows), np.nan_to_num(points.T)
    squares, shared = rows**2 @ known - 2 * rows @ columns + present @ columns**2, present @ known
    return np.sqrt(squares.clip(0) / np.where(shared > 0, shared, np.nan))


def _smallest(distances: Tensor, count: int) -> Tensor:
    """The places of each row's smallest, in order."""
    if distances.shape[1] <= count:
        return np.argsort(distances, axis=1)
    places = np.argpartition(distances, count, axis=1)[:, :count]
    return np.take_along_axis(places, np.argsort(np.take_along_axis(distances, places, 1), axis=1), 1)


def _margins(step: Any, distances: Tensor, targets: Tensor) -> Tensor:
    """`distances` rise along each row, and `targets` is [rows, neighbours, columns]."""
    count, squares = step.n_neighbors, distances.astype(np.float64) ** 2
    if squares.shape[1] <= count:
        return np.full(len(squares), np.inf)
    # Around a distance of 0 the rounding is large, so those further off give the scale.
    scale = squares[:, [count]] + NEAR_TIE * np.nan_to_num(squares).max(1, keepdims=True) + np.finfo(np.float64).tiny
    apart = np.abs(squares - squares[:, [count - 1]]) / scale
    is_tied = apart < NEAR_TIE
    matters = (is_tied & (targets != targets[:, [count - 1]]).any(2)).any(1)
    # A tie that goes on past the last of these may have another target there.
    matters |= is_tied[:, -1] & (squares.shape[1] == count + _MORE_NEIGHBOURS)
    if step.weights == "distance":
        # A neighbour at no distance takes all the weight.
        matters &= (squares[:, 0] > 0) | is_tied[:, 0]
    return np.where(matters, np.nan_to_num(apart[:, count], nan=np.inf), np.inf)
