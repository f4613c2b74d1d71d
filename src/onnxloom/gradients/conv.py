"""Convolutions. Conv and ConvTranspose are each other's gradient."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.composites.sliding import Sliding, fit, spatial_sizes
from onnxloom.composites.values import Var, identity_matrix
from onnxloom.gradients.registry import Gradients, SweepStep, rule, rules
from onnxloom.graph.model import PRIVATE
from onnxloom.opset.binding import keywords_for


def _by_bias(g: Var) -> Var:
    return g.sum([0, *range(2, g.rank)])


def conv(g: Var, y: Var, x: Var, w: Var, **attributes: Any) -> Gradients:
    sliding = Sliding(w, **attributes)
    front = sliding.front(sliding.reach(y) - spatial_sizes(x))
    return sliding.by_input(x, front, g), sliding.by_filters(x, front, g), _by_bias(g)


@rules("Conv")
def conv_step(step: SweepStep) -> Gradients:
    (x, w, *bias), (y,) = step.inputs, step.outputs
    attributes = keywords_for(conv, step.node)
    if step.tape.is_for_compiler and w.dtype == np.float32:
        step.tape.replace(step.node, [x.op("TrainedConv", w, *bias, **attributes, domain=PRIVATE)])
    return conv(step.seed(), y, x, w, **attributes)


@rule("ConvTranspose")
def conv_transpose(
    g: Var,
    y: Var,
    x: Var,
    w: Var,
    bias: Var | None = None,
    *,
    output_padding: Sequence[int] | None,
    output_shape: Sequence[int] | None,
    **attributes: Any,
) -> Gradients:
    sliding = Sliding(w, **attributes)
    reach = sliding.reach(x)
    front = sliding.front(reach + (output_padding or 0) - spatial_sizes(y), derived=bool(output_shape))
    return sliding.collect(fit(g, front, reach)), sliding.by_filters(g, front, x), _by_bias(g)


@rule("Col2Im")
def col2im(g: Var, y: Var, columns: Var, image_shape: Var, block_shape: Var, **geometry: Any) -> Var:
    filters = identity_matrix(block_shape.reduce("ReduceProd"), g).reshape(-1, 1, block_shape)
    return g.reshape(-1, 1, image_shape).op("Conv", filters, **geometry).reshape_like(columns)
