"""Takes the scalers in front of a forest into its thresholds, where they round nothing."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxloom.converting.estimator import as_matrix, call, parts_within
from onnxloom.converting.trees.forest import Forest
from onnxloom.converting.trees.libraries import is_a
from onnxloom.converting.trees.thresholds import before_scaling
from onnxloom.graph.model import ML, Graph
from onnxloom.values import DType, Tensor
from onnxloom.verification.seams import unlike
from onnxloom.verification.trial import Trial, spread

_SCALERS = ("StandardScaler", "RobustScaler", "MinMaxScaler", "MaxAbsScaler")


class Folded(NamedTuple):
    """The forest reads the values `parts`, side by side. `columns` are those that were scaled."""

    forest: Forest
    parts: list[str]
    columns: list[int]


def fold_scalers(trial: Trial, forest: Forest, features: str) -> Folded:
    graph, sample = trial.export.graph, replace(trial, data=trial.data.take(spread(len(trial.data))))
    inner = (part for step in trial.steps[:-1] for part in parts_within(step.estimator))
    scalers = [part for part in inner if is_a(part, "sklearn", *_SCALERS) and not getattr(part, "clip", False)]
    if not scalers:
        return Folded(forest, [features], [])
    # The members of a set are values after the scaling.
    in_sets = {int(tree.feature[node]) for tree in forest.trees for node in tree.sets}
    own, parts, folded, start = as_matrix(sample.stages[-1]), [], list[int](), 0
    for name in _side_by_side(graph, features):
        scaled, chosen = trial.export.run([name], sample.data)[name], name
        columns = range(start, start := start + scaled.shape[1])
        for source in _sources(graph, name) if in_sets.isdisjoint(columns) else ():
            raw = trial.export.run([source], sample.data)[source]
            fitting = (
                s for s in scalers if raw.dtype == scaled.dtype and raw.shape[1] == s.n_features_in_ == len(columns)
            )
            scaler = next((s for s in fitting if unlike(scaled, _scaled(s, False, raw)).mean() < 0.01), None)
            if scaler is not None:
                seen = own[:, columns].astype(np.float64)
                narrow = np.array_equal(seen.astype(np.float32), seen, equal_nan=True)
                forest = _unscaled(forest, columns, scaler, np.dtype(np.float32 if narrow else np.float64))
                chosen, folded = source, [*folded, *columns]
                break
        parts.append(chosen)
    return Folded(forest, parts if folded else [features], folded)


def _side_by_side(graph: Graph, name: str) -> list[str]:
    node = graph.producers.get(name)
    if node is not None and node.is_op("Concat") and node.attributes["axis"].value in (1, -1):
        return [part for joined in node.inputs for part in _side_by_side(graph, joined)]
    through = node is not None and node.is_op("Identity")
    return _side_by_side(graph, node.inputs[0]) if node is not None and through else [name]


def _sources(graph: Graph, name: str) -> Iterator[str]:
    """The values from which `name` comes by arithmetic with constants, nearest first."""
    while (node := graph.producers.get(name)) is not None and graph.initializers.keys() >= set(node.inputs[1:]):
        if not (node.is_op("Scaler", domain=ML) or node.is_op("Add", "Sub", "Mul", "Div", "Cast", "Identity")):
            return
        yield (name := node.inputs[0])


def _scaled(scaler: Any, rounds: bool, matrix: Tensor) -> Tensor:
    scaled = as_matrix(call(scaler, "transform", matrix.copy()))
    return scaled.astype(np.float32) if rounds else scaled


def _unscaled(forest: Forest, columns: range, scaler: Any, dtype: DType) -> Forest:
    features = np.concatenate([np.where(tree.left >= 0, tree.feature, -1) for tree in forest.trees])
    thresholds = np.concatenate([tree.threshold for tree in forest.trees])
    distinct = [np.unique(thresholds[features == column], return_inverse=True) for column in columns]
    padded = np.zeros((max(1, *(len(values) for values, _ in distinct)), len(columns)))
    for number, (values, _) in enumerate(distinct):
        padded[: len(values), number] = values
    raw = before_scaling(partial(_scaled, scaler, forest.rounds), padded, dtype)
    for number, (_, places) in enumerate(distinct):
        thresholds[features == columns[number]] = raw[places, number]
    if forest.blank is not None:
        scale = partial(_scaled, scaler, forest.rounds)
        below = before_scaling(scale, np.full((1, len(columns)), forest.blank), dtype)
        blanks = np.where(scale(below.astype(dtype)) == forest.blank, below.astype(np.float32), np.nan)[0].tolist()
        forest = replace(forest, other_blanks={**forest.other_blanks, **dict(zip(columns, blanks, strict=True))})
    split = np.split(thresholds, np.cumsum([len(tree.left) for tree in forest.trees])[:-1])
    return replace(forest, trees=[replace(t, threshold=part) for t, part in zip(forest.trees, split, strict=True)])
