"""Which values a gradient can pass between, judged by operators and names alone."""

from collections.abc import Callable, Iterable, Sequence

from onnxloom.graph.model import Node
from onnxloom.opset.traits import Trait, has_trait

# These look at the shape or type of their inputs from this position on, and not at the numbers.
_FIRST_UNREAD = {
    **dict.fromkeys(("Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike", "SequenceLength"), 0),
    "OptionalHasElement": 0,
    "CastLike": 1,
}
Reads = Callable[[Node], Sequence[str]]


def is_mask(node: Node) -> bool:
    """Whether the node's discrete results are of the kinds with which rules pick where a gradient goes."""
    return has_trait(node, Trait.COMPARES) or node.is_op("Dropout", "MaxPool", "TopK") or any(node.subgraphs)


def numbers_read(node: Node) -> Sequence[str]:
    """The values whose numbers matter to `node`."""
    return _reads(node, numbers_read)


def carriers(node: Node) -> Sequence[str]:
    """The values to which `node` can hand a gradient."""
    return () if has_trait(node, Trait.DECIDES) else _reads(node, carriers)


def _reads(node: Node, reads: Reads) -> list[str]:
    names = list(filter(None, node.inputs[: None if node.domain else _FIRST_UNREAD.get(node.op_type)]))
    for graph in node.subgraphs:
        reached = upstream(graph.nodes, graph.output_names, reads)
        names += (name for name in graph.outer_names if name in reached)
    return names


def upstream(nodes: Sequence[Node], names: Iterable[str], reads: Reads = carriers) -> set[str]:
    """`names`, and the values that their gradients can reach."""
    reached = set(names)
    for node in reversed(nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(reads(node))
    return reached


def downstream(nodes: Sequence[Node], names: Iterable[str]) -> set[str]:
    """`names`, and the values whose gradients can reach them."""
    reached = set(names)
    for node in nodes:
        if not reached.isdisjoint(carriers(node)):
            reached.update(filter(None, node.outputs))
    return reached
