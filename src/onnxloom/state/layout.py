"""Rewrites a graph for a stream: each cache becomes a buffer with spare room, and nodes see the tokens held."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxloom.composites.facts import Facts
from onnxloom.composites.registry import Composite
from onnxloom.composites.tape import COMPOSITE_OPSET, Tape
from onnxloom.dims import Size, symbols_of
from onnxloom.graph.builder import Names
from onnxloom.graph.model import MICROSOFT, Graph, Node, ValueInfo
from onnxloom.opset.axes import positive_axis
from onnxloom.opset.functions import composites
from onnxloom.opset.schemas import attribute_value
from onnxloom.passes.purity import OwnOperators
from onnxloom.state.caches import AttentionGroup, Cache, CacheGroup, ConcatGroup, ScatterGroup
from onnxloom.state.first_values import FedSizes, FirstValue, first_value
from onnxloom.state.one_token import with_last_token_only
from onnxloom.state.sliding import SlidingGroup
from onnxloom.state.updates import (
    PRESENT_OUTPUTS,
    TOKEN_AXIS,
    Rewriter,
    Update,
    can_attend_in_place,
    find_updates,
    sliding_window,
    token_shape,
)
from onnxloom.values import TensorType


class Layout(NamedTuple):
    """`graph` has all the values of the model, under their names. Its outputs are those that are no state.

    `plain` has the pairs that are no cache of a group, and `unchanged` the inputs whose outputs are mere placeholders.
    The `sliding` pairs are an exception: in `graph` their names stand for whole buffers.
    """

    graph: Graph
    groups: tuple[CacheGroup, ...]
    plain: dict[str, str]
    unchanged: tuple[str, ...]
    sliding: dict[str, str]
    first: dict[str, FirstValue]
    sizes: FedSizes


def lay_out(
    graph: Graph, pairs: Mapping[str, str], own: OwnOperators, last_only: str | None, *, is_branch: bool
) -> Layout:
    """The output `last_only`, if it has an axis of tokens, is computed for the last of them alone.

    In the branch of a merged decoder that extends the past, an encoder's keys and values have empty presents.
    """
    facts = Facts(graph)
    sizes = FedSizes(graph, pairs, facts)
    if last_only is not None:
        graph = with_last_token_only(graph, last_only, facts, own)
    graph = _with_concats_shown(graph, pairs, facts, own)
    found, maker = find_updates(graph, pairs, own), _GroupMaker(graph, facts, sizes)
    for node, updates in found.items():
        maker.add(node, sorted(updates, key=lambda update: update.place))
    updates_of = {update.past: update for updates in found.values() for update in updates}
    first = {past: first_value(graph, past, pairs[past], updates_of.get(past), facts, sizes) for past in pairs}
    groups = maker.finish()
    cached = {cache.past for group in groups for cache in group.caches}
    empty = (past for past, present in pairs.items() if 0 in (facts.shape(present) or ()) and past not in cached)
    unchanged = tuple(empty) if is_branch and found else ()
    plain = {past: present for past, present in pairs.items() if past not in cached and past not in unchanged}
    sliding_groups = (group for group in groups if isinstance(group, SlidingGroup))
    sliding = {cache.past: pairs[cache.past] for group in sliding_groups for cache in group.caches}
    inputs = (*(info for info in graph.inputs if info.name not in cached), *maker.inputs)
    outputs = (info for info in graph.outputs if info.name not in pairs.values())
    return Layout(maker.rewriter.finish(inputs, outputs), groups, plain, unchanged, sliding, first, sizes)


def _with_concats_shown(graph: Graph, pairs: Mapping[str, str], facts: Facts, own: OwnOperators) -> Graph:
    """The attention operators that join past and new tokens by themselves give way to their function bodies."""
    for op_type, domain in (("MultiHeadAttention", MICROSOFT), ("Attention", "")):
        nodes = [node for node in find_updates(graph, pairs, own) if node.is_op(op_type, domain=domain)]
        if not nodes:
            continue
        tape = Tape(COMPOSITE_OPSET, Names(graph), facts)
        tape.nodes += graph.nodes
        for node in nodes:
            entry, n_nodes = composites.find(node), len(tape.nodes)
            assert isinstance(entry, Composite)
            try:
                values = entry.expand(node, [tape.var(name) if name else None for name in node.inputs], is_body=True)
            except ValueError:  # It stays as it is, and a run will say what is wrong with it.
                continue
            label = node.name or node.op_type
            tape.nodes[n_nodes:] = [replace(part, name=f"{label}/{part.op_type}") for part in tape.nodes[n_nodes:]]
            tape.replace(node, [*values, *[None] * len(node.outputs)])
        # No value of the model may be pruned, since a run can ask for any.
        kept = tuple(map(ValueInfo, graph.producers))
        graph = replace(tape.finish(replace(graph, outputs=kept)), outputs=graph.outputs)
    return graph


class _GroupMaker:
    """An update that it cannot follow is left as it is, and its state is plain."""

    def __init__(self, graph: Graph, facts: Facts, sizes: FedSizes) -> None:
        self.rewriter = Rewriter(graph)
        self.groups: dict[object, CacheGroup] = {}
        self.inputs: list[ValueInfo] = []
        self._lengths: dict[CacheGroup, list[str]] = {}
        self._graph, self._facts, self._sizes, self._builder = graph, facts, sizes, self.rewriter.builder

    def add(self, node: Node, updates: Sequence[Update]) -> None:
        if any(self._facts.shape(update.past) is None for update in updates):
            return
        if can_attend_in_place(node, updates):
            count = self._count([node.inputs[1] or node.inputs[0]], 1)
            if count is None or any(len(self._shape(update)) != 4 for update in updates):
                return
            if (window := sliding_window(node)) is None:
                self._add_attention(node, updates, count)
            elif window and all(self._has_one_reader(update) for update in updates):
                self._add_sliding(node, updates, SlidingGroup(count, node.inputs[5:6], window=window))
        elif node.is_op("Concat") and len(updates) == 1:
            self._add_concat(node, *updates)
        elif node.is_op("TensorScatter") and len(updates) == 1:
            self._add_scatter(node, *updates)

    def finish(self) -> tuple[CacheGroup, ...]:
        for group, lengths in self._lengths.items():
            group.length = self._builder.op("Concat", *lengths, axis=0)
        return tuple(self.groups.values())

    def _add_concat(self, node: Node, update: Update) -> None:
        builder, axis = self._builder, self._axis(node, update)
        count = self._count(node.inputs[1:], axis)
        if count is None or self._room(update, axis) is not None:
            return
        group = self._group(ConcatGroup(count), can_grow=True)
        held, front = self._held(group), builder.constant([0], np.int64)
        new = builder.op("Concat", *node.inputs[1:], axis=axis) if len(node.inputs) > 2 else node.inputs[1]
        buffer = self._buffer(update, group, axis)
        # TensorScatter wants a batch in front, and the cache may have its tokens there.
        batches = (builder.op("Unsqueeze", x, front) for x in (buffer, self.rewriter.narrowed(new, update)))
        updated = builder.op("Squeeze", builder.op("TensorScatter", *batches, held, axis=axis + 1), front)
        length = builder.op("Add", held, builder.op("Shape", new, start=axis, end=axis + 1))
        self.rewriter.give(self.rewriter.prefix(updated, length, axis), update, node.outputs[0])
        self._lengths.setdefault(group, []).append(length)
        group.caches.append(Cache(update.past, buffer, updated, axis))

    def _add_attention(self, node: Node, updates: Sequence[Update], count: Size) -> None:
        builder, rooms = self._builder, {self._room(update, TOKEN_AXIS) for update in updates}
        if len(rooms) > 1:
            return
        (room,) = rooms
        group = self._group(AttentionGroup(count, node.inputs[5:7]), room, can_grow=room is None)
        if group.held and not group.length:
            total = builder.op("Cast", node.inputs[6], to=TensorProto.INT64)
            group.length = builder.op("Max", self._held(group), total)
        buffers = [self._buffer(update, group, TOKEN_AXIS) for update in updates]
        results = zip(self.rewriter.attend_in_place(node, buffers), node.outputs[PRESENT_OUTPUTS], strict=True)
        for update, buffer, (updated, name) in zip(updates, buffers, results, strict=True):
            seen = self.rewriter.prefix(updated, group.length, TOKEN_AXIS) if group.length else updated
            self.rewriter.give(seen, update, name)
            group.caches.append(Cache(update.past, buffer, updated, TOKEN_AXIS))

    def _add_sliding(self, node: Node, updates: Sequence[Update], new: SlidingGroup) -> None:
        group = self._group(new, (new.window, *(self._room(update, TOKEN_AXIS) for update in updates)), can_grow=False)
        assert isinstance(group, SlidingGroup)
        if group is new:
            group.dropped, group.extent = map(self._builder.names.fresh, ("tokens_dropped", "extent"))
            declared = self._graph.declared_types[updates[0].past]
            assert isinstance(declared, TensorType) and declared.shape is not None
            self.inputs.append(ValueInfo(group.dropped, TensorType(np.dtype(np.int64), declared.shape[:1])))
        buffers = [self._buffer(update, group, TOKEN_AXIS, group.dropped) for update in updates]
        made = self.rewriter.attend_in_place(node, buffers, group.dropped)
        for update, buffer, updated, name in zip(updates, buffers, made, node.outputs[PRESENT_OUTPUTS], strict=True):
            self.rewriter.give(updated, update, name)
            group.caches.append(Cache(update.past, buffer, updated, TOKEN_AXIS))

    def _has_one_reader(self, update: Update) -> bool:
        """Whether only the update reads the past, and only the caller the present, each through one Cast at most."""
        node, readers = update.node, self._readers
        read, made = node.inputs[update.place], node.outputs[update.place - 2]
        if readers[update.past] != 1 or readers[update.present] != 1:
            return False
        return readers[read] == readers[made] == 1 and (update.is_widened or (read, made) == update[:2])

    @cached_property
    def _readers(self) -> Counter[str]:
        return Counter((*(name for node in self._graph.nodes for name in node.reads), *self._graph.output_names))

    def _add_scatter(self, node: Node, update: Update) -> None:
        axis, starts = self._axis(node, update), tuple(filter(None, node.inputs[2:]))
        if (count := self._count(node.inputs[1:2], axis)) is None:
            return
        group = self._group(ScatterGroup(count, starts), self._shape(update)[axis], can_grow=False)
        buffer, new = self._buffer(update, group, axis), self.rewriter.narrowed(node.inputs[1], update)
        updated = self._builder.names.fresh(node.outputs[0])
        self._builder.nodes.append(replace(node, inputs=(buffer, new, *starts), outputs=(updated,)))
        self.rewriter.give(updated, update, node.outputs[0])
        group.caches.append(Cache(update.past, buffer, updated, axis))

    def _shape(self, update: Update) -> tuple[Size, ...]:
        return self._facts.shape(update.past) or ()

    def _axis(self, node: Node, update: Update) -> int:
        return positive_axis(attribute_value(node, "axis", 1), len(self._shape(update)))

    def _room(self, update: Update, axis: int) -> int | None:
        """The number of tokens, if the model fixes it."""
        return next((size for size in self._shape(update)[axis : axis + 1] if isinstance(size, int)), None)

    def _count(self, names: Sequence[str], axis: int) -> Size | None:
        """How many tokens these values have together, if the sizes of the feeds tell."""
        shapes = [self._facts.shape(name) or () for name in names]
        if any(len(shape) <= axis for shape in shapes):
            return None
        count = sum(shape[axis] for shape in shapes)
        return count if symbols_of(count) <= self._sizes.symbols else None

    def _group(self, new: CacheGroup, room: object = None, *, can_grow: bool) -> CacheGroup:
        group = self.groups.setdefault((type(new), new.count, new.probes, room), new)
        if group is new and can_grow:
            group.held = self._builder.names.fresh("tokens_held")
            self.inputs.append(ValueInfo(group.held, TensorType(np.dtype(np.uint8), (group.held, 0))))
        return group

    def _held(self, group: CacheGroup) -> str:
        assert group.held is not None
        return self._builder.op("Shape", group.held, end=1)

    def _buffer(self, update: Update, group: CacheGroup, axis: int, owner: str | None = None) -> str:
        """A new input, of which the past is the front. Those whose room changes have it named for their `owner`."""
        name, declared = self._builder.names.fresh(update.past), self._graph.declared_types[update.past]
        assert isinstance(declared, TensorType) and declared.shape is not None
        shape = list(declared.shape)
        for other, size in enumerate((token_shape(update, self._facts) or ())[: len(shape)]):
            # Kernels are quicker for knowing a size.
            if other != axis and isinstance(size, int):
                shape[other] = size
        if owner := owner or group.held:
            shape[axis] = f"room_for_{owner}"
        self.inputs.append(ValueInfo(name, replace(declared, shape=tuple(shape))))
        self._builder.alias(self.rewriter.prefix(name, self._held(group), axis) if group.held else name, update.past)
        return name
