"""The losses."""

from onnxloom.gradients.registry import Gradients, expansion
from onnxloom.gradients.values import Var, arange, where


@expansion("NegativeLogLikelihoodLoss")
def likelihood_loss(x: Var, labels: Var, weight: Var | None = None, *, reduction: str, ignore_index: int | None) -> Var:
    trailing = range(1, x.rank - 1)
    chosen = labels.unsqueeze(1).equals(arange(x.size(1)).cast_like(labels).unsqueeze(*trailing))
    if ignore_index is not None:
        chosen = chosen.op("And", labels.equals(ignore_index).op("Not").unsqueeze(1))
    weights = where(chosen, weight.unsqueeze(*trailing) if weight else x.like(1), 0).sum([1])
    losses = -where(chosen, x, 0).sum([1])
    if weight:
        losses = losses * weights
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


@expansion("SoftmaxCrossEntropyLoss")
def cross_entropy(
    scores: Var, labels: Var, weight: Var | None = None, *, reduction: str, ignore_index: int | None
) -> Gradients:
    logs = scores.op("LogSoftmax", axis=1)
    return likelihood_loss(logs, labels, weight, reduction=reduction, ignore_index=ignore_index), logs
