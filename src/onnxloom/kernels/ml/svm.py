"""SVMRegressor and SVMClassifier."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.coupling import couple_pairs
from onnxloom.kernels.ml.distances import distances
from onnxloom.kernels.ml.linear import in_rows
from onnxloom.kernels.ml.scores import ScoreHead, logistic, read_transform
from onnxloom.kernels.registry import Kernel, kernel_factory
from onnxloom.limits import check_tensor_size
from onnxloom.opset.ml_attributes import (
    FLOAT64,
    INT64,
    as_rows,
    check_lengths,
    read_choice,
    read_keys,
    read_list,
    score_dtype,
)
from onnxloom.opset.schemas import attribute_value
from onnxloom.values import DType, Tensor

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
_BLOCK_ENTRIES = 1 << 18


@dataclass(frozen=True, eq=False)
class SvmTable:
    """Decision values are `similarity(x, vectors) @ weights + rho`. A linear model has no vectors: `x @ weights + rho`.

    `coefficients` is flat, as stored. `class_sizes` counts the vectors of each class in a one-against-one classifier,
    which has a decision value for each pair of classes, and is empty in other models.
    """

    kernel: str
    gamma: float
    coef0: float
    degree: float
    vectors: Tensor | None
    coefficients: Tensor
    n_decisions: int
    rho: Tensor
    class_sizes: Tensor
    prob_a: Tensor
    prob_b: Tensor
    one_class: bool
    head: ScoreHead

    @property
    def width(self) -> int:
        return self.coefficients.size // self.n_decisions if self.vectors is None else self.vectors.shape[1]

    @property
    def n_scores(self) -> int:
        if self.prob_a.size:
            return self.class_sizes.size
        return self.n_decisions if self.head.pair_total is None else 2

    @cached_property
    def pairs(self) -> tuple[Tensor, ...]:
        """The two classes of each decision. A positive value is a vote for the first."""
        return np.triu_indices(self.class_sizes.size, 1)

    @cached_property
    def weight_positions(self) -> Tensor:
        """Where each weight stands in `coefficients`. The position past the end stands for zero."""
        if not self.class_sizes.size:
            return np.arange(self.coefficients.size).reshape(self.n_decisions, -1).T
        count = int(self.class_sizes.sum())
        check_tensor_size((count, self.n_decisions), INT64)
        owner = np.repeat(np.arange(self.class_sizes.size), self.class_sizes)[:, None]
        first, second = self.pairs
        # A vector has a coefficient against each other class, in the order of the classes.
        stored = np.where(owner == first, second - 1, first) * count + np.arange(count)[:, None]
        return np.where((owner == first) | (owner == second), stored, self.coefficients.size)

    @cached_property
    def weights(self) -> Tensor:
        return np.ascontiguousarray(np.append(self.coefficients, 0)[self.weight_positions])

    @cached_property
    def ballots(self) -> tuple[Tensor, Tensor]:
        """The votes of each class are `(decisions > 0) @ ballots[0] + ballots[1]`."""
        first, second = (np.eye(self.class_sizes.size, dtype=np.float32)[side] for side in self.pairs)
        return first - second, second.sum(axis=0)


def decode_svm(node: Node) -> SvmTable:
    names = ("coefficients", "support_vectors", "rho", "prob_a", "prob_b", "kernel_params")
    coefficients, vectors, rho, prob_a, prob_b, parameters = (read_list(node, name, FLOAT64) for name in names)
    if parameters.size not in (0, 3):
        raise ValueError(f"kernel_params has {parameters.size} entries, and must hold gamma, coef0 and degree")
    gamma, coef0, degree = parameters.tolist() or (0.0, 0.0, 0.0)
    sizes, labels = read_list(node, "vectors_per_class", INT64), None
    if sizes.size and not 0 <= sizes.min() <= sizes.max() <= vectors.size:
        raise ValueError("vectors_per_class holds a count that is negative, or exceeds the support vectors")
    sizes = sizes if sizes.any() else sizes[:0]
    count, n_decisions, per_vector = attribute_value(node, "n_supports", int(sizes.sum())), 1, 1
    if node.op_type == "SVMClassifier":
        labels = read_keys(node, "classlabels_strings", "classlabels_ints")
        n_decisions = labels.size
        if count:
            check_lengths(classlabels=labels, vectors_per_class=sizes)
            n_decisions, per_vector = labels.size * (labels.size - 1) // 2, labels.size - 1
    if not count:
        in_rows("coefficients", coefficients, n_decisions, "classes")
    elif coefficients.size != count * per_vector or not n_decisions:
        raise ValueError(f"it has {coefficients.size} coefficients, and needs {per_vector} for each of {count} vectors")
    if rho.size != n_decisions and (count or rho.size != 1):
        raise ValueError(f"rho has {rho.size} entries for {n_decisions} decision values")
    if not count:
        prob_a = prob_b = prob_a[:0]
    elif prob_a.size or prob_b.size:
        check_lengths(rho=rho, prob_a=prob_a, prob_b=prob_b)
    one_margin = sizes.size == 2 and not prob_a.size
    return SvmTable(
        kernel=read_choice(node, "kernel_type", _KERNELS),
        gamma=gamma,
        coef0=coef0,
        degree=degree,
        vectors=in_rows("support_vectors", vectors, count, "support vectors") if count else None,
        coefficients=coefficients,
        n_decisions=n_decisions,
        rho=rho,
        class_sizes=sizes,
        prob_a=prob_a,
        prob_b=prob_b,
        one_class=bool(attribute_value(node, "one_class")),
        head=ScoreHead(read_transform(node), labels=labels, pair_total=0.0 if one_margin else None),
    )


@kernel_factory("SVMRegressor", "SVMClassifier", domain=ML)
def support_vector_machine(*, node: Node) -> Kernel:
    table, dtype = decode_svm(node), score_dtype(node)
    step = max(1, _BLOCK_ENTRIES // len(table.weights))

    def run(x: Tensor) -> tuple[Tensor, ...]:
        x = as_rows(x, table.width)
        decisions = np.empty((len(x), table.n_decisions))
        for start in range(0, len(x), step):
            block = x[start : start + step].astype(FLOAT64)
            decisions[start : start + step] = _similarities(table, block) @ table.weights + table.rho
        return _finish(table, decisions, dtype)

    return run


def _similarities(table: SvmTable, x: Tensor) -> Tensor:
    if table.vectors is None:
        return x
    if table.kernel == "RBF":
        return np.exp(-table.gamma * distances(x, table.vectors, "sqeuclidean"))
    products = x @ table.vectors.T
    if table.kernel == "LINEAR":
        return products
    shifted = table.gamma * products + table.coef0
    return np.tanh(shifted) if table.kernel == "SIGMOID" else shifted**table.degree


def _finish(table: SvmTable, decisions: Tensor, dtype: DType) -> tuple[Tensor, ...]:
    if not table.class_sizes.size:
        return table.head.finish(np.where(decisions > 0, 1, -1) if table.one_class else decisions, dtype)
    # The label follows the votes, as libsvm's does, even where the probabilities favour another class.
    votes = (decisions > 0) @ table.ballots[0] + table.ballots[1]
    if table.prob_a.size:
        decisions = couple_pairs(logistic(-(decisions * table.prob_a + table.prob_b)), classes=table.class_sizes.size)
    return table.head.finish(decisions, dtype, ranking=votes)
