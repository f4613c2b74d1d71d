"""Fits a new head on frozen features, so that its first errors do not spoil the layers under it."""

import numpy as np

from onnxloom.opset.prepare import prepare_model
from onnxloom.tables.batches import count_rows
from onnxloom.training.data.dataset import Dataset
from onnxloom.training.data.runner import BatchRunner
from onnxloom.training.data.targets import check_amounts, class_indices, number_targets
from onnxloom.training.errors import TrainingError
from onnxloom.training.model.draws import with_fixed_draws
from onnxloom.training.model.modes import in_inference_mode
from onnxloom.training.model.new_head import Encoder, Head
from onnxloom.training.settings import Settings
from onnxloom.values import Tensor

_MOST_SAMPLES, _FEWEST_TO_VALIDATE, _FOLDS, _MOST_ITERATIONS = 8192, 20, 3, 100
# L2 penalties on the weights, against the summed loss, for features of unit variance. The strongest comes first.
_STRENGTHS, _USUAL_STRENGTH = (1000.0, 100.0, 10.0, 1.0, 0.1, 0.01), 10.0


def head_link(settings: Settings, *, classifier: bool, multilabel: bool) -> str | None:
    if classifier:
        return "Sigmoid" if multilabel else "Softmax"
    return "Exp" if settings.power else "Sigmoid" if settings.loss == "log_loss" else None


def fit_head(
    encoder: Encoder,
    data: Dataset,
    settings: Settings,
    link: str | None,
    classes: Tensor | None,
    by_class: Tensor | None,
    seed: int,
) -> Head:
    """`classes` are given if each target is one class."""
    rng = np.random.default_rng((seed, 0, 2))
    features, y, weights = _features(encoder, data, settings, rng)
    if classes is not None:
        positions = class_indices(y, classes)
        targets = (positions == np.arange(len(classes))).astype(np.float64)
        weights = weights if by_class is None else weights * by_class[positions[:, 0]]
    else:
        targets = number_targets(y, None, probabilities=link == "Sigmoid")
        if settings.power:
            check_amounts(targets, settings.power)
        if settings.loss == "quantile" and isinstance(settings.quantile, tuple) and targets.shape[1] == 1:
            targets = targets.repeat(len(settings.quantile), axis=1)
    if not np.isfinite(features).all():
        raise TrainingError("Input X contains NaN or infinity, or the model makes such features of it.")
    centre, spread = features.mean(axis=0), features.std(axis=0)
    # A feature that hardly varies, as one behind a Relu may, gets no large weight: it wakes up once the layers move.
    spread = np.maximum(spread, np.median(spread[spread > 0])) if spread.any() else np.ones_like(spread)
    offset, unit = np.zeros(targets.shape[1]), np.ones(targets.shape[1])
    if link is None:
        offset, unit = targets.mean(axis=0), np.where(targets.std(axis=0) > 0, targets.std(axis=0), 1)
    elif link == "Exp":
        unit = np.where(targets.mean(axis=0) > 0, targets.mean(axis=0), 1)
    x = np.column_stack([(features - centre) / spread, np.ones(len(features))])
    table = _fit_linear(x, (targets - offset) / unit, weights / (weights.mean() or 1), link, rng)
    if link == "Exp":
        offset, unit = np.log(unit), np.ones_like(unit)
    weight = table[:-1] / spread[:, None] * unit
    return Head(
        weight.astype(np.float32), (table[-1] * unit + offset - centre @ weight).astype(np.float32), link, classes
    )


def _features(
    encoder: Encoder, data: Dataset, settings: Settings, rng: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """The features, targets and weights of all samples, or of a random share of many."""
    model = with_fixed_draws(prepare_model(in_inference_mode(encoder.pooled())))
    runner = BatchRunner(model, model.graph.output_names, settings.engine, settings.threads)
    found = []
    for part in data.parts:
        if data.parts.count > _MOST_SAMPLES:
            part = part.rows_at(np.flatnonzero(rng.random(count_rows(part.rows)) < _MOST_SAMPLES / data.parts.count))
        if (count := count_rows(part.rows)) and part.y is not None:
            weights = np.ones(count) if part.weight is None else part.weight
            found.append((runner.run(part.rows)[0].astype(np.float64), part.y.reshape(count, -1), weights))
    if len({y.shape[1] for _, y, _ in found}) > 1:
        raise TrainingError("A head pools each sample, so y needs the same number of values for each.")
    features, y, weights = map(np.concatenate, zip(*found, strict=True))
    return features, y, weights


def _fit_linear(x: Tensor, y: Tensor, weights: Tensor, link: str | None, rng: np.random.Generator) -> Tensor:
    """Under the penalty that does best in cross-validation. The last column of `x` is ones."""
    zeros = np.zeros((x.shape[1], y.shape[1]))
    if len(x) < _FEWEST_TO_VALIDATE:
        return _minimized(x, y, weights, link, _USUAL_STRENGTH, zeros)
    folds = rng.permutation(len(x)) % _FOLDS
    tables, best, least = [zeros] * _FOLDS, _STRENGTHS[0], np.inf
    for strength in _STRENGTHS:
        loss, trials = 0.0, []
        for fold, start in enumerate(tables):
            out = folds == fold
            trials.append(_minimized(x[~out], y[~out], weights[~out], link, strength, start))
            loss += weights[out] @ _losses(x[out] @ trials[-1], y[out], link)[0]
        if not loss < least:
            break
        tables, best, least = trials, strength, loss
    return _minimized(x, y, weights, link, best, np.mean(tables, axis=0))


def _minimized(x: Tensor, y: Tensor, weights: Tensor, link: str | None, strength: float, start: Tensor) -> Tensor:
    from scipy.optimize import minimize

    penalties = np.full((len(start), 1), strength)
    # Nearly free, but the bias of a class with no sample stays finite.
    penalties[-1] = 1e-3

    def objective(flat: Tensor) -> tuple[float, Tensor]:
        table = flat.reshape(start.shape)
        losses, means = _losses(x @ table, y, link)
        gradient = x.T @ ((means - y) * weights[:, None]) + penalties * table
        return (weights @ losses + (penalties * table**2).sum() / 2) / len(x), gradient.ravel() / len(x)

    found = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": _MOST_ITERATIONS})
    return found.x.reshape(start.shape)


def _losses(z: Tensor, y: Tensor, link: str | None) -> tuple[Tensor, Tensor]:
    """The loss of each row, and the predicted means. With each of these links, the gradient is `means - y`."""
    from scipy.special import expit, log_softmax

    if link == "Softmax":
        logs = log_softmax(z, axis=1)
        return -(y * logs).sum(axis=1), np.exp(logs)
    if link == "Sigmoid":
        return (np.logaddexp(0, z) - y * z).sum(axis=1), expit(z)
    if link == "Exp":
        # A line search may try scores that would overflow.
        means = np.exp(np.minimum(z, 50))
        return (means - y * z).sum(axis=1), means
    return ((z - y) ** 2).sum(axis=1) / 2, z
