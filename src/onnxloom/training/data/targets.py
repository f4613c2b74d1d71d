"""Targets and sample weights as the loss takes them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxloom.errors import listed
from onnxloom.training.errors import TrainingError
from onnxloom.values import STRING, Tensor

# The label of a token or a pixel that has no part in the loss.
LEFT_OUT = -100


def are_counted(y: Tensor) -> Tensor:
    """Which labels are not left out. With one label a sample, -100 is a label like any other."""
    if y.ndim == 1:
        return np.ones(y.shape, bool)
    if y.dtype.kind in "biuf":
        return y != LEFT_OUT
    return y.astype(str) != str(LEFT_OUT)


def are_all_left_out(y: Any) -> bool:
    return isinstance(y, np.ndarray) and y.size > 0 and not are_counted(np.atleast_1d(y)).any()


def checked_target(y: Any, count: int) -> Tensor:
    if y is None:
        raise TrainingError("This loss requires y to be passed, but the target y is None.")
    target = np.asarray(y.toarray() if hasattr(y, "toarray") else y)
    if target.shape[:1] != (count,):
        raise TrainingError(f"X has {count} samples, and y has shape {list(target.shape)}: inconsistent numbers.")
    return target


def number_targets(y: Tensor, n_columns: int | None, *, probabilities: bool) -> Tensor:
    """`n_columns` is None if it differs from batch to batch."""
    target = _numbers(y, "y").reshape(len(y), -1)
    if n_columns not in (None, target.shape[1]):
        raise TrainingError(f"The model gives {n_columns} values for each sample, and y has {target.shape[1]}.")
    if probabilities and not ((target >= 0) & (target <= 1)).all():
        raise TrainingError("y must hold probabilities, from 0 to 1, for this loss.")
    return target


def check_amounts(y: Tensor, power: float) -> None:
    """What a deviance of that Tweedie power is defined for."""
    if (y < 0).any() or (power == 2 and not y.all()):
        raise TrainingError(
            f"y must be {'above 0' if power == 2 else 'from 0 up'} for this loss, and holds {y.min():g}."
        )


def choose_classes(own: Tensor | None, given: Any, y: Tensor, n_columns: int) -> Tensor:
    """The label of each column of the scores: the model's own, else those `given`, else what `y` implies."""
    n_classes = max(2, n_columns)
    if own is not None:
        classes = own
    elif given is not None:
        classes = np.asarray(given)
    else:
        classes = distinct_labels(y)[0]
        if len(classes) < n_classes and set(classes.tolist()) <= set(range(n_classes)):
            classes = np.arange(n_classes)
    if len(classes) != n_classes:
        source = "Its labels are" if own is not None else "y holds" if given is None else "The classes given are"
        raise TrainingError(
            f"The model has scores for {n_classes} classes. {source} {len(classes)}: {listed(classes)}."
        )
    if given is not None:
        class_indices(np.asarray(given), classes)
    return classes.astype(STRING) if classes.dtype.kind in "SUT" else classes


def class_indices(y: Tensor, classes: Tensor) -> Tensor:
    """A column with the position of each label among `classes`."""
    is_range = classes.dtype.kind == "i" and np.array_equal(classes, np.arange(len(classes)))
    if is_range and y.dtype.kind in "iu" and ((y >= 0) & (y < len(classes))).all():
        return y.reshape(-1, 1).astype(np.int64)
    positions, labels = {label: at for at, label in enumerate(classes.tolist())}, y.reshape(-1).tolist()
    if unknown := [label for label in dict.fromkeys(labels) if label not in positions]:
        shown = ", ".join(f"{label!r:.40}" for label in unknown[:8])
        known = ", ".join(f"{label!r:.40}" for label in list(positions)[:12]) + (", ..." if len(positions) > 12 else "")
        raise TrainingError(f"y holds labels that the model lacks: {shown}. Its classes are {known}.")
    return np.array([positions[label] for label in labels], np.int64)[:, None]


def class_weights(
    wanted: str | Mapping[Any, float], classes: Tensor, y: Tensor, sample_weight: Tensor | None
) -> Tensor:
    """The weight of each of `classes`. "balanced" gives each class that y holds the same total."""
    if isinstance(wanted, str):
        totals = np.bincount(class_indices(y, classes)[:, 0], sample_weight, len(classes))
        return np.divide(totals.sum() / np.count_nonzero(totals), totals, np.ones(len(classes)), where=totals > 0)
    labels = classes.tolist()
    if unknown := [label for label in wanted if label not in labels]:
        raise TrainingError(
            f"class_weight names {unknown[0]!r:.40}, a label that the model lacks. Its classes are {labels!r:.200}."
        )
    return np.array([wanted.get(label, 1) for label in labels], np.float64)


def checked_sample_weight(sample_weight: Any, count: int) -> Tensor | None:
    if sample_weight is None:
        return None
    weights = _numbers(np.asarray(sample_weight), "sample_weight")
    if weights.shape not in ((), (count,)):
        raise TrainingError(f"X has {count} samples, and sample_weight has shape {list(weights.shape)}.")
    if (weights < 0).any():
        raise TrainingError("Sample weights may not be negative, and must contain at least one non-zero number.")
    return np.broadcast_to(weights, count)


def distinct_labels(y: Tensor) -> tuple[Tensor, Tensor]:
    """Sorted, and the position of each label of `y` among them."""
    try:
        return np.unique(y.ravel(), return_inverse=True)
    except TypeError:
        raise TrainingError("The labels in y must all be text or all be numbers, with none missing.") from None


def _numbers(values: Tensor, name: str) -> Tensor:
    if values.dtype.kind == "c":
        raise TrainingError(f"Complex data not supported in {name}.")
    try:
        numbers = values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TrainingError(f"{name} must hold numbers: {error}.") from None
    if not np.isfinite(numbers).all():
        raise TrainingError(f"Input {name} contains NaN or infinity.")
    return numbers
