"""LinearRegressor and LinearClassifier."""

from dataclasses import dataclass

import numpy as np

from onnxloom.graph.model import ML, Node
from onnxloom.kernels.ml.scores import ScoreHead, read_transform
from onnxloom.kernels.registry import Kernel, kernel_factory
from onnxloom.opset.ml_attributes import FLOAT32, as_rows, read_keys, read_list, score_dtype, working_dtype
from onnxloom.opset.schemas import attribute_value
from onnxloom.values import Tensor


@dataclass(frozen=True, eq=False)
class LinearTable:
    """`coefficients` is [targets, features]. `intercepts` may be empty."""

    coefficients: Tensor
    intercepts: Tensor
    head: ScoreHead


def decode_linear(node: Node) -> LinearTable:
    coefficients, intercepts = read_list(node, "coefficients", FLOAT32), read_list(node, "intercepts", FLOAT32)
    if node.op_type == "LinearRegressor":
        targets, head = attribute_value(node, "targets"), ScoreHead(read_transform(node))
    else:
        labels = read_keys(node, "classlabels_strings", "classlabels_ints")
        one_margin = labels.size == 2 and intercepts.size == 1
        targets = 1 if one_margin else labels.size
        head = ScoreHead(read_transform(node), labels=labels, pair_total=0.0 if one_margin else None)
    if intercepts.size not in (0, targets):
        raise ValueError(f"it has {intercepts.size} intercepts for {targets} targets")
    return LinearTable(in_rows("coefficients", coefficients, targets, "targets"), intercepts, head)


def in_rows(name: str, values: Tensor, count: int, noun: str) -> Tensor:
    """The flat list `values` as `count` rows."""
    if count < 1 or not values.size or values.size % count:
        raise ValueError(f"the {values.size} entries of {name} do not divide among {count} {noun}")
    return values.reshape(count, -1)


@kernel_factory("LinearRegressor", "LinearClassifier", domain=ML)
def linear_model(*, node: Node) -> Kernel:
    table = decode_linear(node)
    weights = np.ascontiguousarray(table.coefficients.T)

    def run(x: Tensor) -> tuple[Tensor, ...]:
        raw = as_rows(x, len(weights)).astype(working_dtype(node, x.dtype), copy=False) @ weights
        if table.intercepts.size:
            raw += table.intercepts
        return table.head.finish(raw, score_dtype(node))

    return run
