"""Steps that compare a row with others through a kernel. ONNX's own SVM operators have only float32."""

from functools import reduce
from itertools import combinations
from operator import add
from typing import Any

import numpy as np

from onnxloom.converting.arithmetic import clip, unless_gap
from onnxloom.converting.conversion import PREDICTORS, TRANSFORMERS, Conversion, rule
from onnxloom.converting.estimator import as_matrix
from onnxloom.converting.features import Features
from onnxloom.converting.loops import while_any
from onnxloom.converting.trees.forest import UnreadableError
from onnxloom.converting.writer import FLOAT64, INT64, Matrix, elementwise, side_by_side, where
from onnxloom.values import Tensor

# libsvm's: the least probability of a pair, and when it stops joining the pairs' probabilities.
_LEAST_SHARE = 1e-7
_COUPLING_ERROR = 0.005
_MOST_TURNS = 100


def _weighted_kernel(step: Any, x: Features, points: Any, weights: Tensor, gamma: float | None) -> Matrix:
    """The kernel of each row with each of the `points`, times `weights`."""
    rows, points = x.numbers(FLOAT64), as_matrix(points).astype(FLOAT64)
    gamma = 1 / points.shape[1] if gamma is None else float(gamma)

    def products(left: Matrix, right: Tensor) -> Matrix:
        # By this Transpose, `compile` knows that the file holds rows of the fit.
        turned = left.writer.node("Transpose", left.writer.constant(right))
        return left.op("MatMul", turned, width=len(right))

    if step.kernel == "linear":
        return rows @ (points.T @ weights)
    if step.kernel == "rbf":
        # Around their centre, the squares cancel least.
        centre = points.mean(0)
        rows, points = rows - centre, points - centre
        exponent = products(rows, 2 * gamma * points) - gamma * (points**2).sum(1) - (rows * rows).row_sums() * gamma
        return exponent.op("Exp") @ weights
    if step.kernel not in ("poly", "polynomial", "sigmoid"):
        raise UnreadableError("its kernel is none of linear, poly, rbf and sigmoid")
    # Nystroem leaves these to the kernel's own defaults.
    offset, degree = 1 if step.coef0 is None else step.coef0, 3 if step.degree is None else step.degree
    inner = products(rows, gamma * points) + float(offset)
    return (inner.op("Tanh") if step.kernel == "sigmoid" else inner ** float(degree)) @ weights


def _decisions(step: Any, x: Features, weights: Tensor) -> Matrix:
    return _weighted_kernel(step, x, step.support_vectors_, weights, step._gamma) + step._intercept_


@rule(PREDICTORS, "SVR", "NuSVR", "OneClassSVM")
def support_vector_regressor(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix:
    decision = _decisions(step, x, as_matrix(step._dual_coef_).T)
    if method == "predict" and hasattr(step, "offset_"):
        return (decision > 0).astype(INT64) * 2 - 1
    return decision + step.offset_ if method == "score_samples" else decision


@rule(PREDICTORS, "BaseSVC")
def support_vector_classifier(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix:
    """There is a decision for each pair of classes, which is positive for the first of them."""
    count, coefficients = len(step.classes_), as_matrix(step._dual_coef_)
    firsts, seconds = np.array(list(combinations(range(count), 2))).T
    owners = np.repeat(np.arange(count), step._n_support)[:, None]
    weights = (owners == firsts) * coefficients[seconds - 1].T + (owners == seconds) * coefficients[firsts].T
    decisions = conversion.once((id(step), x), lambda: _decisions(step, x, weights))
    if method == "predict_proba":
        shares = (-(decisions * step._probA + step._probB)).op("Sigmoid")
        return unless_gap(decisions.take([0]), _coupled(clip(shares, _LEAST_SHARE, 1 - _LEAST_SHARE), count))
    if method == "decision_function" and (count == 2 or step.decision_function_shape == "ovo"):
        return -decisions if count == 2 else decisions
    signs, losses = np.eye(count)[firsts] - np.eye(count)[seconds], np.bincount(seconds)
    if method == "predict" and (count == 2 or not step.break_ties):
        return ((decisions > 0).astype(FLOAT64) @ signs + losses).argmax()
    margins = decisions @ signs
    scores = (decisions >= 0).astype(FLOAT64) @ signs + losses + margins / ((abs(margins) + 1) * 3)
    return scores.argmax() if method == "predict" else scores


def _coupled(shares: Matrix, count: int) -> Matrix:
    """The classes' probabilities from those of each pair's first, by the second method of Wu, Lin and Weng (2004).

    It minimises p'Qp a class at a time. libsvm stops well before the minimum, so a row must stop on the same turn.
    """
    pairs, others = list(combinations(range(count), 2)), ~np.eye(count, dtype=bool)
    pair_of, is_first = np.zeros((count, count), INT64), np.triu(others)
    pair_of[is_first] = range(len(pairs))
    pair_of += pair_of.T
    both, units, q_rows = side_by_side([shares, 1 - shares]), np.eye(count), []
    for own in range(count):
        lost = both.take(pair_of[own] + len(pairs) * is_first[own]) * others[own].astype(FLOAT64)
        q_rows.append((lost * lost).row_sums() * units[own] - lost * (1 - lost))

    def is_far(p: Matrix, qp: Matrix) -> Matrix:
        errors = abs(qp - (p * qp).row_sums())
        return errors.op("ReduceMax", p.writer.constant([1], INT64), width=1) >= _COUPLING_ERROR / count

    def turn(start: Matrix, start_qp: Matrix, turns: Matrix) -> tuple[Matrix, list[Matrix]]:
        p, qp = start, start_qp
        for own, q in enumerate(q_rows):
            change = ((p * qp).row_sums() - qp.take([own])) / q.take([own])
            p, qp = (p + change * units[own]) / (change + 1), (qp + change * q) / (change + 1)
        moves = is_far(start, start_qp)
        p, qp = where(moves, p, start), where(moves, qp, start_qp)
        return elementwise("And", is_far(p, qp), turns + 1 < max(_MOST_TURNS, count)), [p, qp, turns + 1]

    zeros = (shares.take([0]) > 1).astype(FLOAT64)
    p, qp = zeros + np.full(count, 1 / count), reduce(add, q_rows) / count
    return while_any(is_far(p, qp), [p, qp, zeros], turn)[0]


@rule(PREDICTORS, "KernelRidge")
def kernel_ridge(conversion: Conversion, step: Any, x: Features, method: str) -> Matrix:
    return _weighted_kernel(step, x, step.X_fit_, as_matrix(step.dual_coef_), step.gamma)


@rule(TRANSFORMERS, "Nystroem")
def nystroem(conversion: Conversion, step: Any, x: Features) -> Matrix:
    if step.kernel_params:
        raise UnreadableError("it has kernel_params")
    return _weighted_kernel(step, x, step.components_, step.normalization_.T, step.gamma).astype(x.dtype)


@rule(TRANSFORMERS, "KernelPCA")
def kernel_components(conversion: Conversion, step: Any, x: Features) -> Matrix:
    """Centring a row of the kernel is linear in it, so it joins the weights."""
    lengths = np.sqrt(step.eigenvalues_)
    axes = np.divide(step.eigenvectors_, lengths, out=np.zeros(step.eigenvectors_.shape), where=lengths > 0)
    offsets = (step._centerer.K_fit_all_ - step._centerer.K_fit_rows_) @ axes
    return (_weighted_kernel(step, x, step.X_fit_, axes - axes.mean(0), step.gamma_) + offsets).astype(x.dtype)


@rule(TRANSFORMERS, "RBFSampler")
def random_waves(conversion: Conversion, step: Any, x: Features) -> Matrix:
    waves = (x.numbers(FLOAT64) @ step.random_weights_ + step.random_offset_).op("Cos")
    return (waves * (2 / step.n_components) ** 0.5).astype(x.dtype)
