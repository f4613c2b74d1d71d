"""Winograd's tiles in a step's convolutions: which size suits the data, and whether their rounding does harm.

A tile mixes its pixels, so each result carries the rounding of the largest, and any NaN. A step therefore measures each
image and each gradient that goes into tiles. If one has outliers, its loss is NaN, and it is taken again without tiles.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxloom.compiler.lowering.trained_tiles import suits_tiles
from onnxloom.composites.facts import Facts
from onnxloom.graph.builder import make_attribute
from onnxloom.graph.model import PRIVATE, Model, Node, ValueInfo
from onnxloom.opset.schemas import attribute_value
from onnxloom.training.loss.arithmetic import Arithmetic, builder_beside
from onnxloom.values import TensorType

_CONVOLUTIONS = ("TrainedConv", "ConvInputGradient", "ConvFilterGradient")
# The limit on an image's largest pixel over each of the others, on average. Those of a ResNet stay under 100.
_WIDEST_RATIO = 1024
# Filters that are all zeros still have a gradient to spoil.
_LEAST_FACTOR = 1e-6
_TINY = float(np.finfo(np.float32).tiny)


def without_tiles(step: Model) -> Model:
    nodes = (_with_attribute(node, "may_tile", 0) if _is_convolution(node) else node for node in step.graph.nodes)
    return replace(step, graph=replace(step.graph, nodes=tuple(nodes)))


def with_usual_sizes(step: Model, usual: Mapping[str, TensorType]) -> Model:
    """The step still takes any size. But the tiles that suit a photograph cost more than they save on a thumbnail.

    `usual` has the types of the inputs that take examples, with no size left open.
    """
    graph = step.graph
    inputs = tuple(ValueInfo(info.name, usual.get(info.name, info.type)) for info in graph.inputs)
    facts = Facts(replace(graph, inputs=inputs))

    def with_sizes(node: Node) -> Node:
        sizes = (facts.shape(node.inputs[0]) or ())[2:] if _is_convolution(node) else ()
        if not sizes or not all(isinstance(size, int) for size in sizes):
            return node
        # Powers of two, so that fits on images of about one size share their cached code.
        return _with_attribute(node, "usual_sizes", [1 << (size - 1).bit_length() for size in sizes])

    return replace(step, graph=replace(graph, nodes=tuple(map(with_sizes, graph.nodes))))


def with_checked_tiles(model: Model) -> Model:
    """`model` gives a loss first, and then gradients. The loss becomes NaN where outliers go into tiles."""
    graph, facts = model.graph, Facts(model.graph)
    builder = builder_beside(graph)
    calc = Arithmetic(builder, np.dtype(np.float32))
    ratios: dict[tuple[str, str, int], str] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes.append(node)
        for images, channel_axis in _tiled_operands(node, facts):
            if (operand := (images, node.inputs[1], channel_axis)) not in ratios:
                ratios[operand] = _ratio(calc, *operand)
        # Each is measured at once, so that it need not be kept any longer.
        nodes += builder.nodes
        builder.nodes.clear()
    if not ratios:
        return model
    loss, *others = graph.outputs
    is_even = calc("Less", calc("Max", *ratios.values()), _WIDEST_RATIO)
    checked = calc("Where", is_even, loss.name, calc("CastLike", np.nan, loss.name))
    graph = replace(
        graph,
        nodes=(*nodes, *builder.nodes),
        outputs=(replace(loss, name=checked), *others),
        initializers={**graph.initializers, **builder.initializers},
    )
    return replace(model, graph=graph)


def _tiled_operands(node: Node, facts: Facts) -> list[tuple[str, int]]:
    """The images that the node may take in tiles, each with the axis of the filters that counts its channels."""
    if not _is_convolution(node):
        return []
    shape = facts.shape(node.inputs[1]) or ()
    steps = [step for name in ("strides", "dilations") for step in attribute_value(node, name, None) or ()]
    if not suits_tiles(shape, steps, attribute_value(node, "group", 1)):
        return []
    if node.op_type == "ConvFilterGradient":
        return [(node.inputs[0], 0), (node.inputs[2], 1)]
    return [(node.inputs[0], 1 if node.op_type == "TrainedConv" else 0)]


def _ratio(calc: Arithmetic, images: str, filters: str, channel_axis: int) -> str:
    """The mean of an image's largest pixel over each that is not zero, for the image where that is highest.

    Each channel counts by the size of its weights, so that one in large units does not hide the outliers of another.
    """
    if channel_axis:
        filters = calc("ReduceL1", filters, calc.integers([0]))
    factors = calc("Max", calc("ReduceL1", filters, calc.integers([1 - channel_axis, 2, 3])), _LEAST_FACTOR)
    terms = calc("Mul", images, calc("Reshape", factors, calc.integers([-1, 1, 1])))
    pixels = calc("Flatten", calc("ReduceL1", terms, calc.integers([1])))
    along = calc.integers([1])
    is_zero = calc("Less", pixels, _TINY)
    ratios = calc("Where", is_zero, 0, calc("Div", calc("ReduceMax", pixels, along), pixels))
    counts = calc("ReduceSum", calc("Where", is_zero, 0, 1), along)
    return calc("ReduceMax", calc("Div", calc("ReduceSum", ratios, along), calc("Max", counts, 1)), keepdims=0)


def _is_convolution(node: Node) -> bool:
    return node.is_op(*_CONVOLUTIONS, domain=PRIVATE)


def _with_attribute(node: Node, name: str, value: object) -> Node:
    return replace(node, attributes={**node.attributes, name: make_attribute(value)})
