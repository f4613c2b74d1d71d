"""Finds the class labels that name the columns of a classifier's probabilities."""

from typing import TypeAlias

from onnxloom.graph.model import ML, Graph, Node
from onnxloom.opset.ml_attributes import class_labels_of
from onnxloom.opset.traits import Trait, has_trait, source_of
from onnxloom.passes.zipmap import zipmap_labels

Labels: TypeAlias = tuple[int | str, ...]


def class_labels(graph: Graph) -> dict[str, Labels]:
    """The labels of each output that may hold a column per class. They apply only if their number fits."""
    by_source: dict[str, Labels] = {}
    for name in graph.output_names:
        node = graph.producers.get(_source(graph, name))
        if node is not None:
            by_source |= _classified(graph, node)
    distinct = set(by_source.values())
    labels = {}
    for name in graph.output_names:
        if found := by_source.get(_source(graph, name)):
            labels[name] = found
        elif len(distinct) == 1 and "prob" in name.lower():
            # Ensembles compute their probabilities apart from the scores that choose the label.
            (labels[name],) = distinct
    return labels | zipmap_labels(graph)


def _source(graph: Graph, name: str) -> str:
    return source_of(graph, name, Trait.KEEPS_COLUMNS)


def _classified(graph: Graph, node: Node) -> dict[str, Labels]:
    """If `node` picks a label: the value that holds a score for each class, and the labels."""
    if has_trait(node, Trait.CLASSIFIES) and len(node.outputs) == 2:
        labels = class_labels_of(node)
        # Without calibration, a support vector machine scores pairs of classes.
        pairs = "support_vectors" in node.attributes and "prob_a" not in node.attributes and len(labels) > 2
        return {} if pairs else {node.outputs[1]: labels}
    if node.is_op("ArrayFeatureExtractor", domain=ML) or node.is_op("Gather"):
        classes, chooser = _source(graph, node.inputs[0]), graph.producers.get(_source(graph, node.inputs[1]))
        if classes in graph.initializers and chooser is not None and chooser.is_op("ArgMax"):
            constant = graph.constant(classes)
            if constant.ndim == 1 and constant.dtype.kind in "Oiu":
                return {_source(graph, chooser.inputs[0]): tuple(constant.tolist())}
    return {}
