"""Which nodes a pass may move, merge or run ahead of time."""

from collections.abc import Collection
from typing import TypeAlias

from onnxloom.graph.model import Node
from onnxloom.opset.randomness import may_draw
from onnxloom.opset.schemas import schema_of

OwnOperators: TypeAlias = Collection[tuple[str, str]]


def is_pure(node: Node, own_operators: OwnOperators) -> bool:
    """Whether the same inputs are known to give the same outputs. Nothing is known of a user's own operator."""
    if (node.domain, node.op_type) in own_operators or schema_of(node) is None or may_draw(node):
        return False
    inner = (inner for graph in node.subgraphs for inner in graph.nodes)
    return not node.is_op("Gradient", domain="ai.onnx.preview.training") and all(
        is_pure(n, own_operators) for n in inner
    )
