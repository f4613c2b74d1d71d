"""Resize is linear and works on one axis at a time, so resizing an identity matrix gives its weights."""

from collections.abc import Sequence
from typing import Any

from onnxloom.gradients.registry import rule
from onnxloom.gradients.values import Var, identity_matrix
from onnxloom.opset.axes import positive_axes


@rule("Resize")
def resize(
    g: Var,
    y: Var,
    x: Var,
    roi: Var | None = None,
    scales: Var | None = None,
    sizes: Var | None = None,
    *,
    axes: Sequence[int] | None,
    **settings: Any,
) -> Var:
    resized = positive_axes(axes or range(x.rank), x.rank)
    roi, scales, sizes = (None if v is None or v.known_shape == (0,) else v for v in (roi, scales, sizes))
    roi = roi if settings["coordinate_transformation_mode"] == "tf_crop_and_resize" else None
    settings["extrapolation_value"] = 0.0
    stretching = sizes is None or settings["keep_aspect_ratio_policy"] == "stretch"
    for position, axis in enumerate(resized):
        probe = identity_matrix(x.size(axis), g)
        if not stretching:
            # The one scale follows from all the resized axes, so the probe needs them all.
            others = [other for other in range(len(resized)) if other != position]
            probe = probe.unsqueeze(0, *(other + 2 for other in others))
            probe = probe.op("Expand", x.tape.vector(1, 1, x.sizes(resized)))
            weights = probe.op("Resize", roi, None, sizes, axes=list(range(2, len(resized) + 2)), **settings)
            weights = _middle(weights, [0, *(other + 2 for other in others)])
        elif roi or _may_change(x, y, axis, scales, position):
            chosen = (v and v.op("Gather", [position]) for v in (scales, sizes))
            region = roi and roi.op("Gather", [position, position + len(resized)])
            weights = probe.op("Resize", region, *chosen, axes=[1], **settings)
        else:
            continue
        g = (g.swap(axis, -1) @ weights.transpose(1, 0)).swap(axis, -1)
    return g


def _may_change(x: Var, y: Var, axis: int, scales: Var | None, position: int) -> bool:
    """A scale near 1 moves the samples of an axis whose size stays."""
    if scales is None:
        return y.known_shape is None or x.shape[axis] != y.shape[axis]
    stored = x.tape.facts.contents(scales.name)
    return stored is None or stored[position] != 1


def _middle(x: Var, axes: Sequence[int]) -> Var:
    """`x` without `axes`, at the middle of each, away from the edges that a crop may leave empty."""
    for axis in reversed(axes):
        x = x.op("Gather", x.size(axis) / 2, axis=axis)
    return x
