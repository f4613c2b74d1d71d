"""Activation functions. Each is written for one element, with the operator's attributes."""

import functools
import math
from collections.abc import Callable
from typing import Any

from onnxloom.compiler.formulas import Expr
from onnxloom.compiler.lowering.casts import converted
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import along, expect, expect_kind, expect_shape, lowering, pointwise
from onnxloom.compiler.lowering.special import erf

Activation = Callable[..., Expr]


def _activation(op_type: str, since: int = 1, kinds: str = "f") -> Callable[[Activation], Activation]:
    def register(function: Activation) -> Activation:
        # The wrapper takes the function's signature, which tells the attributes that it wants.
        @functools.wraps(function)
        def rule(x: Operand, *others: Operand | None, **attributes: Any) -> Operand:
            expect_kind(x, kinds)
            result = pointwise(functools.partial(function, **attributes), x, *filter(None, others))
            expect_shape(result, x.shape, "second input")
            return result

        lowering(op_type, since=since)(rule)
        return function

    return register


@_activation("Relu", kinds="fi")
def relu(x: Expr) -> Expr:
    return (x < 0).select(0, x)


@_activation("LeakyRelu")
def leaky_relu(x: Expr, *, alpha: float) -> Expr:
    return (x < 0).select(x * alpha, x)


@_activation("PRelu", since=7, kinds="fiu")
def prelu(x: Expr, slope: Expr) -> Expr:
    return (x < 0).select(x * slope, x)


@lowering("PRelu")
def prelu_by_channel(x: Operand, slope: Operand) -> Operand:
    is_by_channel = slope.rank == 1 and slope.shape == x.shape[1:2]
    return pointwise(prelu, x, along(slope, 1, x.rank) if is_by_channel else slope)


@_activation("ThresholdedRelu")
def thresholded_relu(x: Expr, *, alpha: float) -> Expr:
    return (x > alpha).select(x, 0)


@_activation("Shrink", kinds="fiu")
def shrink(x: Expr, *, bias: float, lambd: float) -> Expr:
    wide = x if x.dtype.kind == "f" else x.cast(FLOAT64)
    # Arithmetic in floats would lose the low bits of large integers.
    value, shift = (x, int(bias)) if wide is not x and bias % 1 == 0 else (wide, bias)
    return converted((wide < -lambd).select(value + shift, (wide > lambd).select(value - shift, 0)), x.dtype)


@_activation("Elu")
def elu(x: Expr, *, alpha: float) -> Expr:
    return (x < 0).select(alpha * x.apply("expm1"), x)


@_activation("Selu")
def selu(x: Expr, *, alpha: float, gamma: float) -> Expr:
    return gamma * elu(x, alpha=alpha)


@_activation("Celu")
def celu(x: Expr, *, alpha: float) -> Expr:
    return (x < 0).select(alpha * (x / alpha).apply("expm1"), x)


@_activation("Sigmoid")
def sigmoid(x: Expr) -> Expr:
    small = (-x.apply("abs")).apply("exp_nonpositive")
    return (x < 0).select(small, 1) / (small + 1)


@_activation("HardSigmoid")
def hard_sigmoid(x: Expr, *, alpha: float, beta: float) -> Expr:
    line = relu(alpha * x + beta)
    return (line > 1).select(1, line)


@_activation("HardSwish")
def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@_activation("Swish")
def swish(x: Expr, *, alpha: float) -> Expr:
    return x * sigmoid(alpha * x)


@_activation("Softplus")
def softplus(x: Expr) -> Expr:
    return relu(x) + (-x.apply("abs")).apply("exp_nonpositive").apply("log1p")


@_activation("Softsign")
def softsign(x: Expr) -> Expr:
    return x / (x.apply("abs") + 1)


@_activation("Mish")
def mish(x: Expr) -> Expr:
    return x * softplus(x).apply("tanh")


@_activation("Gelu")
def gelu(x: Expr, *, approximate: str) -> Expr:
    expect(approximate in ("none", "tanh"), f"its approximation {approximate!r} is unknown")
    if approximate == "none":
        return x * (0.5 * (erf(x * math.sqrt(0.5)) + 1))
    return x * (0.5 + 0.5 * (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).apply("tanh"))
