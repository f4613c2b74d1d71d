"""One-against-one support vector classifiers, which have a decision for each pair of classes and no class scores."""

from dataclasses import replace

import numpy as np

from onnxloom.graph.builder import GraphBuilder, make_attribute
from onnxloom.graph.element_types import code_of
from onnxloom.graph.model import ML, Model, Node, ValueInfo
from onnxloom.opset.schemas import attribute_value
from onnxloom.training.loss.arithmetic import Arithmetic
from onnxloom.training.model.outputs import label_source

_FLOAT64 = np.dtype(np.float64)


def with_pair_probabilities(model: Model) -> Model:
    """If the label is the vote of an SVM with no probabilities, the model with some: each decision is a logit.

    Such a node's own scores are no guide, as their columns are pairs and do not follow its label.
    """
    graph = model.graph
    voters = {name: node for name in graph.output_names if (node := label_source(graph, name)) and _only_votes(node)}
    if not voters:
        return model
    label, voter = next(iter(voters.items()))
    n_pairs = len(attribute_value(voter, "rho", ()))
    platt = {"prob_a": make_attribute([-1.0] * n_pairs), "prob_b": make_attribute([0.0] * n_pairs)}
    attributes = {key: value for key, value in voter.attributes.items() if key != "post_transform"} | platt
    nodes = tuple(replace(node, attributes=attributes) if node is voter else node for node in graph.nodes)
    outputs = (ValueInfo(label), ValueInfo(voter.outputs[1]))
    return replace(model, graph=replace(graph, nodes=nodes, outputs=outputs))


def _only_votes(node: Node) -> bool:
    is_pairwise = node.is_op("SVMClassifier", domain=ML) and any(attribute_value(node, "vectors_per_class", ()))
    return is_pairwise and len(node.outputs) == 2 and not attribute_value(node, "prob_a")


def pair_logits(builder: GraphBuilder, pairs: str, n_classes: int) -> str:
    """For each class, the log of its chance to beat every other, from the logits that the first of a pair wins."""
    calc = Arithmetic(builder, _FLOAT64)
    pairs = calc("Cast", pairs, to=code_of(_FLOAT64))
    first, second = (np.eye(n_classes)[side] for side in np.triu_indices(n_classes, 1))
    as_first = calc("MatMul", calc("Softplus", calc("Neg", pairs)), -first)
    return calc("Add", as_first, calc("MatMul", calc("Softplus", pairs), -second))
