"""Runs a model with its ai.onnx.ml nodes rewritten as standard operators."""

from dataclasses import replace

import onnxloom
from onnxloom.forests.table import decode_trees
from onnxloom.forests.walker import tree_scores
from onnxloom.graph.builder import GraphBuilder, Names
from onnxloom.opset.prepare import prepare_model
from onnxloom.passes.expand_ml import EXPANSIONS, expand_ml_node
from onnxloom.runtime.planner import Planner
from onnxloom.values import TensorType


def run_expanded(proto, feeds, trainable=False):
    """The outputs, and the operators of the nodes that had no expansion."""
    graph = prepare_model(proto).graph
    candidates = [node for node in graph.nodes if (node.domain, node.op_type) in EXPANSIONS]
    names = list({name for node in candidates for name in node.inputs})
    found = onnxloom.InferenceSession(proto, engine="numpy").run(names, feeds) if names else []
    # The number of rows is left open.
    types = {
        n: TensorType(v.dtype, (None, *v.shape[1:]) if v.ndim > 1 else v.shape)
        for n, v in zip(names, found, strict=True)
    }
    builder, operators, left = GraphBuilder({"": 21, "test": 1}, Names(graph)), {}, []

    def raw_scores(builder, node, x):
        op_type, table = f"Forest{len(operators)}", decode_trees(node)
        operators["test", op_type] = lambda rows: tree_scores(table, rows)
        return builder.op(op_type, x, domain="test")

    weight = (lambda name, values: builder.constant(values, stem=name)) if trainable else None
    for node in graph.nodes:
        results = None
        if node in candidates:
            input_types = [types[name] for name in node.inputs]
            results = expand_ml_node(node, builder, input_types, tree_scores=raw_scores, weight=weight)
            left += [] if results else [node.op_type]
        if results is None:
            builder.nodes.append(node)
        else:
            for result, name in zip(results, node.outputs, strict=True):
                builder.alias(result, name)
    graph = replace(graph, nodes=tuple(builder.nodes), initializers={**graph.initializers, **builder.initializers})
    inputs = [feeds[name] if name in feeds else graph.constant(name) for name in graph.input_names]
    return Planner(operators).plan(graph).run(inputs), left
