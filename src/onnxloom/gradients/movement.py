"""Operators that rearrange, join, cut and pad."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxloom.composites.values import Var, arange, concat, where
from onnxloom.gradients.broadcasting import unbroadcast
from onnxloom.gradients.registry import Gradients, SweepStep, rule, rules
from onnxloom.gradients.tracing import trace_elements
from onnxloom.graph.model import Node
from onnxloom.opset.schemas import attribute_value

rules("Tile")(trace_elements)


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(g: Var, y: Var, x: Var, argument: Var | None = None) -> Var:
    return g.reshape_like(x)


@rule("Expand")
def expand(g: Var, y: Var, x: Var, shape: Var) -> Var:
    return unbroadcast(g, x)


@rule("Transpose")
def transpose(g: Var, y: Var, x: Var, *, perm: Sequence[int] | None) -> Var:
    return g.op("Transpose") if perm is None else g.transpose(*np.argsort(perm).tolist())


@rule("Concat")
def concatenate(g: Var, y: Var, *parts: Var, axis: int) -> Gradients:
    return g.multi_op("Split", len(parts), concat(part.sizes([axis]) for part in parts), axis=axis)


@rules("Split")
def split(step: SweepStep) -> Gradients:
    return (concat(map(step.seed, range(len(step.seeds))), attribute_value(step.node, "axis")),)


@rules("Slice")
def slice_(step: SweepStep) -> Gradients:
    x, starts, _, axes, steps, *_ = *step.inputs, None, None
    if steps is not None and (steps.value is None or (steps.value != 1).any()):
        return trace_elements(step)
    axes = axes.cast(np.int64) if axes else arange(starts.size(0))
    whole, part = (_sizes_along(value, axes) for value in (x, step.outputs[0]))
    starts = starts.cast(np.int64)
    if starts.value is None or starts.value.any():
        starts = where(starts < 0, starts.op("Max", -whole) + whole, starts.op("Min", whole))
    return (step.seed().pad(concat([starts, whole - part - starts]), axes),)


def _sizes_along(x: Var, axes: Var) -> Var:
    return x.sizes().op("Gather", axes) if axes.value is None else x.sizes(axes.value.tolist())


@rules("Pad")
def pad(step: SweepStep) -> Gradients:
    _, pads, filler, axes, *_ = *step.inputs, None, None
    if attribute_value(step.node, "mode") != "constant":
        return *trace_elements(replace(step, node=_without_filler(step))), None, None
    g = step.seed()
    inner = g.pad(-pads, axes)
    return inner, None, filler and (g - inner.pad(pads, axes)).sum().reshape_like(filler)


def _without_filler(step: SweepStep) -> Node:
    return replace(step.node, inputs=tuple("" if i == 2 else name for i, name in enumerate(step.node.inputs)))


@rule("CenterCropPad")
def center_crop_pad(g: Var, y: Var, x: Var, shape: Var, *, axes: Sequence[int] | None) -> Var:
    return g.op("CenterCropPad", x.sizes(axes), axes=axes)


@rule("DepthToSpace")
def depth_to_space(g: Var, y: Var, x: Var, *, blocksize: int, mode: str) -> Var:
    blocks = g.reshape(y.sizes([0, 1]), x.sizes([2]), blocksize, x.sizes([3]), blocksize)
    return blocks.transpose(*((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))).reshape_like(x)


@rule("SpaceToDepth")
def space_to_depth(g: Var, y: Var, x: Var, *, blocksize: int, mode: str = "DCR") -> Var:
    return g.op("DepthToSpace", blocksize=blocksize, mode=mode)
