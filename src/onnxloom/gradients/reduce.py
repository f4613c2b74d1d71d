"""Reductions, running totals and TopK."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from onnxloom.composites.values import Var, nonzero, where, zeros_like
from onnxloom.gradients.registry import Gradients, SweepStep, rule, rules
from onnxloom.opset.schemas import attribute_value


@dataclass(frozen=True)
class _Reduction:
    """`axes` of None means all of them, or none if `noop` is set."""

    x: Var
    axes: Var | None
    keep: bool
    noop: bool

    def aligned(self, result: Var) -> Var:
        """A value shaped like the output, made to broadcast against the input."""
        return result if self.keep or self.axes is None else result.op("Unsqueeze", self.axes)

    def over(self, op_type: str, x: Var) -> Var:
        """Another reduction over the same axes, which it keeps."""
        return x if self.noop and self.axes is None else x.op(op_type, self.axes, noop_with_empty_axes=self.noop)

    def count(self, y: Var) -> Var:
        """How many elements go into each result."""
        if self.axes is None and not self.noop:
            return self.x.count()
        if self.axes is None or self.axes.value is None:
            return self.x.count() / y.count().op("Max", 1)
        first, *rest = (self.x.size(axis) for axis in self.axes.value.reshape(-1).tolist())
        return math.prod(rest, start=first)


def product_of_others(x: Var, multiply: Callable[[Var], Var], add: Callable[[Var], Var]) -> Var:
    """For each element, the product of the others in its group, zeros or not.

    `multiply` and `add` give each element the product or the sum of its whole group.
    """
    is_zero = x.equals(0)
    safe, marks, zeros = where(is_zero, 1, x), is_zero.cast_like(x), where(is_zero, x, 0)
    other_zeros = add(marks) - marks
    # One other zero enters as itself, not as a literal, so that second derivatives see it.
    factor = where(other_zeros.equals(0), 1, where(other_zeros.equals(1), add(zeros) - zeros, 0))
    return multiply(safe) / safe * factor


def _mean(g: Var, y: Var, x: Var, reduction: _Reduction) -> Var:
    wide = g.widened()
    return (wide / reduction.count(y).cast_like(wide)).cast_like(g).expand_like(x)


def _extremum(g: Var, y: Var, x: Var, reduction: _Reduction) -> Var:
    """Ties share the gradient equally."""
    winners = x.equals(y).cast_like(x)
    return winners * (g / reduction.over("ReduceSum", winners))


def _prod(g: Var, y: Var, x: Var, reduction: _Reduction) -> Var:
    return g * product_of_others(x, partial(reduction.over, "ReduceProd"), partial(reduction.over, "ReduceSum"))


# Each takes the gradient and the output, both aligned with the input, then the input.
_REDUCTIONS: dict[str, Callable[[Var, Var, Var, _Reduction], Var]] = {
    "ReduceL1": lambda g, y, x, _: g * x.op("Sign"),
    "ReduceL2": lambda g, y, x, _: x * (g / nonzero(y)),
    "ReduceLogSum": lambda g, y, x, reduction: (g / reduction.over("ReduceSum", x)).expand_like(x),
    "ReduceLogSumExp": lambda g, y, x, _: g * (x - y).op("Exp"),
    "ReduceMax": _extremum,
    "ReduceMean": _mean,
    "ReduceMin": _extremum,
    "ReduceProd": _prod,
    "ReduceSum": lambda g, y, x, _: g.expand_like(x),
    "ReduceSumSquare": lambda g, y, x, _: x * (g + g),
}


@rules(*_REDUCTIONS)
def reduce(step: SweepStep) -> Gradients:
    x, axes, *_ = *step.inputs, None
    keep, noop = (bool(attribute_value(step.node, name)) for name in ("keepdims", "noop_with_empty_axes"))
    reduction = _Reduction(x, None if axes is None or axes.known_shape == (0,) else axes, keep, noop)
    g, y = reduction.aligned(step.seed()), reduction.aligned(step.outputs[0])
    return (_REDUCTIONS[step.node.op_type](g, y, x, reduction),)


@rule("CumSum")
def cumsum(g: Var, y: Var, x: Var, axis: Var, *, exclusive: int, reverse: int) -> Var:
    return g.op("CumSum", axis, exclusive=exclusive, reverse=not reverse)


@rule("CumProd")
def cumprod(g: Var, y: Var, x: Var, axis: Var, *, exclusive: int, reverse: int) -> Var:
    def running(op_type: str, value: Var) -> Var:
        return value.op(op_type, axis, exclusive=exclusive, reverse=reverse)

    def later(value: Var) -> Var:
        return value.op("CumSum", axis, exclusive=exclusive, reverse=not reverse)

    # As in `product_of_others`, the products that hold at most one zero besides the element itself count.
    is_zero = x.equals(0)
    safe, zeros = where(is_zero, 1, x), where(is_zero, x, 0)
    terms, held = g * running("CumProd", safe), running("CumSum", is_zero.cast_like(x))
    none, one, two = (where(held.equals(count), terms, 0) for count in range(3))
    hidden = running("CumSum", zeros)
    at_zero = later(one + two * hidden) - zeros * later(two)
    return where(is_zero, at_zero, later(none + one * hidden) / safe)


@rules("TopK")
def top_k(step: SweepStep) -> Gradients:
    x, k = step.inputs
    values, indices = x.multi_op("TopK", 2, k, **step.node.attributes)
    step.tape.replace(step.node, [values, indices])
    axis = attribute_value(step.node, "axis")
    return (zeros_like(x).op("ScatterElements", indices, step.seed(), axis=axis),)
