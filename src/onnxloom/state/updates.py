"""Finds the node that writes new tokens into a cache, and has it write them into a buffer with room."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx import TensorProto

from onnxloom.composites.facts import Facts
from onnxloom.composites.tape import COMPOSITE_OPSET
from onnxloom.dims import Size
from onnxloom.graph.builder import GraphBuilder, Names, make_node
from onnxloom.graph.element_types import HALVES, code_of
from onnxloom.graph.model import MICROSOFT, PRIVATE, Graph, Node, ValueInfo
from onnxloom.graph.order import ordered
from onnxloom.opset.schemas import attribute_value
from onnxloom.passes.purity import OwnOperators
from onnxloom.values import STRING, DType, TensorType

# GroupQueryAttention's past key and past value, its present ones, and the axis of their tokens.
PAST_INPUTS, PRESENT_OUTPUTS, TOKEN_AXIS = slice(3, 5), slice(1, 3), 2
# Its private twin has this one more.
_DROPPED_INPUT = 12


class Update(NamedTuple):
    """`node` reads the input `past` at `place` among its inputs, and gives the output `present`.

    If it `is_widened`, it does so in float32, with a Cast on either side.
    """

    past: str
    present: str
    node: Node
    place: int
    dtype: DType
    is_widened: bool


def find_updates(graph: Graph, pairs: Mapping[str, str], own: OwnOperators) -> dict[Node, list[Update]]:
    """By the node. `pairs` has the output for each input."""
    found: dict[Node, list[Update]] = {}
    for past, present in pairs.items():
        declared = graph.declared_types.get(past)
        if not isinstance(declared, TensorType) or declared.dtype in (None, STRING) or past in graph.initializers:
            continue
        assert declared.dtype is not None
        made, _ = _source(graph, present, declared.dtype)
        node = graph.producers.get(made)
        if node is None or (node.domain, node.op_type) in own:
            continue
        for place, name in enumerate(node.inputs):
            source, is_widened = _source(graph, name, declared.dtype)
            if source == past and _present_of(node, place) == made:
                found.setdefault(node, []).append(Update(past, present, node, place, declared.dtype, is_widened))
    return found


def _source(graph: Graph, name: str, dtype: DType) -> tuple[str, bool]:
    """The value behind any nodes that only rename it or widen 16-bit floats and back, and whether one widens."""
    lossless = {code_of(dtype), TensorProto.FLOAT} if dtype in HALVES else set()
    is_widened = False
    while node := graph.producers.get(name):
        if node.is_op("Cast") and attribute_value(node, "to") in lossless:
            is_widened |= attribute_value(node, "to") == TensorProto.FLOAT
        elif not node.is_op("Identity"):
            break
        name = node.inputs[0]
    return name, is_widened


def _present_of(node: Node, place: int) -> str | None:
    """The output that extends the input at `place`, if the node is one that updates a cache."""
    if node.is_op("Concat", "TensorScatter"):
        number = 0 if place == 0 and len(node.inputs) > 1 else None
    elif node.is_op("Attention"):
        number = {4: 1, 5: 2}.get(place)
    elif node.is_op("MultiHeadAttention", domain=MICROSOFT):
        number = {6: 1, 7: 2}.get(place)
    elif node.is_op("GroupQueryAttention", domain=MICROSOFT):
        number = {3: 1, 4: 2}.get(place)
    else:
        number = None
    return node.outputs[number] if number is not None and number < len(node.outputs) else None


def token_shape(update: Update, facts: Facts) -> tuple[Size, ...] | None:
    """That of the new tokens, with the cache's axes. Models often leave open what this tells, such as a head's size."""
    node = update.node
    if node.is_op("Concat", "TensorScatter"):
        return facts.shape(node.inputs[1])
    if node.is_op("Attention") or node.is_op("MultiHeadAttention", domain=MICROSOFT):
        # The past keys are at an even place, and the past values after them.
        shape = facts.shape(node.inputs[1 + update.place % 2]) or ()
        heads = attribute_value(node, "num_heads" if node.domain else "kv_num_heads")
        if len(shape) == 3 and heads:
            return shape[0], heads, shape[1], shape[2] // heads
        return shape if len(shape) == 4 else None
    if not node.is_op("GroupQueryAttention", domain=MICROSOFT):
        return None
    heads, tokens = attribute_value(node, "kv_num_heads"), node.inputs[update.place - 2]
    n_parts = heads if tokens else attribute_value(node, "num_heads") + 2 * heads
    shape = facts.shape(tokens or node.inputs[0]) or ()
    return (shape[0], heads, shape[1], shape[2] // n_parts) if len(shape) == 3 and n_parts > 0 else None


def can_attend_in_place(node: Node, updates: Sequence[Update]) -> bool:
    return node.is_op("GroupQueryAttention", domain=MICROSOFT) and len(updates) == 2


def sliding_window(node: Node) -> int | None:
    """That of a GroupQueryAttention whose cache holds only the last tokens."""
    slides = node.is_op("GroupQueryAttention", domain=MICROSOFT) and attribute_value(node, "sliding_window_cache")
    return max(attribute_value(node, "local_window_size"), 0) if slides else None


class Rewriter:
    """Collects the nodes that take the place of others. The values of the graph keep their names and meanings."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.builder = GraphBuilder({"": COMPOSITE_OPSET, PRIVATE: 1}, Names(graph))
        self._replaced: set[Node] = set()

    def prefix(self, buffer: str, length: str, axis: int) -> str:
        return self.builder.op("Prefix", buffer, length, domain=PRIVATE, axis=axis)

    def give(self, value: str, update: Update, name: str) -> None:
        """Makes `value`, which has the cache's type, the node's output `name`."""
        self._replaced.add(update.node)
        self.builder.alias(self.builder.op("Cast", value, to=TensorProto.FLOAT) if update.is_widened else value, name)

    def narrowed(self, tokens: str, update: Update) -> str:
        return self.builder.op("Cast", tokens, to=code_of(update.dtype)) if update.is_widened else tokens

    def attend_in_place(self, node: Node, buffers: Sequence[str], dropped: str = "") -> list[str]:
        """GroupQueryAttention on these buffers of keys and values. Gives their next values.

        A sliding cache's buffers lack each sequence's first `dropped` tokens.
        """
        inputs, outputs = list(node.inputs), list(node.outputs)
        inputs[PAST_INPUTS] = buffers
        if dropped:
            inputs += [""] * (_DROPPED_INPUT - len(inputs))
            inputs[_DROPPED_INPUT:] = [dropped]
        outputs[PRESENT_OUTPUTS] = [self.builder.names.fresh(name) for name in outputs[PRESENT_OUTPUTS]]
        made = make_node(node.op_type, inputs, outputs, 1, PRIVATE, node.name)
        self.builder.nodes.append(replace(made, attributes=node.attributes))
        return outputs[PRESENT_OUTPUTS]

    def finish(self, inputs: Iterable[ValueInfo], outputs: Iterable[ValueInfo]) -> Graph:
        graph, builder = self.graph, self.builder
        nodes = (*(node for node in graph.nodes if node not in self._replaced), *builder.nodes)
        initializers = {**graph.initializers, **builder.initializers}
        return ordered(
            replace(graph, nodes=nodes, inputs=tuple(inputs), outputs=tuple(outputs), initializers=initializers)
        )


def with_shared_caches(graph: Graph, donated: Mapping[str, str], own: OwnOperators) -> Graph:
    """For a caller who has bound presents to the memory of their pasts. Only new tokens are then written.

    The outputs keep their order, but not their names.
    """
    found = find_updates(graph, {past: present for present, past in donated.items()}, own)
    shared = {
        node: updates
        for node, updates in found.items()
        if can_attend_in_place(node, updates) and sliding_window(node) is None
    }
    if not shared:
        return graph
    rewriter, renamed = Rewriter(graph), dict[str, str]()
    for node, updates in shared.items():
        updates.sort(key=lambda update: update.place)
        buffers = rewriter.attend_in_place(node, [update.past for update in updates])
        for update, buffer, name in zip(updates, buffers, node.outputs[PRESENT_OUTPUTS], strict=True):
            rewriter.give(buffer, update, name)
            renamed[update.present] = buffer
    return rewriter.finish(graph.inputs, (ValueInfo(renamed.get(name, name)) for name in graph.output_names))
