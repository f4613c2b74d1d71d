"""Checked samples as the loss graph reads them: the frozen front's values, targets and weights."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from onnxloom.tables.batches import count_rows
from onnxloom.training.data.dataset import Dataset
from onnxloom.training.data.parts import Parts
from onnxloom.training.data.rows import Rows
from onnxloom.training.data.samples import Checked
from onnxloom.training.data.targets import are_counted, check_amounts, class_indices, class_weights, number_targets
from onnxloom.training.errors import TrainingError
from onnxloom.training.loss.objective import Objective
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor


def weights_by_class(wanted: str | Mapping[Any, float] | None, data: Dataset, classes: Tensor | None) -> Tensor | None:
    """`classes` is None unless each target is one class."""
    if wanted is None:
        return None
    if classes is None:
        raise TrainingError("class_weight needs a classifier with one label a sample, and a built-in loss.")
    return class_weights(wanted, classes, data.tally.labels, data.tally.totals)


def examples_of(
    data: Dataset, objective: Objective, settings: Settings, classes: Tensor | None, by_class: Tensor | None
) -> Parts[Rows]:
    """The weights are scaled to a mean of 1 over all of `data`."""
    tally, total = data.tally, data.tally.weight
    if classes is not None:
        # This also refuses an unknown label before the first step, in whichever batch it lies.
        positions = class_indices(tally.labels, classes)[:, 0]
        total = total if by_class is None else float(tally.totals @ by_class[positions])
    if not total:
        raise TrainingError("class_weight gives every sample, or every one that is held out, a weight of 0.")
    return data.parts.map(partial(_examples, objective, settings, classes, by_class, total / tally.terms))


def _examples(
    objective: Objective,
    settings: Settings,
    classes: Tensor | None,
    by_class: Tensor | None,
    mean_weight: float,
    part: Checked,
) -> Rows:
    objective.check_shapes(part.rows, part.y)
    weight = None if part.weight is None else part.weight[:, None]
    if part.y is None or classes is None:
        target = None if part.y is None else _numbers(objective, settings, part.y)
    else:
        counted = are_counted(part.y)
        target = np.full(part.y.shape, -1)
        target[counted] = class_indices(part.y[counted], classes)[:, 0]
        flat = target.reshape(len(target), -1)
        if by_class is not None or objective.class_axis:
            weight = (flat >= 0) * (1 if by_class is None else by_class[flat]) * (1 if weight is None else weight)
        target = target if objective.class_axis else flat
    if weight is None and mean_weight != 1:
        weight = np.ones((count_rows(part.rows), 1))
    return objective.examples(part.rows, target, None if weight is None else weight / mean_weight)


def _numbers(objective: Objective, settings: Settings, y: Tensor) -> Tensor:
    probabilities = objective.task == "multilabel" or settings.loss == "log_loss"
    # Several quantiles are all of one target.
    is_shared = settings.loss == "quantile" and isinstance(settings.quantile, tuple)
    values = np.repeat(y, objective.n_columns) if is_shared and y.size == len(y) else y
    n_columns = None if objective.follows else objective.n_columns
    target = number_targets(values.reshape(len(y), -1), n_columns, probabilities=probabilities)
    if settings.power:
        check_amounts(target, settings.power)
    return target.reshape(y.shape) if objective.follows else target
