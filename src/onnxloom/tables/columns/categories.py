"""Finds the categories that a model knows for each column of its inputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from onnxloom.graph.model import ML, Graph, Node, ValueInfo
from onnxloom.opset.traits import Trait, data_inputs, has_trait
from onnxloom.tables.columns.matching import width_of
from onnxloom.tables.columns.stored import Category, TextInput, refused_in, stored_columns
from onnxloom.values import STRING, TensorType

# An input's name, and the number of one of its columns.
Slot: TypeAlias = tuple[str, int]
Known: TypeAlias = dict[Slot, frozenset[Category]]

_ORDERS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_PRINTED_GAPS = ("nan", "None", "<NA>")
_CATEGORY_ATTRIBUTES = (
    "cats_strings",
    "cats_int64s",
    "keys_strings",
    "keys_int64s",
    "keys_floats",
    "keys_tensor",
    "classes_strings",
)


def known_categories(graph: Graph, inputs: Sequence[ValueInfo]) -> Known:
    """Those that the metadata lists, and those of the encoders that a column reaches unchanged."""
    known: dict[Slot, set[Category]] = defaultdict(set)
    for slot, node, categories in _encoders(graph, inputs):
        # An imputer of text finds its gaps with a table of one key.
        if node.op_type != "LabelEncoder" or len(categories) > 1:
            known[slot].update(categories)
    for info in inputs:
        for number, column in enumerate(stored_columns(info)):
            if column.categories is not None:
                known[info.name, number] = set(column.categories)
    return {slot: frozenset(categories) for slot, categories in known.items()}


def with_gap_texts(graph: Graph, inputs: Sequence[ValueInfo]) -> tuple[ValueInfo, ...]:
    """`inputs`, marked with the word under which an encoder knows the gaps that it was trained on.

    scikit-learn puts that category last, and the exporter writes it as Python prints it.
    """
    texts = [info for info in inputs if isinstance(info.type, TensorType) and info.type.dtype == STRING]
    words: dict[Slot, str] = {}
    for slot, _, categories in _encoders(graph, texts):
        if "" in categories:
            words.setdefault(slot, "")
        if categories[-1] in _PRINTED_GAPS:
            words.setdefault(slot, str(categories[-1]))

    def marked(info: ValueInfo) -> ValueInfo:
        if not any(word for (name, _), word in words.items() if name == info.name):
            return info
        own = tuple(words.get((info.name, number), "") for number in range(width_of(info) or 1))
        return TextInput(info.name, info.type, info.annotations, stored_columns(info), refused_in(info), own)

    return tuple(map(marked, inputs))


def _encoders(graph: Graph, inputs: Sequence[ValueInfo]) -> Iterator[tuple[Slot, Node, list[Category]]]:
    """Each column that reaches an encoder unchanged, with the encoder and its categories."""
    if not inputs or not any(key in node.attributes for node in graph.nodes for key in _CATEGORY_ATTRIBUTES):
        return
    origins = {info.name: [(info.name, number) for number in range(width_of(info) or 1)] for info in inputs}
    for node in graph.nodes:
        lists = (node.attributes[key].plain for key in _CATEGORY_ATTRIBUTES if key in node.attributes)
        # A gap is no category.
        listed = [
            item for own in lists for item in (own.tolist() if isinstance(own, np.ndarray) else own) if item == item
        ]
        if listed:
            yield from ((slot, node, listed) for slot in origins.get(node.inputs[0], ()))
        else:
            origins |= _moved(graph, node, origins)


def _moved(graph: Graph, node: Node, origins: dict[str, list[Slot]]) -> dict[str, list[Slot]]:
    """The input columns that each output of `node` holds, if it only moves or fills them."""
    reached = [origins[name] for name in data_inputs(node) if name in origins]
    if not reached:
        return {}
    slots, output = reached[0], node.outputs[0]
    constants = [graph.constant(name).ravel() for name in node.inputs[1:] if name in graph.initializers]
    along_columns = "axis" in node.attributes and node.attributes["axis"].value in (1, -1)
    test = graph.producers.get(node.inputs[0])
    clips = test is not None and test.is_op(*_ORDERS) and not origins.keys().isdisjoint(test.inputs)
    if node.is_op("Where") and clips:
        return {}
    fills = node.is_op("Imputer", domain=ML) or (node.is_op("Where") and len(reached) == 1)
    if fills or has_trait(node, Trait.COPIES, Trait.RESHAPES):
        return {output: slots}
    if node.is_op("Concat") and along_columns and len(reached) == len(node.inputs):
        return {output: [slot for part in reached for slot in part]}
    if node.is_op("Split") and along_columns and len(node.outputs) == len(slots):
        return {name: [slot] for name, slot in zip(node.outputs, slots, strict=True)}
    picks = node.is_op("ArrayFeatureExtractor", domain=ML) or (node.is_op("Gather") and along_columns)
    if picks and constants and np.all((-len(slots) <= constants[0]) & (constants[0] < len(slots))):
        return {output: [slots[number] for number in constants[0]]}
    if node.is_op("Slice") and len(constants) == len(node.inputs) - 1 == 3 and constants[2].tolist() in ([1], [-1]):
        return {output: slots[constants[0][0] : constants[1][0]]}
    return {}
