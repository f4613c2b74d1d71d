"""The straight-through estimator: quantizing is differentiated as if it scaled and clipped, and did not round.

The integers between a quantizer and the node that makes floats of them again carry a float gradient. A scale that
DynamicQuantizeLinear finds counts as a constant.
"""

from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from onnxloom.composites.values import Var, arange, nonzero, where
from onnxloom.gradients.conv import conv
from onnxloom.gradients.linalg import matmul
from onnxloom.gradients.registry import Gradients, SweepStep, rules
from onnxloom.graph.model import Node
from onnxloom.opset.axes import positive_axis
from onnxloom.opset.binding import keywords_for
from onnxloom.opset.schemas import attribute_value
from onnxloom.opset.traits import Trait, has_trait

QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")


def straight_through(node: Node, source: Node) -> Callable[[SweepStep], Gradients] | None:
    """The rule for a quantizer, or for a node that reads integers that `source` rounded or multiplied."""
    if node.op_type == "QuantizeLinear":
        return _quantize
    if node.op_type == "DequantizeLinear":
        return partial(_dequantize, is_dynamic=source.op_type != "QuantizeLinear")
    if node.is_op("DynamicQuantizeLinear"):
        return lambda step: (step.seeds[0] and step.seeds[0] / nonzero(step.outputs[1]),)
    if node.is_op(*INTEGER_PRODUCTS):
        return _product
    if node.is_op("Cast") and source.is_op(*INTEGER_PRODUCTS):
        return lambda step: (step.seed().cast(np.float32),)
    if node.is_op("Transpose", "Identity") or has_trait(node, Trait.RESHAPES):
        return rules.find(node)
    return None


def _quantize(step: SweepStep) -> Gradients:
    (x, scale, zero, *_), g, (y,) = (*step.inputs, None), step.seed(), step.outputs
    scale = _for_each_element(scale, x, step.node).cast_like(x)
    levels = (x / scale).op("Round")
    if zero:
        levels = levels + _for_each_element(zero.cast_like(x), x, step.node)
    limits = ml_dtypes.iinfo(y.dtype)
    is_clipped = (levels < int(limits.min)).op("Or", levels > int(limits.max))
    return (where(is_clipped, 0, g.cast_like(x) / scale),)


def _dequantize(step: SweepStep, *, is_dynamic: bool) -> Gradients:
    g, (x, scale, *_) = step.seed(), step.inputs
    by_x = g * _for_each_element(scale, x, step.node).cast_like(g)
    return (by_x, None, None) if is_dynamic else (by_x,)


def _product(step: SweepStep) -> Gradients:
    (a, b, a_zero, b_zero, *_), g, (y,) = (*step.inputs, None, None), step.seed().cast(np.float32), step.outputs
    is_conv = step.node.is_op("ConvInteger")

    def centred(values: Var, zero: Var | None, added: int) -> Var:
        """A vector of zero points gets `added` axes after its own."""
        floats = values.cast(np.float32)
        if zero is None:
            return floats
        offset = zero.cast(np.float32)
        return floats - (offset.unsqueeze(*range(1, 1 + added)) if offset.rank == 1 else offset)

    left = centred(a, a_zero, min(1, a.rank - 1))
    if b.rank == 2 and b_zero and b_zero.rank <= 1:
        # In this form, stored weights stay bytes until a kernel reads them.
        right = b.op("DequantizeLinear", b_zero.cast(np.float32) * 0 + 1, b_zero)
    else:
        right = centred(b, b_zero, b.rank - 1 if is_conv else 0)
    found = conv(g, y, left, right, **keywords_for(conv, step.node)) if is_conv else matmul(g, y, left, right)
    return found[0], found[1], None, None


def _for_each_element(values: Var, x: Var, node: Node) -> Var:
    """Scales or zero points, in a shape that broadcasts to that of `x`."""
    if values.known_shape in ((), (1,)):
        return values.reshape_like(values.like(0))
    axis = positive_axis(attribute_value(node, "axis", 1), x.rank)
    if block := attribute_value(node, "block_size", 0):
        return values.op("Gather", arange(x.size(axis)) / block, axis=axis)
    return values.unsqueeze(*range(1, x.rank - axis))
