"""A head that reads the first token alone, as BERT's and ViT's do, needs the last layer's answer to that one only."""

from onnxloom.composites.facts import Facts
from onnxloom.graph.model import Graph, Node
from onnxloom.opset.schemas import attribute_value
from onnxloom.opset.traits import Trait, has_trait
from onnxloom.state.one_token import is_product_by_token, with_one_token
from onnxloom.training.loss.one_query import without_keys_and_values
from onnxloom.training.model.outputs import constant_value

_ACTIVATIONS = ("Gelu", "FastGelu", "BiasGelu", "QuickGelu")


def with_read_token_only(graph: Graph) -> Graph:
    """The types of its inputs must be known."""
    gathers = [(node, place) for node in graph.nodes if (place := _end_taken(graph, node)) is not None]
    whole, facts = graph, Facts(graph) if gathers else None
    for node, place in gathers:
        assert facts is not None
        tokens = node.inputs[0]
        if sum(tokens in other.reads for other in graph.nodes) == 1 and tokens not in graph.output_names:
            graph = with_one_token(graph, tokens, place, facts, lambda by: _is_by_token(graph, by, facts))  # noqa: B023
    return graph if graph is whole else without_keys_and_values(graph)


def _end_taken(graph: Graph, node: Node) -> int | None:
    """0 or -1, if it gathers that place of the second axis. Both stay right when the axis has one place."""
    is_on_tokens = node.is_op("Gather") and attribute_value(node, "axis") == 1
    place = constant_value(graph, node.inputs[1]) if is_on_tokens else None
    return int(place.item()) if place is not None and place.size == 1 and place.item() in (0, -1) else None


def _is_by_token(graph: Graph, node: Node, facts: Facts) -> bool:
    dtype = facts.dtype(node.inputs[0]) if node.inputs else None
    if dtype is None or dtype.kind in "iu":  # A Gather among quantized integers would stop their gradient.
        return False
    last = (-1, len(facts.shape(node.outputs[0]) or ()) - 1)
    if node.is_op("LayerNormalization", "Softmax"):
        return attribute_value(node, "axis") in last and not any(node.outputs[1:])
    if node.is_op("Dropout"):
        masks = set(node.outputs[1:]) - {""}
        return all(masks.isdisjoint(other.reads) for other in graph.nodes)
    if node.is_op("ReduceMean"):
        axes = constant_value(graph, node.inputs[1]) if any(node.inputs[1:]) else attribute_value(node, "axes")
        return axes is not None and len(axes) == 1 and axes[0] in last and attribute_value(node, "keepdims") == 1
    if node.is_op("Transpose") or (node.is_op("Reshape") and len(node.inputs) == 2):
        return True
    return has_trait(node, Trait.ELEMENTWISE) or node.op_type in _ACTIVATIONS or is_product_by_token(node, facts)
