"""A support vector classifier of two classes, whose exported scores are those of the other class."""

from dataclasses import replace

import onnx

from onnxloom.graph.builder import Names, make_node
from onnxloom.graph.model import ML, Model, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.verification.mending.splicing import OPSET, mended_with

_BINARY = 2


def with_svm_signs_turned(model: Model) -> onnx.ModelProto | None:
    """None if the model has no such classifier. The labels are right, and stay as they are."""
    machines = [node for node in model.graph.nodes if _gives_one_decision(node)]
    if len(machines) != 1:
        return None
    label, scores = machines[0].outputs
    decisions = Names(model.graph).fresh("decisions")
    machine = replace(machines[0], outputs=(label, decisions))
    return mended_with(model, [machine, make_node("Neg", [decisions], [scores], OPSET)])


def _gives_one_decision(node: Node) -> bool:
    if not node.is_op("SVMClassifier", domain=ML):
        return False
    return len(attribute_value(node, "vectors_per_class", ())) == _BINARY and not attribute_value(node, "prob_a")
