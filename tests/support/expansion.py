"""Runs a model with its ai.onnx.ml nodes replaced by their composites."""

from dataclasses import replace
from functools import partial

import onnxloom
from onnxloom.composites.facts import Facts
from onnxloom.composites.tape import COMPOSITE_OPSET, Tape
from onnxloom.forests.table import TREE_OPERATORS, decode_trees
from onnxloom.forests.walker import tree_scores
from onnxloom.graph.builder import Names
from onnxloom.graph.model import ML
from onnxloom.opset.functions import composites
from onnxloom.opset.prepare import prepare_model
from onnxloom.runtime.planner import Planner


def run_expanded(proto, feeds, trainable=False):
    """The outputs. If `trainable`, the stored weights are values, as they are in training."""
    graph = prepare_model(proto).graph
    chosen = [node for node in graph.nodes if (node.domain == ML or node.op_type == "CDist") and composites.find(node)]
    names = list({name for node in chosen for name in node.inputs})
    found = onnxloom.InferenceSession(proto, engine="numpy").run(names, feeds) if names else []
    tape = Tape(COMPOSITE_OPSET, Names(graph), Facts(graph))
    for name, value in zip(names, found, strict=True):
        # The number of rows is left open.
        tape.facts.declare(name, value.dtype, (None, *value.shape[1:]) if value.ndim > 1 else value.shape)
    tape.nodes += graph.nodes
    for node in chosen:
        trained = _weights(tape, node) if trainable else None
        tape.replace(node, composites.find(node).expand(node, tape.vars(node.inputs), trained=trained))
    expanded, nodes, operators = tape.finish(graph), [], {}
    for node in expanded.nodes:
        if node.op_type in TREE_OPERATORS:
            op_type = f"Forest{len(operators)}"
            operators["test", op_type] = partial(tree_scores, decode_trees(replace(node, domain=ML)))
            node = replace(node, op_type=op_type, domain="test", attributes={})
        nodes.append(node)
    inputs = [feeds[name] if name in feeds else graph.constant(name) for name in graph.input_names]
    return Planner(operators).plan(replace(expanded, nodes=tuple(nodes))).run(inputs)


def _weights(tape, node):
    stored = {name.removesuffix("_as_tensor"): attribute.value for name, attribute in node.attributes.items()}
    names = stored.keys() & {"offset", "scale", "coefficients", "intercepts", "rho", "base_values"}
    return {name: tape.constant(stored[name].reshape(-1), stored[name].dtype) for name in names}
