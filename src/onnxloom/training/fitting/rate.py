"""`learning_rate="auto"`: a rate that is found by short trials, with warm-up, clipping and cuts on a plateau."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.training.data.rows import Rows
from onnxloom.training.fitting.optimizers import SLOTS, step_scalars
from onnxloom.training.fitting.scales import step_scales
from onnxloom.training.fitting.state import TrainingState
from onnxloom.training.fitting.stepper import Stepper
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor

_FIRST_RATE, _RUNG, _MOST_RUNGS = 1e-3, 4, 14
# A trial does no harm if it adds less than this share to the loss. A whole fit needs a lower rate than a trial bears.
_HARMLESS, _MARGIN = 0.01, 4
_FEWEST_STEPS, _MOST_TRIAL_STEPS, _MOST_WARM_UP_STEPS = 8, 64, 100
_FEWEST_SAMPLES, _MOST_PROBES, _MOST_PROBES_OF_LARGE = 16, 1024, 64
# A network with this many numbers in its matrices forgets what it knew at rates that a short trial still rewards.
# Its rate under Adam has a ceiling, which falls with the root of its size: 4e-5 for MiniLM, and 2e-5 for BERT.
_LARGE, _CEILING = 10**6, 0.2
_EPOCHS_ON_PLATEAU, _CUT = 3, 0.5
_NO_LIMIT, _LEAST_LIMIT, _LIMIT_DECAY = 1e30, 1e-30, 0.99


def choose_rate(
    state: TrainingState,
    stepper: Stepper,
    settings: Settings,
    arrays: Sequence[Tensor],
    examples: Rows,
    batch: int,
    longest: int,
) -> None:
    """Sets the state's rate, the scales of its steps and its limit on gradients.

    Each trial starts from `arrays`, and is then dropped. `longest` is the most steps to take in one call.
    """
    count = count_rows(examples)
    size = sum(weight.size for weight in state.weights.values() if weight.ndim > 1)
    is_large = size > _LARGE
    state.step_scales = {} if is_large or count < _FEWEST_SAMPLES else step_scales(stepper.objective, examples)
    stepper.scale_steps(state.step_scales)
    n_steps = _FEWEST_STEPS if is_large else min(max(count // batch, _FEWEST_STEPS), _MOST_TRIAL_STEPS)
    # A trial is judged on samples that it did not train on, or else the rate that overfits fastest would win.
    order = np.random.default_rng((state.seed, 0, 1)).permutation(count)
    n_probes = min(count // 3, _MOST_PROBES_OF_LARGE if is_large else _MOST_PROBES)
    probes = take_rows(examples, order[: n_probes or count])
    batches, steps = np.resize(order[n_probes:], (n_steps, batch)), state.step + np.arange(n_steps)

    def trial(rate: float) -> tuple[float, Tensor]:
        scalars = [*step_scalars(settings, np.full(n_steps, rate), steps), np.full(n_steps, _NO_LIMIT)]
        scalars = [values.astype(stepper.objective.dtype) for values in scalars]
        after = [array.copy() for array in arrays]
        norms, at_once = np.empty(n_steps), min(longest, _FEWEST_STEPS)
        for these in (slice(start, start + at_once) for start in range(0, n_steps, at_once)):
            after, figures = stepper.take_steps(after, examples, batches[these], [values[these] for values in scalars])
            norms[these] = figures[:, 1]
        return stepper.mean_loss(after[:: 1 + len(SLOTS[settings.optimizer])], probes), norms

    untrained, norms = trial(0)
    has_ceiling = is_large and settings.optimizer.startswith("adam")
    first = _MARGIN * (_CEILING / math.sqrt(size) if has_ceiling else _FIRST_RATE)
    may_rise = count >= _FEWEST_SAMPLES and not has_ceiling
    state.rate = _highest_useful(lambda rate: trial(rate)[0], untrained, first, may_rise) / _MARGIN
    state.gradient_limit = None
    follow_gradients(state, norms)


def _highest_useful(loss_at: Callable[[float], float], untrained: float, first: float, may_rise: bool) -> float:
    slack, rate, loss = _HARMLESS * abs(untrained), first, loss_at(first)
    if not loss <= untrained + slack:
        for _ in range(_MOST_RUNGS):
            rate /= _RUNG
            if loss_at(rate) <= untrained + slack:
                break
        return rate
    if not may_rise:
        return first
    for _ in range(_MOST_RUNGS):
        higher = loss_at(rate * _RUNG)
        is_too_low_to_tell = loss >= untrained - slack and higher <= untrained + slack
        if not (higher < loss or is_too_low_to_tell):
            return rate
        rate, loss = rate * _RUNG, higher
    # No rate made a difference.
    return first


def automatic_scalars(state: TrainingState, settings: Settings, steps: Tensor) -> list[Tensor]:
    """The optimizer's scalars for the steps of one epoch, and then the limit on each one's gradient."""
    assert state.rate is not None
    warm_up = min(max(len(steps), _FEWEST_STEPS), _MOST_WARM_UP_STEPS)
    rates = state.rate * np.minimum((steps + 1) / warm_up, 1)
    return [*step_scalars(settings, rates, steps), np.full(len(steps), state.gradient_limit or _NO_LIMIT)]


def follow_gradients(state: TrainingState, norms: Tensor) -> None:
    """The limit is the largest recent norm. A fixed one would mute rare classes and large amounts, and bias the fit."""
    earlier = (state.gradient_limit or 0) * _LIMIT_DECAY ** len(norms)
    largest = float(norms[np.isfinite(norms)].max(initial=_LEAST_LIMIT))
    state.gradient_limit = max(earlier, largest)


def cut_on_plateau(state: TrainingState) -> None:
    if state.rate is not None and state.stale_epochs and state.stale_epochs % _EPOCHS_ON_PLATEAU == 0:
        state.rate *= _CUT
