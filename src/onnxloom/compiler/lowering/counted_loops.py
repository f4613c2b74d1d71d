"""Gives a Loop that stacks its results a count that is a size, so that the stacks can be allocated before it runs."""

from dataclasses import replace

import numpy as np

from onnxloom.compiler.lowering.registry import validating
from onnxloom.graph.builder import GraphBuilder, make_attribute, make_node
from onnxloom.graph.model import Graph, Node, ValueInfo
from onnxloom.opset.subgraphs import check_subgraphs


def expand_counted_loop(node: Node, builder: GraphBuilder, *, conditional: bool) -> tuple[str, ...]:
    """A `conditional` loop first runs with no stacks, only to count its turns."""
    with validating():
        check_subgraphs(node)
    turns = _count_turns(node, builder) if conditional else node.inputs[0]
    zero = builder.constant([0])
    # An empty tensor carries the count as a size, which later native code can read from its shape.
    length = builder.op("Max", builder.op("Reshape", turns, builder.constant([1])), zero)
    carrier = builder.op("ConstantOfShape", builder.op("Concat", length, zero, axis=0))
    count = builder.op("Gather", builder.op("Shape", carrier), builder.constant(0))
    outputs = tuple(builder.names.fresh("loop") for _ in node.outputs)
    builder.nodes.append(replace(node, inputs=(count, "", *node.inputs[2:]), outputs=outputs))
    return outputs


def _count_turns(node: Node, builder: GraphBuilder) -> str:
    body: Graph = node.attributes["body"].value
    before, after = builder.names.fresh("turns"), builder.names.fresh("turns")
    counting = replace(
        body,
        nodes=(*body.nodes, make_node("Add", [before, builder.constant(np.int64(1))], [after], builder.opsets[""])),
        inputs=(*body.inputs, ValueInfo(before)),
        outputs=(*body.outputs[: len(node.inputs) - 1], ValueInfo(after)),
    )
    inputs = (*node.inputs, builder.constant(np.int64(0)))
    outputs = tuple(builder.names.fresh("loop") for _ in inputs[2:])
    builder.nodes.append(replace(node, inputs=inputs, outputs=outputs, attributes={"body": make_attribute(counting)}))
    return outputs[-1]
