"""Class probabilities from the probabilities of pairs of classes.

This is the second method of Wu, Lin and Weng, "Probability Estimates for Multi-class Classification by Pairwise
Coupling" (2004). It starts and stops where libsvm does, because an exact solution differs from scikit-learn's answers
in the third digit.
"""

import numpy as np

from onnxloom.graph.model import PRIVATE
from onnxloom.kernels.registry import kernel
from onnxloom.values import Tensor

LEAST_PROBABILITY = 1e-7
TOLERANCE = 0.005
_BLOCK_ENTRIES = 1 << 18


@kernel("PairwiseCoupling", domain=PRIVATE)
def couple_pairs(wins: Tensor, *, classes: int) -> Tensor:
    """`wins` is [rows, pairs]: the probability of the first class of (0, 1), (0, 2), ... (1, 2), ..."""
    if wins.ndim != 2 or classes < 2 or wins.shape[1] != classes * (classes - 1) // 2:
        raise ValueError(f"it needs a column for each pair of {classes} classes")
    result = np.empty((len(wins), classes), wins.dtype)
    step = max(1, _BLOCK_ENTRIES // classes**2)
    for start in range(0, len(wins), step):
        result[start : start + step] = _minimise(_quadratic_form(wins[start : start + step], classes)).T
    return result


def _quadratic_form(wins: Tensor, classes: int) -> Tensor:
    """The paper's Q, as [classes, classes, rows]."""
    each = np.arange(classes)
    first, second = np.nonzero(each[:, None] < each)
    beats = np.zeros((classes, classes, len(wins)))
    beats[first, second] = np.clip(wins.T.astype(np.float64), LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    beats[second, first] = 1 - beats[first, second]
    form = -beats * beats.swapaxes(0, 1)
    form[each, each] = np.square(beats).sum(axis=0)
    return form


def _minimise(form: Tensor) -> Tensor:
    """The p that sums to one and minimises p'Qp, by coordinate descent. Each row stops on its own."""
    classes, _, n_rows = form.shape
    result = np.full((classes, n_rows), 1 / classes)
    p, rows = result, np.arange(n_rows)
    for _ in range(max(100, classes)):
        slope = (form * p).sum(axis=1)
        value = (p * slope).sum(axis=0)
        error = np.abs(slope - value).max(axis=0)
        result[:, rows[np.isnan(error)]] = np.nan
        going = error >= TOLERANCE / classes
        if not going.any():
            break
        form, p, slope, value, rows = form[..., going], p[:, going], slope[:, going], value[going], rows[going]
        for one in range(classes):
            change = (value - slope[one]) / form[one, one]
            total = 1 + change
            value = (value + change * (change * form[one, one] + 2 * slope[one])) / total**2
            slope = (slope + change * form[one]) / total
            p[one] += change
            p /= total
        result[:, rows] = p
    return result
