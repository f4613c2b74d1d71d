"""Mixtures of experts. Each token goes through only the networks that its router ranks highest."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onnxloom.composites.quantized import unpacked
from onnxloom.composites.registry import composite
from onnxloom.composites.values import Var, check_shape, differs, fixed_size, nonzero
from onnxloom.graph.model import MICROSOFT, PRIVATE

_ACTIVATIONS: dict[str, Callable[[Var], Var]] = {
    "gelu": lambda x: x.op("Gelu", approximate="tanh"),
    "identity": lambda x: x,
    "relu": lambda x: x.op("Relu"),
    "relu2": lambda x: x.op("Relu") * x,
    "silu": lambda x: x * x.op("Sigmoid"),
}


class _Layer(NamedTuple):
    """One projection of all the experts. Its weights are floats if `bits` is 0."""

    name: str
    weights: Var
    bias: Var | None
    scales: Var | None = None
    zeros: Var | None = None
    bits: int = 0
    block_size: int = 0
    accuracy_level: int = 0

    def applied(self, x: Var, chosen: Var, count: Any, *, is_body: bool) -> Var:
        self._check(x.shape[2], count)
        inputs = chosen, self.weights.widened(), self.scales and self.scales.cast_like(x), self.zeros
        if is_body:
            y = x.op("GroupedProduct", *inputs, bits=self.bits, accuracy_level=self.accuracy_level, domain=PRIVATE)
        else:
            y = grouped_product(x, *inputs, bits=self.bits)
        return y + self.bias.cast_like(x).op("Gather", chosen) if self.bias else y

    def _check(self, depth: Any, count: Any) -> None:
        name, bits, scales = self.name, self.bits, self.scales
        check_shape(self.weights, f"{name}_experts_weights", count, None, None)
        width, stored = self.weights.shape[1:]
        check_shape(self.bias, f"{name}_experts_bias", count, width)
        if differs(stored * 8 // bits if bits else stored, depth):
            raise ValueError(f"its {name}_experts_weights must have rows of {depth} weights")
        if not bits:
            return
        if not scales or any(x and x.dtype != np.uint8 for x in (self.weights, self.zeros)):
            raise ValueError(f"its {name}_experts_weights need scales, and they and their zero points must be uint8")
        if scales.rank == 2:
            check_shape(scales, f"{name}_scales", count, width)
            check_shape(self.zeros, f"{name}_zero_points", count, (width * bits + 7) // 8)
            return
        check_shape(scales, f"{name}_scales", count, width, depth // self.block_size if self.block_size else None)
        blocks = fixed_size(scales, 2, f"{name}_scales")
        if not blocks or differs(depth % (self.block_size or blocks), 0):
            raise ValueError(f"a row of its {name}_experts_weights must be a whole number of blocks")
        check_shape(self.zeros, f"{name}_zero_points", count, width, (blocks * bits + 7) // 8)


@composite("GroupedProduct", domain=PRIVATE)
def grouped_product(
    x: Var,
    groups: Var,
    weights: Var,
    scales: Var | None = None,
    zeros: Var | None = None,
    *,
    bits: int,
    **_accuracy: int,
) -> Var:
    """Each token has several slots, and `groups` picks a matrix for each. `x` has a row for each, or one for all.

    A matrix has a row for each result. With `scales`, that row is fields of `bits`, lowest first, in equal blocks.
    """
    chosen = weights.op("Gather", groups)
    if scales:
        steps = scales.op("Gather", groups)
        origins: Var | int = 1 << bits - 1
        if zeros:
            origins = unpacked(zeros.op("Gather", groups), 8 // bits).op("Slice", [0], steps.sizes([-1]), [-1])
            origins = origins.cast_like(x).unsqueeze(-1)
        fields = unpacked(chosen, 8 // bits).cast_like(x)
        blocks = (
            fields.reshape(0, 0, 0, steps.sizes([3]), fields.sizes([3]) / steps.sizes([3]))
            if steps.rank == 4
            else fields
        )
        chosen = ((blocks - origins) * steps.unsqueeze(-1)).reshape(0, 0, 0, fields.sizes([3]))
    return (chosen @ x.unsqueeze(3)).op("Squeeze", [3])


def _activated(
    hidden: Var,
    linear: Var | None,
    *,
    activation_alpha: float,
    activation_beta: float,
    activation_type: str,
    swiglu_fusion: int,
    swiglu_limit: float = math.inf,
    **_other_attributes: Any,
) -> Var:
    """`linear` is the result of a third projection, which multiplies the activated first."""
    if activation_type in _ACTIVATIONS:
        return _ACTIVATIONS[activation_type](hidden) * (linear or 1)
    if activation_type not in ("swiglu", "geglu"):
        raise ValueError(f"{activation_type!r} is not one of its activations")
    if swiglu_fusion not in ((0,) if linear else (1, 2)) or (not linear and differs(hidden.shape[2] % 2, 0)):
        raise ValueError(f"{activation_type} needs either fc3, or a swiglu_fusion of 1 or 2 and both halves in fc1")
    if not linear:
        half = hidden.sizes([2]) / 2
        pairs, axis = (hidden.reshape(0, 0, half, 2), 3) if swiglu_fusion == 1 else (hidden.reshape(0, 0, 2, half), 2)
        hidden, linear = pairs.take(0, axis), pairs.take(1, axis)
    if activation_type == "geglu":
        return _ACTIVATIONS["gelu"](hidden) * linear
    if swiglu_limit < math.inf:
        hidden, linear = hidden.op("Min", swiglu_limit), linear.op("Clip", -swiglu_limit, swiglu_limit)
    return hidden * (hidden * activation_alpha).op("Sigmoid") * (linear + activation_beta)


def _mixed(
    x: Var,
    logits: Var,
    shares: Var | None,
    first: _Layer,
    second: _Layer,
    third: _Layer | None,
    *,
    k: int,
    normalize_routing_weights: int,
    is_body: bool,
    **activation: Any,
) -> Var:
    """The `logits` rank the experts, and also weigh their results unless `shares` does."""
    if x.rank not in (2, 3):
        raise ValueError("its input must have rank 2 or 3")
    tokens, count = x.widened().op("Flatten", axis=-1).unsqueeze(1), first.weights.shape[0]
    check_shape(logits, "router_probs", tokens.shape[0], count)
    check_shape(shares, "router_weights", tokens.shape[0], count)
    if k < 1 or (isinstance(count, int) and k > count):
        raise ValueError(f"its k, {k}, must be from 1 to the number of experts")
    best, chosen = logits.widened().multi_op("TopK", 2, [k])
    if shares:
        weights = shares.widened().op("GatherElements", chosen, axis=1)
        weights = weights / nonzero(weights.sum([1], keep=True)) if normalize_routing_weights else weights
    elif normalize_routing_weights:
        weights = best.op("Softmax")
    else:
        weights = logits.widened().op("Softmax").op("GatherElements", chosen, axis=1)

    def through(layer: _Layer, rows: Var) -> Var:
        return layer.applied(rows, chosen, count, is_body=is_body)

    results = through(second, _activated(through(first, tokens), third and through(third, tokens), **activation))
    if differs(results.shape[2], x.shape[-1]):
        raise ValueError(f"its fc2_experts_weights must have {x.shape[-1]} rows, as its input has features")
    return (results * weights.unsqueeze(2)).sum([1]).reshape_like(x).cast_like(x)


@composite("MoE", domain=MICROSOFT)
def mixture_of_experts(
    x: Var,
    logits: Var,
    fc1: Var,
    fc1_bias: Var | None,
    fc2: Var,
    fc2_bias: Var | None = None,
    fc3: Var | None = None,
    fc3_bias: Var | None = None,
    *,
    is_body: bool = False,
    **settings: Any,
) -> Var:
    layers = _Layer("fc1", fc1, fc1_bias), _Layer("fc2", fc2, fc2_bias), _Layer("fc3", fc3, fc3_bias) if fc3 else None
    return _mixed(x, logits, None, *layers, is_body=is_body, **settings)


@composite("QMoE", domain=MICROSOFT)
def quantized_mixture_of_experts(
    x: Var,
    logits: Var,
    fc1: Var,
    fc1_scales: Var | None,
    fc1_bias: Var | None,
    fc2: Var,
    fc2_scales: Var | None = None,
    fc2_bias: Var | None = None,
    fc3: Var | None = None,
    fc3_scales: Var | None = None,
    fc3_bias: Var | None = None,
    fc1_zeros: Var | None = None,
    fc2_zeros: Var | None = None,
    fc3_zeros: Var | None = None,
    shares: Var | None = None,
    *_unsupported: None,
    accuracy_level: int,
    block_size: int = 0,
    expert_weight_bits: int,
    weights_prepacked: int,
    is_body: bool = False,
    **settings: Any,
) -> Var:
    if weights_prepacked not in (-1, 0):
        raise ValueError("weights that are prepacked for a GPU are not supported")

    def layer(name: str, weights: Var, scales: Var | None, bias: Var | None, zeros: Var | None) -> _Layer:
        if (bits := settings.get(f"{name}_expert_weight_bits", expert_weight_bits)) not in (2, 4, 8):
            raise ValueError(f"experts of {bits} bits are not supported: they must have 2, 4 or 8")
        return _Layer(name, weights, bias, scales, zeros, bits, max(block_size, 0), accuracy_level)

    first, second = (
        layer("fc1", fc1, fc1_scales, fc1_bias, fc1_zeros),
        layer("fc2", fc2, fc2_scales, fc2_bias, fc2_zeros),
    )
    third = layer("fc3", fc3, fc3_scales, fc3_bias, fc3_zeros) if fc3 else None
    return _mixed(x, logits, shares, first, second, third, is_body=is_body, **settings)
