"""The ai.onnx.ml operators, differentiated with respect to their inputs through their standard forms."""

from typing import NoReturn

from onnxloom.gradients.registry import Expansion, Step, rules
from onnxloom.graph.builder import GraphBuilder
from onnxloom.graph.model import ML, ValueInfo
from onnxloom.opset.schemas import newest_opsets
from onnxloom.passes.expand_ml import expand_ml_node
from onnxloom.values import TensorType

_FEATURES = ("ArrayFeatureExtractor", "FeatureVectorizer", "Imputer", "Normalizer", "Scaler")
_PREDICTORS = ("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor")


@rules(*_FEATURES, *_PREDICTORS, domain=ML)
def expand(step: Step) -> Expansion:
    tape, node = step.tape, step.node
    builder = GraphBuilder({"": tape.opset, ML: node.version}, tape.names)
    types = [
        t if isinstance(t := tape.facts.loose_type(name), TensorType) else TensorType(None) for name in node.inputs
    ]
    outputs = expand_ml_node(node, builder, types, tree_scores=_no_trees)
    if outputs is None:
        raise ValueError("it has no standard form for inputs of these types and shapes")
    for inner in builder.nodes:
        if inner.domain not in newest_opsets():
            raise ValueError(f"its {inner.op_type} step has no gradient")
    return Expansion(tape.inline(builder.graph([], list(map(ValueInfo, outputs)))))


def _no_trees(*_: object) -> NoReturn:
    raise ValueError("trees have no gradient")
