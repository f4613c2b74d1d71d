"""Convolutions. Conv and ConvTranspose are each other's gradient."""

from collections.abc import Sequence
from typing import Any

from onnxloom.composites.values import Var, identity_matrix
from onnxloom.gradients.registry import Gradients, rule
from onnxloom.gradients.sliding import Sliding, fit, spatial_sizes


def _by_bias(g: Var) -> Var:
    return g.sum([0, *range(2, g.rank)])


@rule("Conv")
def conv(g: Var, y: Var, x: Var, w: Var, bias: Var | None = None, **attributes: Any) -> Gradients:
    sliding = Sliding(w, **attributes)
    reach, sizes = sliding.reach(y), spatial_sizes(x)
    front = sliding.front(reach - sizes)
    return fit(sliding.spread(g), -front, sizes), sliding.by_filters(fit(x, front, reach), g), _by_bias(g)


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
    padded = fit(g, front, reach)
    return sliding.collect(padded), sliding.by_filters(padded, x), _by_bias(g)


@rule("Col2Im")
def col2im(g: Var, y: Var, columns: Var, image_shape: Var, block_shape: Var, **geometry: Any) -> Var:
    filters = identity_matrix(block_shape.reduce("ReduceProd"), g).reshape(-1, 1, block_shape)
    return g.reshape(-1, 1, image_shape).op("Conv", filters, **geometry).reshape_like(columns)
