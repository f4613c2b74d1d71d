"""Finds the rows whose last neighbour and the next are equally near, where the choice would change the answer."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse

from onnxloom.converting.estimator import as_matrix
from onnxloom.converting.features import float_type
from onnxloom.values import DType, Tensor

# As shares of a distance: what is equal but for the rounding of decimals, and what float32 could make a tie of.
_TIE, _NEAR_TIE = 1e-10, 1e-5
# The steps of a float that a product of two rows may lose.
_LOST_STEPS = 4
_MORE_NEIGHBOURS = 16
_ROWS_AT_ONCE = 256


class Ties(NamedTuple):
    """Marks for a step's rows. `near` ones have a tie, or all but one. `unsettled` ones have a tie that the file may
    settle otherwise than scikit-learn, for the reason `why`. Without a reason there is no such row in any table.
    """

    step: str
    near: Tensor
    unsettled: Tensor
    why: str


def neighbours_ties(step: Any, sample: Any, count: int, targets: Tensor, is_product: bool) -> Tensor:
    """Two rows of marks, for near ties and for ties. `is_product` if the distances come from a matrix product."""
    kinds = np.unique(as_matrix(targets), axis=0, return_inverse=True)[1].ravel()
    sample = sample.tocsr() if issparse(sample) else sample
    rows = np.arange(np.shape(sample)[0])
    marks, sizes, own_sizes = np.zeros((2, len(rows)), bool), _squared_lengths(step._fit_X), _squared_lengths(sample)
    for block in _blocks(rows):
        asked = count + _MORE_NEIGHBOURS
        while len(block):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = step.kneighbors(getattr(sample, "iloc", sample)[block], min(asked, len(kinds)))
            distances, nearest = found[0].astype(np.float64), found[1]
            distances, scales = (
                (distances**2, own_sizes[block, None] + sizes[nearest]) if is_product else (distances, 0)
            )
            marks[:, block] = _marks(step, count, distances, kinds[nearest], scales, float_type(sample))
            # A tie among equal targets that goes on past the last of these may have another target there.
            goes_on = distances[:, -1] <= distances[:, count - 1] * (1 + _NEAR_TIE)
            block, asked = block[goes_on & ~marks[1, block] & (asked < len(kinds))], asked * 8
    return marks


def imputer_ties(step: Any, rows: Tensor, points: Tensor, dtype: DType) -> Tensor:
    """The same marks. `rows` and the fit's `points` have NaN for their gaps."""
    marks = np.zeros((2, len(rows)), bool)
    for block in _blocks(np.flatnonzero(np.isnan(rows).any(1))):
        distances, scales = _mean_squares(rows[block], points)
        for cells, values in zip(rows[block].T, points.T, strict=True):
            takers, donors = np.isnan(cells), ~np.isnan(values)
            own = np.ix_(takers, donors)
            marks[:, block[takers]] |= _marks(
                step, step.n_neighbors, distances[own], values[donors], scales[own], dtype
            )
    return marks


def _blocks(rows: Tensor) -> list[Tensor]:
    return [rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE)]


def _squared_lengths(rows: Any) -> Tensor:
    cells = csr_array(rows).astype(np.float64) if issparse(rows) else as_matrix(rows).astype(np.float64)
    return np.asarray((cells * cells).sum(1))


def _mean_squares(rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Over the columns that both have, and NaN if there are none. Also the size of the terms that cancel in them."""
    present, known = (~np.isnan(rows)).astype(np.float64), (~np.isnan(points.T)).astype(np.float64)
    rows, columns, shared = np.nan_to_num(rows), np.nan_to_num(points.T), present @ known
    squares, shared = rows**2 @ known - 2 * rows @ columns + present @ columns**2, np.where(shared > 0, shared, np.nan)
    return squares.clip(0) / shared, ((rows**2).sum(1, keepdims=True) + (columns**2).sum(0)) / shared


def _marks(step: Any, count: int, distances: Tensor, targets: Tensor, scales: Any, dtype: DType) -> Tensor:
    """`distances` has a column for each candidate, in any order. Their rounding grows with the `scales`."""
    if not distances.size:
        return np.zeros((2, len(distances)), bool)
    rank = min(count, distances.shape[1]) - 1
    last = np.argpartition(distances, rank, axis=1)[:, [rank]]

    def of_last(x: Tensor) -> Tensor:
        return np.take_along_axis(np.broadcast_to(x, distances.shape), last, 1)

    beyond, is_other = distances - of_last(distances), targets != of_last(targets)

    def within(share: float, precision: DType) -> Tensor:
        slack = share * distances + _LOST_STEPS * float(np.finfo(precision).eps) * scales
        reach = slack + of_last(slack)
        is_tied = np.abs(beyond) <= reach
        matters = ((beyond <= reach).sum(1) > count) & (is_tied & is_other).any(1)
        if getattr(step, "weights", None) == "distance":
            # A neighbour at no distance takes all the weight.
            is_hit = distances <= slack
            matters &= ~(is_hit & ~is_tied).any(1)
            # Among several, rounding decides which are at exactly none.
            first = np.take_along_axis(np.broadcast_to(targets, distances.shape), is_hit.argmax(1)[:, None], 1)
            matters |= (is_hit & (targets != first) & (scales > 0)).any(1)
        return np.asarray(matters)

    ties = within(_TIE, np.dtype(np.float64))
    return np.array([ties | within(_NEAR_TIE, dtype), ties])
