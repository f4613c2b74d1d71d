"""Returns a classifier's probabilities as an array, not as a dict per row."""

from dataclasses import replace

import numpy as np

from onnxloom.graph.builder import make_node
from onnxloom.graph.model import ML, Graph, Node
from onnxloom.opset.ml_attributes import class_labels_of
from onnxloom.values import TensorType


def zipmap_labels(graph: Graph) -> dict[str, tuple[int | str, ...]]:
    """The class labels of each output that a ZipMap writes, directly or through Identity nodes."""
    labels: dict[str, tuple[int | str, ...]] = {}
    for node in graph.nodes:
        if node.is_op("ZipMap", domain=ML):
            labels[node.outputs[0]] = class_labels_of(node)
        elif node.is_op("Identity") and node.inputs[0] in labels:
            labels[node.outputs[0]] = labels[node.inputs[0]]
    return {name: labels[name] for name in graph.output_names if name in labels}


def strip_zipmaps(graph: Graph, opset: int) -> Graph:
    labels = zipmap_labels(graph)

    def strip(node: Node) -> Node:
        zips = node.is_op("ZipMap", domain=ML)
        return make_node("Identity", node.inputs, node.outputs, opset, name=node.name) if zips else node

    outputs = tuple(
        replace(info, type=TensorType(np.dtype(np.float32), (None, len(labels[info.name]))))
        if info.name in labels
        else info
        for info in graph.outputs
    )
    value_info = tuple(info for info in graph.value_info if isinstance(info.type, TensorType))
    return replace(graph, nodes=tuple(map(strip, graph.nodes)), outputs=outputs, value_info=value_info)
