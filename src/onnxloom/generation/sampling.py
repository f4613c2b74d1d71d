"""Picks the next token from its logits."""

import math
from numbers import Integral, Real

import numpy as np

from onnxloom.errors import OnnxLoomError, RunError
from onnxloom.values import Tensor

# Sorting a whole vocabulary takes about as long as a small model's step, and these mostly hold enough.
_FIRST_CANDIDATES = 1024


class Sampler:
    """Divides by the `temperature`, keeps the `top_k` likeliest, and of those the fewest that make up `top_p`."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
            raise OnnxLoomError(f"temperature must be 0 or a positive number, not {temperature!r}.")
        if top_k is not None and (not isinstance(top_k, Integral) or top_k < 1):
            raise OnnxLoomError(f"top_k must be a positive integer or None, not {top_k!r}.")
        if top_p is not None and (not isinstance(top_p, Real) or not 0 < top_p <= 1):
            raise OnnxLoomError(f"top_p must be above 0 and at most 1, or None, not {top_p!r}.")
        if seed is not None and (not isinstance(seed, Integral) or seed < 0):
            raise OnnxLoomError(f"seed must be an integer that is not negative, or None, not {seed!r}.")
        self._random: np.random.Generator = np.random.default_rng(seed)

    def pick(self, logits: Tensor) -> int:
        # A NaN counts as the largest.
        best = int(logits.argmax())
        if not math.isfinite(peak := float(logits[best])):
            raise RunError(f"The model's logits hold {peak}, so no token can be chosen.")
        if self._temperature == 0:
            return best
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits.astype(np.float64) - peak) / self._temperature)
        tokens = self._candidates(weights)
        totals = weights[tokens].cumsum()
        return int(tokens[totals.searchsorted(self._random.random() * totals[-1], "right")])

    def _candidates(self, weights: Tensor) -> Tensor:
        tokens = np.arange(len(weights)) if self._top_k is None else _likeliest(weights, self._top_k)
        if self._top_p is None:
            return tokens
        wanted = self._top_p * weights[tokens].sum()
        if self._top_k is None:
            tokens = _likeliest(weights, _FIRST_CANDIDATES)
            tokens = tokens if weights[tokens].sum() >= wanted else _likeliest(weights, len(weights))
        return tokens[: weights[tokens].cumsum().searchsorted(wanted) + 1]


def _likeliest(weights: Tensor, count: int) -> Tensor:
    """The likeliest first. Of equals, the lower token comes first, as it does for a temperature of 0."""
    count = min(count, len(weights))
    tokens = np.flatnonzero(weights >= np.partition(weights, -count)[-count])
    return tokens[np.argsort(-weights[tokens], kind="stable")[:count]]
