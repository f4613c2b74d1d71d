"""Resize is linear and works on one axis at a time, so resizing an identity matrix gives its weights."""

from collections.abc import Sequence
from typing import Any

from onnxloom.composites.values import Var, concat, identity_matrix
from onnxloom.gradients.registry import rule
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
        if not stretching:
            weights = _weights_at_common_scale(x, resized, position, roi, sizes, settings)
        elif roi or _may_change(x, y, axis, scales, position):
            weights = _weights(x, axis, position, roi, scales, sizes, settings)
        else:
            continue
        g = (g.swap(axis, -1) @ weights.transpose(1, 0)).swap(axis, -1)
    return g


def _weights(
    x: Var, axis: int, position: int, roi: Var | None, scales: Var | None, sizes: Var | None, settings: dict[str, Any]
) -> Var:
    """What each element along `axis` gives to each of the output's."""
    # A last axis of one element is doubled as well, for onnxruntime leaves a tensor alone if its shape would stay.
    probe = identity_matrix(x.size(axis), x).unsqueeze(0, 3)
    targets = (v and concat([v.op("Gather", [position]), v.like(2).unsqueeze(0)]) for v in (scales, sizes))
    region = roi and roi.reshape(2, -1).op("Gather", [position], axis=1).op("Pad", [0, 0, 0, 1]).reshape(4)
    return probe.op("Resize", region, *targets, axes=[2, 3], **settings).take(0, axis=3).take(0)


def _weights_at_common_scale(
    x: Var, resized: Sequence[int], position: int, roi: Var | None, sizes: Var | None, settings: dict[str, Any]
) -> Var:
    """The one scale follows from all the resized axes, so the probe has them all."""
    axes = list(range(2, len(resized) + 2))
    others = [0, *axes[:position], *axes[position + 1 :]]
    probe = identity_matrix(x.size(resized[position]), x).unsqueeze(*others)
    weights = probe.op("Expand", x.tape.vector(1, 1, x.sizes(resized))).op(
        "Resize", roi, None, sizes, axes=axes, **settings
    )
    for axis in reversed(others):  # The middle is read, since a crop may leave the edges empty.
        weights = weights.op("Gather", weights.size(axis) / 2, axis=axis)
    return weights


def _may_change(x: Var, y: Var, axis: int, scales: Var | None, position: int) -> bool:
    """A scale near 1 moves the samples of an axis whose size stays."""
    if scales is None:
        return y.known_shape is None or x.shape[axis] != y.shape[axis]
    stored = x.tape.facts.contents(scales.name)
    return stored is None or stored[position] != 1
