"""Gathering and scattering."""

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxloom.composites.values import Var, where, zeros_like
from onnxloom.gradients.reduce import product_of_others
from onnxloom.gradients.registry import Gradients, SweepStep, rule, rules
from onnxloom.gradients.tracing import trace_elements
from onnxloom.opset.axes import positive_axis
from onnxloom.opset.schemas import attribute_value

rules("GatherND", "Compress")(trace_elements)
rules("TensorScatter")(partial(trace_elements, data=(0, 1)))


@rule("Gather")
def gather(g: Var, y: Var, x: Var, indices: Var, *, axis: int) -> Var:
    axis, flat = positive_axis(axis, x.rank), indices.reshape(-1)
    shape = x.tape.vector(x.sizes(range(axis)), flat.sizes(), x.sizes(range(axis + 1, x.rank)))
    if axis == 0 and x.rank > 1:
        rows = flat.cast(np.int64).unsqueeze(1)
        return zeros_like(x).op("ScatterND", rows, g.op("Reshape", shape, allowzero=1), reduction="add")
    spread = flat.unsqueeze(*(other for other in range(x.rank) if other != axis)).op("Expand", shape)
    return gather_elements(g.op("Reshape", shape, allowzero=1), y, x, spread, axis=axis)


@rule("GatherElements")
def gather_elements(g: Var, y: Var, x: Var, indices: Var, *, axis: int) -> Var:
    return zeros_like(x).op("ScatterElements", indices, g, axis=axis, reduction="add")


@rules("ScatterElements", "ScatterND")
def scatter(step: SweepStep) -> Gradients:
    node, g, (data, indices, updates) = step.node, step.seed(), step.inputs
    axis, reduction = attribute_value(node, "axis"), attribute_value(node, "reduction")
    if reduction == "none":
        # Of several updates to one place only one lands, and the trace finds which.
        return trace_elements(step, data=(0, 2))

    def pick(source: Var) -> Var:
        return source.op(node.op_type.replace("Scatter", "Gather"), indices.cast(np.int64), axis=axis).shaped_as(
            updates
        )

    def put(target: Var, values: Var, how: str) -> Var:
        return target.op(node.op_type, indices, values, axis=axis, reduction=how)

    if reduction == "add":
        return g, None, pick(g)
    if reduction == "mul":
        scaled, zeros = g * data, zeros_like(data)
        others = product_of_others(updates, lambda v: pick(put(scaled, v, "mul")), lambda v: pick(put(zeros, v, "add")))
        return put(g, updates, "mul"), None, others
    if reduction == "mean":
        share = g / put(zeros_like(data) + 1, zeros_like(updates) + 1, "add")
        return share, None, pick(share)
    return _share_among_winners(g, step.outputs[0], data, updates, pick, put)


def _share_among_winners(
    g: Var, y: Var, data: Var, updates: Var, pick: Callable[[Var], Var], put: Callable[[Var, Var, str], Var]
) -> Gradients:
    kept, landed = data.equals(y), updates.equals(pick(y))
    share = g / put(kept.cast_like(g), landed.cast_like(g), "add")
    return where(kept, share, 0), None, where(landed, pick(share), 0)


@rule("OneHot")
def one_hot(g: Var, y: Var, indices: Var, depth: Var, values: Var, *, axis: int) -> Gradients:
    marks = indices.op("OneHot", depth, g.tape.constant([0, 1], np.float32), axis=axis) > 0
    return None, None, where(marks, 0, g).sum().unsqueeze(0).op("Concat", where(marks, g, 0).sum().unsqueeze(0), axis=0)


@rule("Trilu")
def trilu(g: Var, y: Var, x: Var, k: Var | None = None, *, upper: int) -> Var:
    return g.op("Trilu", k, upper=upper)


@rule("ReverseSequence")
def reverse_sequence(g: Var, y: Var, x: Var, lengths: Var, *, batch_axis: int, time_axis: int) -> Var:
    return g.op("ReverseSequence", lengths, batch_axis=batch_axis, time_axis=time_axis)
