"""How far a score may be off, from the size of the estimator's scores."""

from dataclasses import replace

import numpy as np

from onnxloom.values import Tensor
from onnxloom.verification.answers import Pairing

# As a share of how far the scores lie apart.
_SHARE = 1e-4
# What float32 loses in a sum of a thousand terms, as a share of the result.
_ROUNDING = 4e-6


def with_tolerance(pairing: Pairing, scores: Tensor, atol: float | None, rtol: float | None) -> Pairing:
    """`scores` are the estimator's. `atol` and `rtol` are what the user gave."""
    if atol is not None or pairing.method == "predict_proba" or not scores.size:
        return replace(pairing, atol=_SHARE if atol is None else float(atol), rtol=float(rtol or 0))
    spreads, sizes = np.array([_spread_and_size(column[np.isfinite(column)]) for column in scores.T]).T
    # Targets have units of their own. Of other scores, a column may be the mere noise of those beside it.
    floor = spreads[spreads > 0].min(initial=spreads.max()) if pairing.method == "predict" else min(spreads.max(), 1)
    spreads = np.maximum(spreads, floor)
    if rtol is None:
        # Scores near 300,000 that lie 1 apart get only what float32 needs, or any model near 300,000 would pass.
        ratio = (spreads / np.where(sizes > 0, sizes, np.inf)).max()
        rtol = np.clip(_SHARE * ratio, _ROUNDING, _SHARE)
    return replace(pairing, atol=_SHARE * spreads, rtol=float(rtol))


def _spread_and_size(column: Tensor) -> tuple[float, float]:
    """Medians, so that one wild row widens nothing. A constant has its size for its spread."""
    if not column.size:
        return 0.0, 0.0
    size, distances = float(np.median(np.abs(column))), np.abs(column - np.median(column))
    return float(np.median(distances[distances > 0])) if distances.any() else size, size
