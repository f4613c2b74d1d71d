"""Softmax and LogSoftmax."""

from onnxloom.composites.values import Var
from onnxloom.gradients.registry import rule


@rule("Softmax")
def softmax(g: Var, y: Var, x: Var, *, axis: int) -> Var:
    return y * (g - (g * y).sum([axis], keep=True))


@rule("LogSoftmax")
def log_softmax(g: Var, y: Var, x: Var, *, axis: int) -> Var:
    return g - y.op("Exp") * g.sum([axis], keep=True)
