"""Finds the values of the graph that stand between the steps of the pipeline. The file does not say which they are."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnxloom.converting.estimator import as_matrix, like
from onnxloom.errors import OnnxLoomError
from onnxloom.values import Tensor
from onnxloom.verification.trial import Trial, spread

# What a few operations in float32 lose, as a share of the numbers that go into them.
_ROUNDING = 2e-5


def find_seams(trial: Trial) -> dict[int, str]:
    """For each step that can be found, the value that it gets in the file. The first step has none."""
    sample = replace(trial, data=trial.data.take(spread(len(trial.data))))
    candidates: dict[str, Tensor] = {}
    for name in trial.export.narrows(trial.pairing.outputs[0]) if len(trial.steps) > 1 else ():
        try:
            candidates |= trial.export.run([name], sample.data)
        except OnnxLoomError:
            continue  # It has no row for each row of data.
    seams, names = {}, list(candidates)
    for step in range(1, len(trial.steps)):
        want = as_matrix(sample.stages[step])
        fitting = [name for name in names if candidates[name].shape == want.shape]
        shares = {name: 1 - unlike(candidates[name], want).mean() for name in fitting}
        # Of equals, the last holds all that the step does.
        best = max(reversed(fitting), key=lambda name: shares[name], default=None)
        if best is not None and shares[best] < 1:
            # A step that is wrong shows where it ends by this: the rest of the estimator goes on as the file does.
            explained = {name: _explained(sample, step, candidates[name]) for name in fitting}
            best = max(reversed(fitting), key=lambda name: explained[name] + shares[name])
            best = best if max(explained[best], shares[best]) > 0.5 else None
        if best is not None:
            seams[step], names = best, names[names.index(best) :]
    return seams


def unlike(got: Tensor, want: Tensor) -> Any:
    """Which cells differ by more than float32 explains."""
    try:
        got, want = got.astype(np.float64), want.astype(np.float64)
    except (TypeError, ValueError):
        return got.astype(str) != want.astype(str)
    # A centred value is small, but has the error of the larger ones that it came from.
    return ~np.isclose(got, want, _ROUNDING, _ROUNDING, equal_nan=True)


def _explained(sample: Trial, step: int, value: Tensor) -> float:
    try:
        answers = sample.resumed(step, like(sample.stages[step], value))
    except Exception:
        return 0.0
    return 1 - float(sample.pairing.differ(sample.got, answers).mean())
