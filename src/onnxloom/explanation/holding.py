"""Holds values to the model's own answers. Each method assumes something of the model, and a row may disprove it."""

from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxloom.errors import RunError
from onnxloom.explanation.coalitions import Enumerated, Sampled, by_mixtures
from onnxloom.explanation.exact import Exact
from onnxloom.explanation.running import Feeds, Runner
from onnxloom.explanation.target import Target
from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.values import Tensor

# What values may be off by, as a share of their size; and a prediction, in roundings of the terms that make it.
_SHARE, _ROUNDINGS = 1e-4, 16


class Method(NamedTuple):
    """A way to compute values. They start from `base`, from which the background's answers are up to `spread` away."""

    values: Exact | Enumerated | Sampled
    base: Tensor
    spread: Tensor
    is_row_by_row: bool = False

    @classmethod
    def of(cls, values: Exact | Enumerated | Sampled, outputs: Tensor, is_row_by_row: bool = False) -> "Method":
        """`outputs` are those of the background."""
        return cls(values, outputs.mean(axis=0), np.ptp(outputs, axis=0), is_row_by_row)

    def __call__(self, feeds: Feeds) -> tuple[Tensor, Tensor]:
        """The values and their standard errors, as [rows, players, outputs]."""
        values, errors = self.values(feeds)
        return values, np.zeros(values.shape) if errors is None else errors

    def misses(self, values: Tensor, model: Runner, target: Target, feeds: Feeds) -> Tensor:
        """The rows whose `values` do not add up to what `model` answers."""
        found = model.matrices([target.name], feeds)[target.name]
        predictions = self.base + values.sum(axis=1)
        errors = np.abs(predictions - target.mixed(found))
        # Most rows are within the least that is allowed, which spares a single row the rest.
        if (errors <= _SHARE * self.spread).all():
            return np.zeros(0, np.intp)
        terms = np.abs(self.base) + (self.values.size_of_terms if isinstance(self.values, Exact) else 0)
        rounding = _ROUNDINGS * float(max(ml_dtypes.finfo(found.dtype).eps, np.finfo(np.float32).eps))
        allowed = max(_SHARE, rounding) * (np.abs(values).sum(axis=1) + self.spread) + rounding * terms
        # Values that are NaN or infinite claim no prediction.
        missed = np.isfinite(predictions) & ~(errors <= allowed)
        return np.flatnonzero(missed.any(axis=1))

    def insist(self, values: Tensor, model: Runner, target: Target, feeds: Feeds) -> None:
        """For values that were computed row by row, beyond which there is nothing to try."""
        if self.misses(values, model.alone(), target, feeds).size:
            raise RunError(
                "The model gives another answer each time that it runs a row, so no values can add up to its answer. "
                "If it draws random numbers, as Dropout does in training mode, export it for inference."
            )


def row_by_row(
    runner: Runner, target: Target, players: Mapping[str, Tensor], background: Feeds, samples: int | None, seed: int
) -> Method:
    """The method that assumes nothing of the model but that it answers a row the same way each time."""
    alone = runner.alone()
    outputs = target.of(alone, background)
    return Method.of(by_mixtures(alone, target, players, background, outputs, samples, seed), outputs, True)


def mixes_rows(runner: Runner, target: Target, background: Feeds, outputs: Tensor) -> bool:
    """Whether a row's answer depends on its batch, as under dynamic quantization. `outputs` are the background's."""
    rows = np.unique([0, count_rows(background) - 1])
    alone = target.of(runner.alone(), take_rows(background, rows))
    allowed = _SHARE * (np.ptp(outputs, axis=0) + np.abs(outputs[rows]))
    return not (np.abs(alone - outputs[rows]) <= allowed).all()
