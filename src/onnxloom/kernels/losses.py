"""Classification losses."""

import numpy as np

from onnxloom.kernels.registry import kernel
from onnxloom.kernels.softmax import log_softmax
from onnxloom.kernels.widening import widened
from onnxloom.values import Tensor


@kernel("NegativeLogLikelihoodLoss")
@widened
def negative_log_likelihood(
    x: Tensor, labels: Tensor, weights: Tensor | None = None, *, reduction: str, ignore_index: int | None = None
) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{reduction!r} is not a reduction")
    if x.ndim < 2 or labels.shape != (len(x), *x.shape[2:]):
        raise ValueError("the labels must have the scores' shape, less the axis of the classes")
    classes = x.shape[1]
    if weights is not None and weights.shape != (classes,):
        raise ValueError(f"it needs one weight for each of {classes} classes")
    counted = np.ones_like(labels, bool) if ignore_index is None else labels != ignore_index
    labels = np.where(counted, labels, 0)
    if ((labels < -classes) | (labels >= classes)).any():
        raise ValueError(f"a label lies outside the {classes} classes")
    shares = counted.astype(x.dtype) if weights is None else np.where(counted, weights[labels], 0)
    losses = np.where(counted, -np.take_along_axis(x, labels[:, None], 1)[:, 0] * shares, 0)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / shares.sum()


@kernel("SoftmaxCrossEntropyLoss")
@widened
def softmax_cross_entropy(
    scores: Tensor, labels: Tensor, weights: Tensor | None = None, *, reduction: str, ignore_index: int | None = None
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(scores, axis=1)
    return negative_log_likelihood(logs, labels, weights, reduction=reduction, ignore_index=ignore_index), logs
