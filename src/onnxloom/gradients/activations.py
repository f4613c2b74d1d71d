"""Activation functions."""

import math

from onnxloom.composites.values import Var, where
from onnxloom.gradients.broadcasting import unbroadcast
from onnxloom.gradients.registry import Gradients, rule


@rule("Relu")
def relu(g: Var, y: Var, x: Var) -> Var:
    return where(y > 0, g, 0)


@rule("LeakyRelu")
def leaky_relu(g: Var, y: Var, x: Var, *, alpha: float) -> Var:
    return where(x > 0, g, g * alpha)


@rule("PRelu")
def prelu(g: Var, y: Var, x: Var, slope: Var) -> Gradients:
    positive = x > 0
    return where(positive, g, g * slope), unbroadcast(where(positive, 0, g * x), slope)


@rule("ThresholdedRelu")
def thresholded_relu(g: Var, y: Var, x: Var, *, alpha: float) -> Var:
    return where(x > alpha, g, 0)


@rule("Elu", "Selu")
def elu(g: Var, y: Var, x: Var, *, alpha: float, gamma: float = 1.0) -> Var:
    return g * where(x > 0, gamma, y + alpha * gamma)


@rule("Celu")
def celu(g: Var, y: Var, x: Var, *, alpha: float) -> Var:
    return where(x > 0, g, g * (y / alpha + 1))


@rule("Shrink")
def shrink(g: Var, y: Var, x: Var, *, lambd: float) -> Var:
    return where(x.op("Abs") > lambd, g, 0)


@rule("Sigmoid")
def sigmoid(g: Var, y: Var, x: Var) -> Var:
    return g * y * (1 - y)


@rule("HardSigmoid")
def hard_sigmoid(g: Var, y: Var, x: Var, *, alpha: float) -> Var:
    return where(y * (1 - y) > 0, g * alpha, 0)


@rule("HardSwish")
def hard_swish(g: Var, y: Var, x: Var) -> Var:
    return where(x > -3, where(x < 3, g * (x / 3 + 0.5), g), 0)


@rule("Softplus")
def softplus(g: Var, y: Var, x: Var) -> Var:
    return g * x.op("Sigmoid")


@rule("Softsign")
def softsign(g: Var, y: Var, x: Var) -> Var:
    denominator = x.op("Abs") + 1
    return g / denominator / denominator


@rule("Swish")
def swish(g: Var, y: Var, x: Var, *, alpha: float) -> Var:
    gate = (x * alpha).op("Sigmoid")
    return g * (gate + y * (1 - gate) * alpha)


@rule("Mish")
def mish(g: Var, y: Var, x: Var) -> Var:
    gate = x.op("Softplus").op("Tanh")
    return g * (gate + x * (1 - gate * gate) * x.op("Sigmoid"))


@rule("Gelu")
def gelu(g: Var, y: Var, x: Var, *, approximate: str = "none") -> Var:
    if approximate == "tanh":
        scale, cubic = math.sqrt(2 / math.pi), x * x * 0.044715
        gate = (x * (cubic + 1) * scale).op("Tanh")
        return g * (gate + 1 + x * (1 - gate * gate) * (cubic * 3 + 1) * scale) * 0.5
    density = (x * x * -0.5).op("Exp") * (1 / math.sqrt(2 * math.pi))
    return g * (((x * math.sqrt(0.5)).op("Erf") + 1) * 0.5 + x * density)
