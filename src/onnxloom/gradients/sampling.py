"""Dropout."""

from onnxloom.composites.values import Var, where
from onnxloom.gradients.registry import Gradients, expansion


@expansion("Dropout")
def dropout(x: Var, ratio: Var | None = None, training: Var | None = None, *, seed: int | None) -> Gradients:
    """The one mask that is drawn serves the output and the gradient."""
    if training is None or (training.value is not None and not training.value):
        return x, x.tape.constant(True, bool).expand_like(x)
    mask = x.multi_op("Dropout", 2, ratio, training, seed=seed)[1]
    kept = where(training, 1 - (ratio.cast_like(x) if ratio else x.like(0.5)), 1)
    return where(mask, x / kept, 0), mask
