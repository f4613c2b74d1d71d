"""Which of a model's values are its scores, its predicted label and its class labels."""

from dataclasses import dataclass

import numpy as np

from onnxloom.errors import listed, quoted
from onnxloom.graph.model import Graph, Node
from onnxloom.opset.ml_attributes import class_labels_of
from onnxloom.opset.traits import Trait, has_trait, source_of
from onnxloom.passes.zipmap import zipmap_labels
from onnxloom.training.errors import TrainingError
from onnxloom.values import STRING, Tensor, TensorType, is_float

_COPIES = Trait.COPIES, Trait.RESHAPES


@dataclass(frozen=True, eq=False)
class Outputs:
    """`label` is the output that predicts one of `classes`, which stand in the order of the scores' columns."""

    scores: str
    label: str | None = None
    classes: Tensor | None = None


def find_outputs(graph: Graph, output_name: str | None = None) -> Outputs:
    """The scores are `output_name`, or the first float output, or those behind the predicted label."""
    check_value(graph, output_name)
    decisions = {name: found for name in graph.output_names if (found := _decision(graph, name))}
    zipped = zipmap_labels(graph)
    decision = decisions.get(output_name or "") or next(iter(decisions.values()), None)
    usual = default_output(graph) or (decision.scores if decision else None)
    scores = usual if output_name is None or output_name in decisions else output_name
    if not scores:
        raise TrainingError(f"None of the model's outputs ({listed(graph.output_names)}) holds floats. Name a value.")
    classes = _as_labels(zipped[scores]) if scores in zipped else decision.classes if decision else None
    if scores in zipped:
        scores, usual = (_before_zipmap(graph, name or "") for name in (scores, usual))
    has_label = decision is not None and decision.classes is not None and scores == usual
    return Outputs(scores, decision.label if decision and has_label else None, classes)


def check_value(graph: Graph, name: str | None) -> None:
    if name is not None and name not in graph.local_names:
        raise TrainingError(f"The model has no value {quoted(name)}. Its outputs are {listed(graph.output_names)}.")


def default_output(graph: Graph) -> str | None:
    """The first output that holds floats or class probabilities."""
    zipped = zipmap_labels(graph)
    return next(
        (n for n in graph.output_names if n in zipped or (_is_float(graph, n) and not _decision(graph, n))), None
    )


def _is_float(graph: Graph, name: str) -> bool:
    declared = graph.declared_types.get(name, TensorType(None))
    return isinstance(declared, TensorType) and (declared.dtype is None or is_float(declared.dtype))


def label_source(graph: Graph, label: str) -> Node | None:
    """The ai.onnx.ml classifier whose predicted label is `label`."""
    name = source_of(graph, label, *_COPIES)
    node = graph.producers.get(name)
    return node if node and has_trait(node, Trait.CLASSIFIES) and name == node.outputs[0] else None


def _decision(graph: Graph, label: str) -> Outputs | None:
    """What `label` is chosen from, if it is a classifier's choice."""
    if node := label_source(graph, label):
        return Outputs(node.outputs[1], label, _class_labels(node))
    node, classes = graph.producers.get(source_of(graph, label, *_COPIES)), None
    if node and node.op_type in ("ArrayFeatureExtractor", "Gather"):
        table = constant_value(graph, node.inputs[0])
        classes = None if table is None else _as_labels(table.reshape(-1).tolist())
        node = None if table is None else graph.producers.get(source_of(graph, node.inputs[1], *_COPIES))
    return Outputs(node.inputs[0], label, classes) if node and node.is_op("ArgMax") else None


def _class_labels(node: Node) -> Tensor | None:
    return _as_labels(labels) if (labels := class_labels_of(node)) else None


def _as_labels(labels: tuple[int | str, ...] | list[int | str]) -> Tensor:
    return np.array(labels, STRING if labels and isinstance(labels[0], str) else None)


def _before_zipmap(graph: Graph, name: str) -> str:
    while (node := graph.producers.get(name)) and node.op_type in ("Identity", "ZipMap"):
        name = node.inputs[0]
    return name


def constant_value(graph: Graph, name: str) -> Tensor | None:
    """The value of an initializer or a Constant node, seen through copies."""
    name = source_of(graph, name, Trait.COPIES)
    if name in graph.initializers:
        return graph.constant(name)
    node = graph.producers.get(name)
    if node is None or not node.is_op("Constant") or "sparse_value" in node.attributes:
        return None
    return next((np.asarray(attribute.value) for attribute in node.attributes.values()), None)
