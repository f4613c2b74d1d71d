"""The activations that recurrent and fused operators name in an attribute, and onnxruntime's forms of Gelu."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

from onnxloom.composites.registry import composite, widened
from onnxloom.composites.values import Var
from onnxloom.graph.model import MICROSOFT

Activation: TypeAlias = Callable[[Var], Var]


def affine(x: Var, *, alpha: float, beta: float) -> Var:
    return x * alpha + beta


def scaled_tanh(x: Var, *, alpha: float, beta: float) -> Var:
    return (x * beta).op("Tanh") * alpha


# Each function, with the defaults of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Var], dict[str, float]]] = {
    "affine": (affine, {"alpha": 1.0, "beta": 0.0}),
    "clip": (lambda x, alpha, beta: x.op("Clip", alpha, beta), {"alpha": -math.inf, "beta": math.inf}),
    "scaledtanh": (scaled_tanh, {"alpha": 1.0, "beta": 1.0}),
    **{
        op_type.lower(): (partial(Var.op, op_type=op_type), defaults)
        for op_type, defaults in {
            **{name: dict[str, float]() for name in ("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
            **{name: {"alpha": 1.0} for name in ("Celu", "Elu", "ThresholdedRelu")},
            "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
            "LeakyRelu": {"alpha": 0.01},
            "Selu": {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
        }.items()
    },
}


def named_activation(name: str, supplies: Mapping[str, Iterator[float]]) -> Activation:
    """The function `name`. Each parameter that it has takes the next value of its supply, or else its default."""
    if name.lower() not in _ACTIVATIONS:
        raise ValueError(f"{name!r} is not an activation")
    function, defaults = _ACTIVATIONS[name.lower()]
    return partial(function, **{key: next(supplies.get(key, iter(())), default) for key, default in defaults.items()})


@composite("Gelu", "BiasGelu", domain=MICROSOFT)
@widened
def gelu(x: Var, bias: Var | None = None) -> Var:
    return (x + (bias or 0)).op("Gelu")


@composite("FastGelu", domain=MICROSOFT)
@widened
def fast_gelu(x: Var, bias: Var | None = None) -> Var:
    return (x + (bias or 0)).op("Gelu", approximate="tanh")


@composite("QuickGelu", domain=MICROSOFT)
@widened
def quick_gelu(x: Var, *, alpha: float) -> Var:
    return x * (x * alpha).op("Sigmoid")
