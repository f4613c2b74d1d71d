"""Softmax and LogSoftmax."""

from onnxloom.composites.values import Var, where
from onnxloom.gradients.registry import rule


@rule("Softmax")
def softmax(g: Var, y: Var, x: Var, *, axis: int) -> Var:
    # PyTorch's attention guards a row that is all masked, as under left padding: its NaNs become zeros.
    if any(node.is_op("IsNaN") and node.inputs[0] == y.name for node in y.tape.nodes):
        y = where(y.op("IsNaN"), 0, y)
    return y * (g - (g * y).sum([axis], keep=True))


@rule("LogSoftmax")
def log_softmax(g: Var, y: Var, x: Var, *, axis: int) -> Var:
    return g - y.op("Exp") * g.sum([axis], keep=True)
