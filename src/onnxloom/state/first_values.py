"""What a state is before the first run: empty where it grows, and otherwise zeros that fit the feeds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxloom.composites.facts import Facts
from onnxloom.dims import Dim, Size, evaluate, symbols_of
from onnxloom.dims.algebra import broadcast_parts
from onnxloom.errors import FeedError, quoted
from onnxloom.executable.feeds import checked_feeds
from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.limits import check_tensor_size
from onnxloom.opset.schemas import attribute_value
from onnxloom.passes.prune import prune
from onnxloom.state.updates import TOKEN_AXIS, Update, sliding_window, token_shape
from onnxloom.values import NO_NAMES, STRING, SequenceType, TensorType, Value


class FedSizes:
    """The `symbols` that stand for sizes of the inputs from which the next state is computed.

    `batch` is the first size of the first of those inputs.
    """

    def __init__(self, graph: Graph, pairs: Mapping[str, str], facts: Facts) -> None:
        updating = prune(replace(graph, inputs=(), outputs=tuple(map(ValueInfo, pairs.values()))))
        needed = set(updating.outer_names).difference(pairs)
        self._inputs = [info for info in graph.inputs if info.name in needed and isinstance(info.type, TensorType)]
        shapes = [facts.shape(info.name) or () for info in self._inputs]
        self._places = [
            (size.name, number, axis)
            for number, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if isinstance(size, Dim) and size.name
        ]
        self.symbols = frozenset(name for name, _, _ in self._places)
        self.batch: Size | None = next((shape[0] for shape in shapes if shape and self.tell(shape[0])), None)

    def tell(self, size: Size) -> bool:
        return symbols_of(size) <= self.symbols

    def of(self, feeds: Mapping[str, Value]) -> dict[str, int]:
        """Where a model gives one name to sizes that differ, the largest."""
        arrays, values = checked_feeds(self._inputs, feeds), dict[str, int]()
        for name, number, axis in self._places:
            values[name] = max(values.get(name, 0), arrays[number].shape[axis])
        return values


class FirstValue(NamedTuple):
    """Zeros of `shape`, unless the model has a `default` for the input."""

    info: ValueInfo
    shape: tuple[Size, ...] | None = None
    default: Value = None

    def make(self, sizes: Mapping[str, int]) -> Value:
        declared = self.info.type
        if self.default is not None:
            return self.default
        if isinstance(declared, SequenceType):
            return []
        if not isinstance(declared, TensorType) or declared.dtype is None or self.shape is None:
            raise FeedError(f"The model does not say what shape {quoted(self.info.name)} has. Feed its first value.")
        shape = check_tensor_size([evaluate(size, sizes) for size in self.shape], declared.dtype)
        return np.full(shape, "", STRING) if declared.dtype == STRING else np.zeros(shape, declared.dtype)

    def check_batch(self, value: Value, sizes: Mapping[str, int]) -> None:
        """A later value must agree with the feeds wherever the first one does."""
        for axis, (size, held) in enumerate(zip(self.shape or (), getattr(value, "shape", ()), strict=False)):
            if isinstance(size, Dim) and (needed := evaluate(size, sizes)) != held:
                raise FeedError(
                    f"The state {quoted(self.info.name)} has the size {held:,} on axis {axis}, and these feeds need"
                    f" {needed:,}. To change a stream's batch, call reset(), or feed a state for the new one."
                )


def first_value(
    graph: Graph, past: str, present: str, update: Update | None, facts: Facts, fed: FedSizes
) -> FirstValue:
    info = graph.inputs[graph.input_names.index(past)]
    if past in graph.initializers:
        return FirstValue(info, default=graph.constant(past))
    if (shape := facts.shape(past)) is None:
        return FirstValue(info)
    after = facts.shape(present) or ()
    nexts: tuple[Size | None, ...] = after if len(after) == len(shape) else (None,) * len(shape)
    sizes = [_size_from_feeds(size, following, fed) for size, following in zip(shape, nexts, strict=True)]
    if update and (new := token_shape(update, facts)) and len(new) == len(shape):
        sizes = [own if fed.tell(own) else size for own, size in zip(new, sizes, strict=True)]
    for axis, tokens in _first_tokens(update, len(shape)).items():
        sizes[axis] = shape[axis] if isinstance(shape[axis], int) else tokens
    if fed.batch is not None and not any(isinstance(size, Dim) and size == fed.batch for size in sizes):
        for axis in (axis for axis, size in enumerate(sizes) if size is None):
            names = [_declared_size(graph, name, axis) for name in (past, present)]
            is_kept = nexts[axis] == shape[axis] or (names[0] is not None and names[0] == names[1])
            if is_kept or (names[0] is None and isinstance(fed.batch, Dim)):
                sizes[axis] = fed.batch
                break
    return FirstValue(info, tuple(0 if size is None else size for size in sizes))


def _size_from_feeds(size: Size, following: Size | None, fed: FedSizes) -> Size | None:
    """`following` is what the size becomes in a run."""
    if isinstance(size, int):
        return size
    parts = () if following is None else broadcast_parts(following)
    if following is not None and size not in parts and size.symbols <= symbols_of(following):
        return 0
    # A count of new tokens is no first size, so only a size that a run keeps may come from the output.
    kept = parts if size in parts else ()
    return next((known for known in (size, *kept) if fed.tell(known)), None)


def _first_tokens(update: Update | None, rank: int) -> dict[int, int]:
    """The axis of tokens, where the node tells it, and how many places it starts with."""
    if update is None:
        return {}
    node = update.node
    if node.is_op("Concat", "TensorScatter"):
        return {attribute_value(node, "axis", 1) % rank: 0}
    return {TOKEN_AXIS: sliding_window(node) or 0} if rank == 4 else {}


def _declared_size(graph: Graph, name: str, axis: int) -> int | str | None:
    declared = graph.declared_types.get(name)
    shape = declared.shape if isinstance(declared, TensorType) else None
    size = shape[axis] if shape and axis < len(shape) else None
    return None if size in NO_NAMES or size == -1 else size
