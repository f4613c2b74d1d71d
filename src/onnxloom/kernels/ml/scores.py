"""What follows a model's raw scores: base values, the second column of a two-class model, the transform, the label."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxloom.graph.model import PRIVATE, Node
from onnxloom.kernels.registry import kernel
from onnxloom.opset.ml_attributes import read_choice
from onnxloom.values import DType, Tensor

# SOFTMAX_ZERO takes a score this close to zero for "no vote".
ZERO_SCORE = 1e-7


def logistic(z: Tensor) -> Tensor:
    small = np.exp(-np.abs(z))
    return np.where(z < 0, small, 1) / (1 + small)


def _softmax(z: Tensor) -> Tensor:
    powers = np.exp(z - z.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _softmax_zero(z: Tensor) -> Tensor:
    """The softmax of the scores that are not zero. Zeros stay zero."""
    zero = np.abs(z) <= ZERO_SCORE
    return np.where(zero, 0, _softmax(np.where(zero, np.finfo(z.dtype).min, z)))


@kernel("Probit", domain=PRIVATE)
def probit(z: Tensor) -> Tensor:
    from scipy.special import ndtri

    return ndtri(z).astype(z.dtype, copy=False)


# In the order of TreeEnsemble's codes.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda z: z,
    "SOFTMAX": _softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": probit,
}


def read_transform(node: Node) -> str:
    return read_choice(node, "post_transform", TRANSFORMS)


@dataclass(frozen=True, eq=False)
class ScoreHead:
    """`labels` is None for a regressor.

    A two-class model may have one score s, that of its second class. The first class then gets `pair_total - s`:
    the total is 1 if s is a probability and 0 if it is a margin.
    """

    transform: str
    base: Tensor | None = None
    labels: Tensor | None = None
    pair_total: float | None = None

    def finish(self, raw: Tensor, dtype: DType, ranking: Tensor | None = None) -> tuple[Tensor, ...]:
        """The node's outputs, from scores of shape [rows, targets]. `ranking`, if given, picks the label."""
        # Rounding comes before the label is chosen, so that the float32 weights of a split vote tie again.
        z = (raw if self.base is None else raw + self.base).astype(dtype, copy=False)
        if self.pair_total is not None:
            z = np.concatenate([self.pair_total - z, z], axis=1)
        scores = TRANSFORMS[self.transform](z)
        if self.labels is None:
            return (scores,)
        return self.labels[(z if ranking is None else ranking).argmax(axis=1)], scores
