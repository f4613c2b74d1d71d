"""Puts the estimator's own trees in the place of the file's."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import scipy.sparse

from onnxloom.converting.arithmetic import looked_up
from onnxloom.converting.estimator import parts_within
from onnxloom.converting.trees.forest import Forest, UnreadableError
from onnxloom.converting.trees.libraries import read_forest
from onnxloom.converting.trees.nodes import tree_node
from onnxloom.converting.trees.thresholds import float32_thresholds
from onnxloom.converting.trees.writing import fits_classifier, forest_classes, forest_scores
from onnxloom.converting.writer import FLOAT32, FLOAT64, INT64, Matrix, Writer, side_by_side
from onnxloom.graph.builder import make_node
from onnxloom.graph.element_types import code_of
from onnxloom.graph.load import Reader
from onnxloom.graph.model import ML, Graph, Node
from onnxloom.values import STRING, Tensor
from onnxloom.verification.mending.scalers import Folded, fold_scalers
from onnxloom.verification.mending.splicing import OPSET, mended_with
from onnxloom.verification.trial import Trial

_OPSET_OF_DOUBLES = 3


def equality_count(graph: Graph) -> int:
    return sum(list(node.attributes["nodes_modes"].value).count("BRANCH_EQ") for node in _tree_nodes(graph))


class ForestMender:
    """Each method raises UnreadableError if the trees cannot be rewritten."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._nodes = trial, _tree_nodes(trial.export.graph)
        self._row = replace(trial, data=trial.data.take(np.arange(1)))

    @cached_property
    def forest(self) -> Forest | None:
        """The last step, if it is a forest."""
        return read_forest(self._trial.steps[-1].estimator, self._is_sparse)

    @cached_property
    def _is_sparse(self) -> bool:
        return scipy.sparse.issparse(self._row.stages[-1])

    @cached_property
    def _is_float32(self) -> bool:
        return self._trial.data.is_float32()

    def mended(self) -> onnx.ModelProto | None:
        """None if the estimator has no trees."""
        if self.forest and not self._trial.pairing.more_scores:
            return self.rewritten(self.forest, fold=True)
        return self._members_rewritten()

    def rewritten(self, forest: Forest, fold: bool) -> onnx.ModelProto:
        """The model with all from the trees to the outputs written anew. `fold` takes in the scalers as well."""
        pairing, graph = self._trial.pairing, self._trial.export.graph
        narrows = self._trial.export.narrows(pairing.outputs[0])
        old = next((node for node in reversed(self._nodes) if node.inputs[0] in narrows), None)
        if old is None or pairing.scores is None:
            raise UnreadableError("the file has no TreeEnsembleClassifier or TreeEnsembleRegressor in their place")
        if pairing.method not in ("predict", "predict_proba"):
            raise UnreadableError(f"the file gives the scores of {pairing.method}")
        writer, features, double = Writer("mended_", graph.local_names), old.inputs[0], self._reads_doubles(old)
        forest, parts, scaled = fold_scalers(self._trial, forest, features) if fold else Folded(forest, [features], [])
        forest = self._with_thresholds(forest, double, scaled)
        forest = forest.with_whole([n for n, column in enumerate(self._trial.data.columns) if column.categories])
        features = writer.node("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
        x = Matrix(writer, features, FLOAT64 if double else FLOAT32, np.shape(self._row.stages[-1])[1])
        label, scores = _answers(x, forest, _labels(old))
        added = list(map(_reader(old, double).node, writer.nodes))
        dtypes = {name: value.dtype for name, value in self._row.export.run(pairing.outputs, self._row.data).items()}
        added.append(_copy(scores.name, _before_zipmap(graph, pairing.scores), dtypes[pairing.scores]))
        if label and pairing.label:
            added.append(_copy(label.name, pairing.label, dtypes[pairing.label]))
        return mended_with(self._trial.export.model, added, writer.constants)

    def _members_rewritten(self) -> onnx.ModelProto | None:
        """The forests inside a vote, a stack or a calibration. Each is known by the splits of its node."""
        found = (read_forest(part, self._is_sparse) for part in parts_within(self._trial.steps[-1].estimator))
        if not (forests := [forest for forest in found if forest]):
            return None
        added = []
        splits = [_splits_of(forest) for forest in forests]
        for old in self._nodes:
            forest = next((f for f, own in zip(forests, splits, strict=True) if _has_splits(old, *own)), None)
            if forest is not None:
                raw = "post_transform" not in old.attributes or old.attributes["post_transform"].value == "NONE"
                double = self._reads_doubles(old)
                forest = self._with_thresholds(replace(forest, link="identity") if raw else forest, double)
                written = tree_node(forest, old.inputs[0], old.outputs, _labels(old), double)
                added.append(_reader(old, double).node(written))
        if not added:
            raise UnreadableError("no node of the file has the splits of one of its forests")
        return mended_with(self._trial.export.model, added)

    def _reads_doubles(self, old: Node) -> bool:
        return bool(self._row.export.run([old.inputs[0]], self._row.data)[old.inputs[0]].dtype == np.float64)

    def _with_thresholds(self, forest: Forest, double: bool, scaled: Collection[int] = ()) -> Forest:
        def thresholds(exact: Tensor, columns: Tensor) -> Tensor:
            # A library that rounds its input sees float32 whatever the table holds, unless a scaler came between.
            rounded = forest.rounds & ~np.isin(columns, list(scaled))
            below = float32_thresholds(exact, True)
            if double:
                return np.where(rounded, (below.astype(np.float64) + np.nextafter(below, np.float32("inf"))) / 2, exact)
            if self._is_float32:
                return below
            return np.where(rounded, below, float32_thresholds(exact, False, forest.ties_go_left))

        trees = [replace(tree, threshold=thresholds(tree.threshold, tree.feature)) for tree in forest.trees]
        return replace(forest, trees=trees)


def _reader(old: Node, double: bool) -> Reader:
    return Reader({"": OPSET, ML: _OPSET_OF_DOUBLES if double else old.version})


def _answers(x: Matrix, forest: Forest, labels: dict[str, Any]) -> tuple[Matrix | None, Matrix]:
    """The label, if the old node had `labels`, and the scores."""
    if not labels:
        return None, forest_scores(x, forest)
    classes = np.array(next(iter(labels.values())), STRING if "classlabels_strings" in labels else INT64)
    if fits_classifier(forest, len(classes)):
        return forest_classes(x, forest, classes)
    scores = forest_scores(x, forest)
    scores = side_by_side([1 - scores, scores]) if scores.width == 1 else scores
    return looked_up(classes, scores.op("ArgMax", dtype=INT64, axis=1, keepdims=0)), scores


def _tree_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.is_op("TreeEnsembleClassifier", "TreeEnsembleRegressor", domain=ML)]


def _labels(node: Node) -> dict[str, Any]:
    return {name: list(value.plain) for name, value in node.attributes.items() if name.startswith("classlabels")}


def _before_zipmap(graph: Graph, name: str) -> str:
    source = name
    while (node := graph.producers.get(source)) is not None and node.is_op("Identity"):
        source = node.inputs[0]
    return node.inputs[0] if node is not None and node.is_op("ZipMap", domain=ML) else name


def _copy(source: str, target: str, dtype: Any) -> Node:
    if dtype == STRING:
        return make_node("Identity", [source], [target], OPSET)
    return make_node("Cast", [source], [target], OPSET, to=code_of(dtype))


def _splits_of(forest: Forest) -> tuple[Tensor, Tensor]:
    branches = np.concatenate([tree.left >= 0 for tree in forest.trees])
    features = np.concatenate([tree.feature for tree in forest.trees])[branches]
    return np.sort(features), np.sort(np.concatenate([tree.threshold for tree in forest.trees])[branches])


def _has_splits(node: Node, features: Tensor, thresholds: Tensor) -> bool:
    values = node.attributes.get("nodes_values") or node.attributes["nodes_values_as_tensor"]
    branches = np.array(node.attributes["nodes_modes"].value) != "LEAF"
    if not np.array_equal(np.sort(node.attributes["nodes_featureids"].value[branches]), features):
        return False
    limit = np.finfo(np.float32).max
    return np.allclose(np.sort(values.value[branches]).clip(-limit, limit), thresholds.clip(-limit, limit), 1e-6, 1e-30)
