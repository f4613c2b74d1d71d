"""Whether a fit has learnt more than its own samples: the warnings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxloom.training.errors import OverfittingWarning
from onnxloom.values import Tensor

# The usual rule for a model that nothing else restrains.
_TARGETS_FOR_EACH_NUMBER = 10
# Losses that differ by less than these shares count as equal.
_WORSE_THAN_BEFORE, _PAST_THE_BEST = 1e-3, 0.05
_CURES = "early_stopping=True (--early-stopping) keeps the best epoch, and anchor= (--anchor) holds the weights near"


def unchecked_fit(weights: Mapping[str, Tensor], n_samples: int, n_targets: int) -> OverfittingWarning | None:
    """For a fit with no holdout and no anchor. `n_targets` is the number of values to match in each sample."""
    size = sum(value.size for value in weights.values())
    if size * _TARGETS_FOR_EACH_NUMBER <= n_samples * n_targets:
        return None
    return OverfittingWarning(
        f"Training {size:,} numbers on {n_samples:,} samples is likely to overfit, and with no samples held out the "
        f"loss will fall all the same. X_val (--validation) measures it, {_CURES} the original ones."
    )


def original_kept(holdout: Mapping[str, Any], *, has_new_head: bool) -> OverfittingWarning:
    original = "the new head on the original model" if has_new_head else "the original model"
    return OverfittingWarning(
        f"No epoch did better than {original} on the {holdout['samples']:,} held-out samples, where its loss "
        f"is {holdout['loss_before']:.5g}, so the original weights are kept. More samples, fewer weights "
        "(weights_to_train, --weights) or anchor= (--anchor) may help."
    )


def overfitted(holdout: Mapping[str, Any], curve: Sequence[float]) -> OverfittingWarning | None:
    before, after = holdout["loss_before"], holdout["loss_after"]
    best = min(curve, default=after)
    if np.isnan(after) or after > before + _WORSE_THAN_BEFORE * abs(before):
        found = f"The tuned model is worse than the original: the holdout loss went from {before:.5g} to {after:.5g}."
    elif after > best + _PAST_THE_BEST * abs(best):
        found = f"The fit has overfitted: the holdout loss was down to {best:.5g}, and ended at {after:.5g}."
    else:
        return None
    if after > best:
        return OverfittingWarning(f"{found} {_CURES} the original ones.")
    return OverfittingWarning(f"{found} No epoch did better. Lower the learning rate, or raise anchor= (--anchor).")
