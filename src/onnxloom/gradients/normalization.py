"""LayerNormalization. Its closed form holds one value of the input's size, where its composite's would hold two."""

from onnxloom.composites.normalization import layer_normalization, standardised, trailing_axes
from onnxloom.gradients.broadcasting import unbroadcast
from onnxloom.gradients.functions import expand_schema_body
from onnxloom.gradients.registry import Expansion, Gradients, SweepStep, rules
from onnxloom.opset.binding import keywords_for


@rules("LayerNormalization")
def layer_normalization_step(step: SweepStep) -> Gradients | Expansion:
    x, scale, *rest = step.inputs
    bias = next(iter(rest), None)
    if any(step.node.outputs[1:]) or x.dtype is None or x.dtype.itemsize < 4:
        return expand_schema_body(step)
    attributes = keywords_for(layer_normalization, step.node)
    axes = trailing_axes(x, attributes["axis"])
    z, _, inverse = standardised(x, axes, attributes["epsilon"])
    y = (z * scale).shaped_as(x)
    step.tape.replace(step.node, [(y + bias).shaped_as(x) if bias else y, None, None])
    g = step.seed()
    by_z = (g * scale).shaped_as(x)
    shift, slope = (terms.reduce("ReduceMean", axes, keep=True) for terms in (by_z, by_z * z))
    by_x = ((by_z - shift - z * slope) * inverse).shaped_as(x)
    return by_x, unbroadcast(g * z, scale), bias and unbroadcast(g, bias)
