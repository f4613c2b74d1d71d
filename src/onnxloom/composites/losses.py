"""The losses."""

from onnxloom.composites.registry import Outputs, composite
from onnxloom.composites.values import Var, arange, where


@composite("NegativeLogLikelihoodLoss")
def likelihood_loss(x: Var, labels: Var, weight: Var | None = None, *, reduction: str, ignore_index: int | None) -> Var:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"{reduction!r} is not a reduction")
    trailing, classes = range(1, x.rank - 1), arange(x.size(1))
    ignored = None if ignore_index is None else labels.equals(ignore_index)
    # The look-up refuses a label that is out of range, and counts a negative one from the end.
    places = classes.op("Gather", where(ignored, 0, labels) if ignored else labels).shaped_as(labels)
    chosen = (where(ignored, -1, places) if ignored else places).unsqueeze(1).equals(classes.unsqueeze(*trailing))
    weights = where(chosen, weight.unsqueeze(*trailing) if weight else x.like(1), 0).sum([1])
    losses = -where(chosen, x, 0).sum([1])
    if weight:
        losses = losses * weights
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


@composite("SoftmaxCrossEntropyLoss")
def cross_entropy(
    scores: Var, labels: Var, weight: Var | None = None, *, reduction: str, ignore_index: int | None
) -> Outputs:
    logs = scores.op("LogSoftmax", axis=1)
    return likelihood_loss(logs, labels, weight, reduction=reduction, ignore_index=ignore_index), logs
