"""The activations that recurrent and fused operators name in an attribute."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

import numpy as np

from onnxloom.kernels import activations
from onnxloom.kernels.operands import chosen
from onnxloom.values import Tensor

Activation: TypeAlias = Callable[[Tensor], Tensor]

# Each function, with the defaults of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "celu": (activations.celu, {"alpha": 1.0}),
    "clip": (lambda x, alpha, beta: np.clip(x, alpha, beta), {"alpha": -math.inf, "beta": math.inf}),
    "elu": (activations.elu, {"alpha": 1.0}),
    "hardsigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "hardswish": (activations.hard_swish, {}),
    "leakyrelu": (activations.leaky_relu, {"alpha": 0.01}),
    "relu": (activations.relu, {}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "selu": (activations.selu, {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}),
    "sigmoid": (activations.sigmoid, {}),
    "softplus": (activations.softplus, {}),
    "softsign": (activations.softsign, {}),
    "tanh": (np.tanh, {}),
    "thresholdedrelu": (activations.thresholded_relu, {"alpha": 1.0}),
}


def named_activation(name: str, supplies: Mapping[str, Iterator[float]]) -> Activation:
    """The function `name`. Each parameter that it has takes the next value of its supply, or else its default."""
    function, defaults = chosen(_ACTIVATIONS, name.lower(), "activation")
    return partial(function, **{key: next(supplies.get(key, iter(())), default) for key, default in defaults.items()})
