"""Pooling over sliding windows, and its partial inverse."""

import math
from collections.abc import Sequence
from typing import Any

from onnxloom.composites.sliding import Sliding, fit, max_pool_gradient, spatial_sizes
from onnxloom.composites.values import Var, add_at, arange, nonzero, where
from onnxloom.gradients.registry import Gradients, SweepStep, rule, rules
from onnxloom.graph.model import PRIVATE
from onnxloom.opset.binding import keywords_for

# In a larger window, a scatter is quicker than a look at each tap.
_MOST_TAPS = 32


class _Box:
    """The plain sum of each window of `x`, one for each position of `y`, as a convolution of single planes."""

    def __init__(self, x: Var, y: Var, kernel_shape: Sequence[int], **attributes: Any) -> None:
        self._x, self._kernel, self._attributes = x, kernel_shape, attributes
        self._sliding = self._depthwise(1)
        self._reach = self._sliding.reach(y)
        self._front = self._sliding.front(self._reach - spatial_sizes(x))

    def _depthwise(self, channels: int) -> Sliding:
        return Sliding(self._x.like(1).op("Expand", [channels, 1, *self._kernel]), channels, **self._attributes)

    def sums(self, plane: Var) -> Var:
        return self._sliding.collect(fit(plane, self._front, self._reach))

    def spread(self, g: Var) -> Var:
        x = self._x
        if self.has_private_gradient and isinstance(channels := x.shape[1], int) and channels > 0:
            return self._depthwise(channels).by_input(x, self._front, g)
        planes = [own.reshape(-1, 1, spatial_sizes(own)) for own in (x, g)]
        return self._sliding.by_input(planes[0], self._front, planes[1]).reshape_like(x)

    @property
    def has_private_gradient(self) -> bool:
        return self._sliding.private_attributes(self._front, in_phases=True) is not None


@rule("AveragePool")
def average_pool(g: Var, y: Var, x: Var, **attributes: Any) -> Var:
    box, ones = _Box(x, y, **attributes), x.like(1).op("Expand", x.tape.vector(1, 1, spatial_sizes(x)))
    # The pool itself tells what it divides each window by, whatever it counts of the padding.
    shares = ones.op("AveragePool", **attributes) / nonzero(box.sums(ones))
    return box.spread((g * shares).shaped_as(y))


@rule("LpPool")
def lp_pool(g: Var, y: Var, x: Var, *, p: int, **attributes: Any) -> Var:
    spread = _Box(x, y, **attributes).spread(g / nonzero(y).op("Pow", p - 1))
    return spread * (x if p == 2 else x.op("Sign") * nonzero(x).op("Abs").op("Pow", p - 1))


@rules("MaxPool")
def max_pool(step: SweepStep) -> Gradients:
    (x,), node = step.inputs, step.node
    if step.tape.is_for_compiler:
        y, attributes = step.tape.var(node.outputs[0]), keywords_for(max_pool_gradient, node)
        attributes.pop("storage_order", None)
        if math.prod(attributes["kernel_shape"]) <= _MOST_TAPS and _Box(x, y, **attributes).has_private_gradient:
            return (step.seed().op("MaxPoolGradient", y, x, **attributes, domain=PRIVATE),)
    values, indices = x.multi_op("MaxPool", 2, **{**node.attributes, "storage_order": 0})
    if not any(node.outputs[1:]):
        step.tape.replace(node, [values, None])
    return (add_at(step.seed(), indices, x.count()).reshape_like(x),)


@rule("MaxUnpool")
def max_unpool(g: Var, y: Var, x: Var, indices: Var, output_shape: Var | None = None) -> Var:
    """Overlapping windows repeat an index, and the last value written there stays."""
    positions = arange(x.count())
    flat = indices.reshape(-1)
    writers = positions.like(0).op("Expand", y.count().unsqueeze(0)).op("ScatterElements", flat, positions)
    return where(writers.op("Gather", flat).equals(positions), g.reshape(-1).op("Gather", flat), 0).reshape_like(x)
