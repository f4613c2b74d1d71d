"""A support vector classifier of two classes, whose exported scores are those of the other class."""

import onnx
from onnx import helper

from onnxloom.graph.model import ML
from onnxloom.verification.mending.protos import fresh_name, splice

_BINARY = 2


def with_svm_signs_turned(proto: onnx.ModelProto) -> onnx.ModelProto | None:
    """None if the model has no such classifier. The labels are right, and stay as they are."""
    mended = onnx.ModelProto.FromString(proto.SerializeToString())
    machines = [node for node in mended.graph.node if _gives_one_decision(node)]
    if len(machines) != 1:
        return None
    outputs = machines[0].output
    scores, outputs[1] = outputs[1], fresh_name(mended, "decisions")
    splice(mended, [helper.make_node("Neg", [outputs[1]], [scores])])
    return mended


def _gives_one_decision(node: onnx.NodeProto) -> bool:
    if (node.domain, node.op_type) != (ML, "SVMClassifier"):
        return False
    sizes = {attribute.name: len(attribute.ints) + len(attribute.floats) for attribute in node.attribute}
    return sizes.get("vectors_per_class") == _BINARY and not sizes.get("prob_a")
