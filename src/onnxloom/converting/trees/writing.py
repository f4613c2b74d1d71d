"""A forest's scores, from the matrix that it reads. Its thresholds must already suit that matrix's type."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from onnxloom.converting.arithmetic import log1p, truncated
from onnxloom.converting.trees.forest import Forest, Link
from onnxloom.converting.trees.nodes import tree_node
from onnxloom.converting.writer import FLOAT32, FLOAT64, Matrix, elementwise, side_by_side, where
from onnxloom.values import STRING, Tensor

_LINKS: dict[Link, Callable[[Matrix], Matrix]] = {
    "identity": lambda x: x,
    "logistic": lambda x: x.op("Sigmoid"),
    "softmax": lambda x: x.op("Softmax", axis=1),
    "exp": lambda x: x.op("Exp"),
    "signed_square": lambda x: x * abs(x),
    "softplus": lambda x: log1p(x.op("Exp")),
    "step": lambda x: (x > 0).astype(x.dtype),
    "mean_and_variance": lambda x: side_by_side([x.take([0]), (x.take([1]) * 2).op("Exp")]),
}
_FLOAT32_BITS = 24
_TREES_PER_NODE = 32
_PURE_LEAVES = 0.9


def forest_scores(x: Matrix, forest: Forest, needs_digits: bool = False) -> Matrix:
    """In float32, as ONNX's trees give them, or with `needs_digits` to the library's last digit."""
    if forest.slopes:
        return _LINKS[forest.link](_linear_sums(x, forest))
    if needs_digits and forest.adds_in_float32 and forest.trees[0].values.shape[1] == 1:
        return _float32_link(_running_sums(x, forest), forest.link)
    return _LINKS[forest.link]((_precise_sums if needs_digits else _sums)(x, forest))


def linked(sums: Matrix, link: Link) -> Matrix:
    return _LINKS[link](sums)


def fits_classifier(forest: Forest, classes: int) -> bool:
    """Whether one TreeEnsembleClassifier gives its labels and probabilities."""
    is_plain = forest.link in ("identity", "logistic", "softmax") and not forest.slopes
    return is_plain and (len(forest.base) == classes or (len(forest.base), classes) == (1, 2))


def forest_classes(x: Matrix, forest: Forest, classes: Tensor) -> tuple[Matrix, Matrix]:
    """The labels, which are a vector, and the probabilities."""
    writer, features = x.writer, _whole_codes(x, forest)
    labels = {"classlabels_strings" if classes.dtype == STRING else "classlabels_int64s": classes.tolist()}
    outputs = writer.fresh("label"), writer.fresh("probabilities")
    writer.nodes.append(tree_node(forest, features.name, outputs, labels, x.dtype == FLOAT64))
    return Matrix(writer, outputs[0], classes.dtype, 1), Matrix(writer, outputs[1], FLOAT32, len(classes))


def counts_votes(forest: Forest) -> bool:
    """Whether nearly all of its leaves are of one class, so that two classes often tie exactly."""
    if forest.link != "identity" or len(forest.trees) == 1:
        return False
    votes = np.vstack([tree.values[tree.left < 0] for tree in forest.trees]) * len(forest.trees)
    return bool(np.isclose(votes, votes.round()).all(1).mean() > _PURE_LEAVES)


def most_voted(probabilities: Matrix, forest: Forest) -> Matrix:
    """The first of the classes that tie. A runtime that adds in float32 parts them by half a step for each tree."""
    count = len(forest.trees)
    best = probabilities.op("ReduceMax", probabilities.writer.constant([1], np.int64), width=1)
    return elementwise("Min", probabilities, best - min(count * 2.0**-_FLOAT32_BITS, 0.5 / count)).argmax()


def _whole_codes(x: Matrix, forest: Forest) -> Matrix:
    """A booster drops the fraction of a category's code. XGBoost first takes any negative one for unknown."""
    if not forest.codes:
        return x
    is_code = Matrix(x.writer, x.writer.constant(np.isin(np.arange(x.width), list(forest.codes))), np.dtype(bool), 1)
    return where(is_code, x.op("Floor") if forest.rounds else truncated(x), x)


def _sums(x: Matrix, forest: Forest) -> Matrix:
    writer, features = x.writer, _whole_codes(x, forest)
    writer.nodes.append(tree_node(forest, features.name, [output := writer.fresh("sums")], {}, x.dtype == FLOAT64))
    return Matrix(writer, output, FLOAT32, len(forest.base))


def _precise_sums(x: Matrix, forest: Forest) -> Matrix:
    """Each leaf is two: a multiple of a step so coarse that float32 adds those up exactly, and the small rest."""
    bound = sum(np.abs(tree.values[tree.left < 0]).max() for tree in forest.trees)
    step = 2.0 ** (np.frexp(bound)[1] + 1 - _FLOAT32_BITS)

    def halves(values: Tensor) -> Tensor:
        coarse = np.round(values / step) * step
        return np.stack([coarse, values - coarse], axis=2).reshape(len(values), -1)

    trees, count = [replace(tree, values=halves(tree.values)) for tree in forest.trees], 2 * len(forest.base)
    firsts = [2 * first for first in forest.first_targets]
    both = _sums(x, replace(forest, trees=trees, first_targets=firsts, base=np.zeros(count))).astype(FLOAT64)
    return (both.take(range(0, count, 2)) + both.take(range(1, count, 2)) + forest.base).inexact()


def _running_sums(x: Matrix, forest: Forest) -> Matrix:
    """Each tree is a target of its own, and they are added one by one, so that the sums round as XGBoost's do."""
    totals: list[Any] = forest.base.tolist()
    for start in range(0, len(forest.trees), _TREES_PER_NODE):
        trees = forest.trees[start : start + _TREES_PER_NODE]
        leaves = _sums(x, replace(forest, trees=trees, first_targets=[*range(len(trees))], base=np.zeros(len(trees))))
        for number, target in enumerate(forest.first_targets[start : start + len(trees)]):
            totals[target] = leaves.take([number]) + totals[target]
    return side_by_side(totals)


def _float32_link(sums: Matrix, link: Link) -> Matrix:
    """C's float32 exponential is all but always the rounded float64 one, which a runtime's own is not."""

    def exp(x: Matrix) -> Matrix:
        return x.astype(FLOAT64).op("Exp").astype(FLOAT32)

    if link == "logistic":
        return elementwise("Div", 1, exp(-sums) + 1)
    if link == "softmax":
        shares = exp(sums - sums.op("ReduceMax", sums.writer.constant([1], np.int64), width=1))
        return shares / shares.astype(FLOAT64).row_sums().astype(FLOAT32)
    return exp(sums) if link == "exp" else _LINKS[link](sums)


def _linear_sums(x: Matrix, forest: Forest) -> Matrix:
    """A sum of linear leaves is one linear model, whose intercept and slopes the trees add up."""
    sums, size = _precise_sums(x, forest), 1 + len(forest.slopes)
    features, results = x.take(forest.slopes).astype(FLOAT64), []
    for first in range(0, sums.width, size):
        slopes = sums.take(range(first + 1, first + size))
        # A feature that no leaf of the row uses may be missing.
        terms = where(abs(slopes) > 0, slopes * features, 0)
        results.append(sums.take([first]) + terms @ np.ones((size - 1, 1)))
    return side_by_side(results)
