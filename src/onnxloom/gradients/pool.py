"""Pooling over sliding windows, and its partial inverse."""

from collections.abc import Sequence
from typing import Any

from onnxloom.composites.values import Var, arange, nonzero, where
from onnxloom.gradients.registry import Gradients, SweepStep, rule, rules
from onnxloom.gradients.sliding import Sliding, fit, spatial_sizes
from onnxloom.gradients.tracing import add_at


class _Box:
    """The plain sum of each window of `x`, one for each position of `y`, as a convolution of single planes."""

    def __init__(self, x: Var, y: Var, kernel_shape: Sequence[int], **attributes: Any) -> None:
        self._x, self._sliding = x, Sliding(x.like(1).op("Expand", [1, 1, *kernel_shape]), **attributes)
        self._reach = self._sliding.reach(y)
        self._front = self._sliding.front(self._reach - spatial_sizes(x))

    def sums(self, plane: Var) -> Var:
        return self._sliding.collect(fit(plane, self._front, self._reach))

    def spread(self, g: Var) -> Var:
        planes = self._sliding.spread(g.reshape(-1, 1, spatial_sizes(g)))
        return fit(planes, -self._front, spatial_sizes(self._x)).reshape_like(self._x)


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
