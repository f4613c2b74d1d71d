"""`learning_rate="auto"`: a rate that is found by short trials, with warm-up, clipping and cuts on a plateau."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle, islice

import numpy as np

from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.training.data.parts import Parts, grouped, joined_rows
from onnxloom.training.data.rows import Rows
from onnxloom.training.fitting.optimizers import SLOTS, step_scalars
from onnxloom.training.fitting.scales import step_scales
from onnxloom.training.fitting.state import TrainingState
from onnxloom.training.fitting.stepper import Stepper, Stretch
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
# A new head was fitted to the very samples that judge a trial, and to features that are about to change. So its loss
# first rises at any rate that would teach the layers something, and a trial may add this many times as much again.
_SETBACK = 4
_EPOCHS_ON_PLATEAU, _CUT = 3, 0.5
_NO_LIMIT, _LEAST_LIMIT, _LIMIT_DECAY = 1e30, 1e-30, 0.99


def choose_rate(
    state: TrainingState,
    stepper: Stepper,
    settings: Settings,
    arrays: Sequence[Tensor],
    examples: Parts[Rows],
    batch: int,
    longest: int,
) -> None:
    """Sets the state's rate, the scales of its steps and its limit on gradients.

    Each trial starts from `arrays`, and is then dropped. `longest` is the most steps to take in one call.
    """
    count = examples.count
    size = sum(weight.size for weight in state.weights.values() if weight.ndim > 1)
    is_large = size > _LARGE
    state.step_scales = {}
    if not is_large and count >= _FEWEST_SAMPLES:
        state.step_scales = step_scales(stepper.objective, joined_rows(grouped(examples.sample, dict)[0]))
    stepper.scale_steps(state.step_scales)
    n_steps = _FEWEST_STEPS if is_large else min(max(count // batch, _FEWEST_STEPS), _MOST_TRIAL_STEPS)
    # A trial is judged on samples that it did not train on, or else the rate that overfits fastest would win.
    rng = np.random.default_rng((state.seed, 0, 1))
    most_probes = _MOST_PROBES_OF_LARGE if is_large else _MOST_PROBES
    if len(examples.sample) == 1:
        probes, stretches = _divide_rows(examples.sample[0], rng, most_probes, n_steps, batch, longest)
    else:
        probes, stretches = _divide_batches(examples.sample, rng, most_probes, n_steps, stepper.objective.fixed_batch)
    steps = state.step + np.arange(n_steps)

    def trial(rate: float) -> tuple[float, Tensor]:
        scalars = [*step_scalars(settings, np.full(n_steps, rate), steps), np.full(n_steps, _NO_LIMIT)]
        scalars = stepper.scalars(scalars, state.seed, steps)
        after, norms, done = [array.copy() for array in arrays], np.empty(n_steps), 0
        for rows, batches in stretches:
            these = slice(done, done + len(batches))
            after, figures = stepper.take_steps(after, rows, batches, [values[these] for values in scalars])
            norms[these], done = figures[:, 1], these.stop
        return stepper.mean_loss(after[:: 1 + len(SLOTS[settings.optimizer])], probes), norms

    untrained, norms = trial(0)
    has_ceiling = is_large and settings.optimizer.startswith("adam")
    margin, bearable = _MARGIN, untrained
    if has_ceiling and state.new_head:
        margin, bearable = 1, untrained + _SETBACK * abs(untrained)
    first = margin * (_CEILING / math.sqrt(size) if has_ceiling else _FIRST_RATE)
    may_rise = count >= _FEWEST_SAMPLES and not has_ceiling
    state.rate = _highest_useful(lambda rate: trial(rate)[0], bearable, first, may_rise) / margin
    state.gradient_limit = None
    follow_gradients(state, norms)


def _divide_rows(
    rows: Rows, rng: np.random.Generator, most_probes: int, n_steps: int, batch: int, longest: int
) -> tuple[list[Rows], list[Stretch]]:
    """The samples that judge a trial, and its steps."""
    count = count_rows(rows)
    order, n_probes, at_once = rng.permutation(count), min(count // 3, most_probes), min(longest, _FEWEST_STEPS)
    batches = np.resize(order[n_probes:], (n_steps, batch))
    stretches = [(rows, batches[start : start + at_once]) for start in range(0, n_steps, at_once)]
    return [take_rows(rows, order[: n_probes or count])], stretches


def _divide_batches(
    parts: list[Rows], rng: np.random.Generator, most_probes: int, n_steps: int, fixed_batch: int | None
) -> tuple[list[Rows], list[Stretch]]:
    """The same, of several batches that stay whole."""
    parts = [parts[number] for number in rng.permutation(len(parts))]
    fitting = int((np.cumsum([count_rows(rows) for rows in parts]) <= most_probes).sum())
    n_probes = max(1, min(len(parts) // 3, fitting))
    chosen = islice(cycle(parts[n_probes:]), n_steps)
    stretches = [(rows, np.arange(fixed_batch or count_rows(rows))[None] % count_rows(rows)) for rows in chosen]
    return parts[:n_probes], stretches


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


def automatic_scalars(state: TrainingState, settings: Settings, steps: Tensor, steps_an_epoch: int) -> list[Tensor]:
    """The optimizer's scalars for these steps, and then the limit on each one's gradient."""
    assert state.rate is not None
    warm_up = min(max(steps_an_epoch, _FEWEST_STEPS), _MOST_WARM_UP_STEPS)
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
