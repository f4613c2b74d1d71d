"""Softmax and LogSoftmax."""

import numpy as np

from onnxloom.composites.values import Var, where
from onnxloom.gradients.registry import rule


@rule("Softmax")
def softmax(g: Var, y: Var, x: Var, *, axis: int) -> Var:
    y = _without_dropped_rows(y, g, y, x, axis)
    return y * (g - (g * y).sum([axis], keep=True))


@rule("LogSoftmax")
def log_softmax(g: Var, y: Var, x: Var, *, axis: int) -> Var:
    return g - _without_dropped_rows(y.op("Exp"), g, y, x, axis) * g.sum([axis], keep=True)


def _without_dropped_rows(shares: Var, g: Var, y: Var, x: Var, axis: int) -> Var:
    """A row that is all masked, as under left padding, is NaN. If the graph drops it, so does the gradient.

    It has been dropped if its gradient is zero, whichever nodes did that. Any other NaN stays.
    """
    nodes = y.tape.nodes
    # A product that reads the result passes every NaN on.
    if any(node.is_op("MatMul") and y.name in node.inputs for node in nodes) or _is_unmasked(x):
        return shares
    count = len(nodes)
    is_masked = x.reduce("ReduceMax", [axis], keep=True).equals(-np.inf)
    # It is found in the forward pass, so that the scores need not be kept for the backward one.
    after = next(position for position, node in enumerate(nodes) if y.name in node.outputs) + 1
    nodes[after:] = [*nodes[count:], *nodes[after:count]]
    return where(is_masked.op("And", g.equals(0)), 0, shares)


def _is_unmasked(x: Var) -> bool:
    """Whether `x` comes straight from a layer, as a classifier's scores do."""
    node = next((node for node in reversed(x.tape.nodes) if x.name in node.outputs), None)
    if node is None:
        return False
    inputs = x.tape.vars(filter(None, node.inputs))
    if node.is_op("Cast", "Identity", "Reshape"):
        return _is_unmasked(inputs[0])
    if node.is_op("Add"):
        return any(_is_bias(bias) and _is_unmasked(product) for bias, product in (inputs, inputs[::-1]))
    return node.is_op("Relu", "Tanh") or (node.is_op("MatMul", "Gemm") and all(map(_is_bias, inputs[2:])))


def _is_bias(x: Var) -> bool:
    """One row of weights, which serves all samples."""
    shape = x.known_shape
    return shape is not None and shape[:-1] in ((), (1,))
