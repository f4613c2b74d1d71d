"""What the data tells a step's convolutions about Winograd's tiles: which size suits it, and whether any is safe."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxloom.composites.facts import Facts
from onnxloom.graph.builder import make_attribute
from onnxloom.graph.model import PRIVATE, Model, Node, ValueInfo
from onnxloom.values import Tensor, TensorType

_CONVOLUTIONS = ("TrainedConv", "ConvInputGradient", "ConvFilterGradient")
# The largest pixel over the first percentile is some hundreds in photographs and in noise.
_WIDEST_RANGE, _SMALL_SHARE = 1e5, 0.01
_SAMPLED_PIXELS = 1024


def has_outliers(values: Tensor) -> bool:
    """Whether a tile could drown pixels in the rounding of a neighbour, such as the 1e20 that marks missing data."""
    if values.dtype.kind != "f" or values.ndim < 2 or not values.size:
        return False
    sample = np.abs(values.flat[np.random.default_rng(0).integers(values.size, size=_SAMPLED_PIXELS)])
    sample = sample[sample > 0]
    if not sample.size:
        return False
    largest = max(float(np.nanmax(values)), -float(np.nanmin(values)))
    return largest > _WIDEST_RANGE * float(np.quantile(sample, _SMALL_SHARE, method="lower"))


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


def _is_convolution(node: Node) -> bool:
    return node.is_op(*_CONVOLUTIONS, domain=PRIVATE)


def _with_attribute(node: Node, name: str, value: object) -> Node:
    return replace(node, attributes={**node.attributes, name: make_attribute(value)})
