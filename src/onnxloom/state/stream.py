"""Stream: runs of a session that pass their state on."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from onnxloom.dims import evaluate
from onnxloom.errors import FeedError, quoted
from onnxloom.executable.feeds import checked_feed
from onnxloom.executable.session import check_mapping, checked_names
from onnxloom.executable.stopping import run_stoppable
from onnxloom.state.caches import Cache, CacheGroup, move_to_new_buffers, with_spare_room
from onnxloom.state.layout import Layout
from onnxloom.values import Tensor, Value


class Step(NamedTuple):
    """`run` gives the values `outputs`, and `probe` the values `probes`. Both take feeds for the layout's graph."""

    outputs: tuple[str, ...]
    run: Callable[[Mapping[str, Value]], list[Value]]
    probes: tuple[str, ...]
    probe: Callable[[Mapping[str, Value]], list[Value]]


class Stream:
    """Made by `InferenceSession.stream`. Each state input is fed its output of the last run that succeeded."""

    def __init__(self, layout: Layout, step_for: Callable[[tuple[str, ...], frozenset[str]], Step]) -> None:
        """`step_for` takes the names that are asked for, and those that are fed."""
        self._layout, self._step_for = layout, step_for
        self._lock = threading.Lock()
        # By the inputs of the layout's graph: plain states, buffers, and the numbers of tokens held.
        self._kept: dict[str, Value] = {}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Value], run_options: Any = None
    ) -> list[Value]:
        """The values named; None gives the outputs that are no state. A state that is fed replaces the one kept."""
        check_mapping(input_feed)
        names = checked_names(output_names) or self._layout.graph.output_names
        step = self._step_for(names, frozenset(input_feed))
        with self._lock:
            results = self._advance(step, input_feed, run_options)
        # The caller may change what it gets, and the stream keeps the plain states.
        kept = self._layout.plain.values()
        return [copy.deepcopy(results[name]) if name in kept else results[name] for name in names]

    def reset(self) -> None:
        """Forgets the state, and frees its memory."""
        with self._lock:
            self._kept = {}

    @property
    def state(self) -> dict[str, Value]:
        """A copy of what the next run would be fed, by input. Feeding it to any stream goes on from here."""
        with self._lock:
            return copy.deepcopy(self._model_inputs())

    def __copy__(self) -> Stream:
        """It goes on from here by itself. Runs write into the buffers, so two streams can never share them."""
        twin = Stream(self._layout, self._step_for)
        with self._lock:
            if self._kept:
                twin._kept = self._loaded({}, {})
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Stream:
        return copy.copy(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A stream cannot be pickled. Pickle its `state`, and feed that to a new stream's first run.")

    def _model_inputs(self) -> dict[str, Value]:
        kept, layout = self._kept, self._layout
        if not kept:
            return {}
        values = {name: kept[name] for name in layout.plain}
        for group in layout.groups:
            held = _tokens_held(group, kept)
            values |= {cache.past: kept[cache.buffer][cache.places(0, held)] for cache in group.caches}
        return values

    def _advance(self, step: Step, given: Mapping[str, Value], run_options: Any) -> dict[str, Value]:
        layout = self._layout
        is_kept = self._kept and layout.first.keys().isdisjoint(given)
        sizes = layout.sizes.of(given) if layout.groups or not is_kept else {}
        kept = self._kept if is_kept else self._loaded(given, sizes)
        probed = dict(zip(step.probes, step.probe({**given, **kept}), strict=True)) if step.probes else {}
        saved: list[tuple[Tensor, Tensor]] = []
        for group in layout.groups:
            saved += _make_room(group, kept, evaluate(group.count, sizes), probed)
        feeds = {**given, **kept}
        try:
            values = (
                run_stoppable(step.run, feeds, run_options) if hasattr(run_options, "terminate") else step.run(feeds)
            )
            results = dict(zip(step.outputs, values, strict=True))
            following = kept | {name: results[output] for name, output in layout.plain.items()}
            for group in layout.groups:
                if group.held and group.length:
                    following[group.held] = _counter(group.next_length(results[group.length]))
        except BaseException:
            for places, tokens in saved:
                places[...] = tokens
            raise
        self._kept = following
        return results

    def _loaded(self, given: Mapping[str, Value], sizes: Mapping[str, int]) -> dict[str, Value]:
        """New buffers for the state that is fed, or else kept, or else the first."""
        layout, values = self._layout, self._model_inputs()
        for name, first in layout.first.items():
            if name in given:
                values[name] = checked_feed(first.info, given[name])
            elif name not in values:
                values[name] = first.make(sizes)
        kept = {name: values[name] for name in layout.plain}
        for group in layout.groups:
            leader = group.caches[0]
            held = values[leader.past].shape[leader.axis]
            for cache in group.caches:
                if (tokens := values[cache.past].shape[cache.axis]) != held:
                    raise FeedError(f"{quoted(leader.past)} has {held:,} tokens, and {quoted(cache.past)} {tokens:,}.")
                kept[cache.buffer] = values[cache.past]
            move_to_new_buffers(group, kept, held, held)
            if group.held:
                kept[group.held] = _counter(held)
        return kept


def _counter(tokens: int) -> Tensor:
    """As a size, the compiler can follow it through the model's arithmetic on shapes."""
    return np.empty((tokens, 0), np.uint8)


def _room(cache: Cache, kept: Mapping[str, Value]) -> int:
    return kept[cache.buffer].shape[cache.axis]


def _tokens_held(group: CacheGroup, kept: Mapping[str, Value]) -> int:
    return len(kept[group.held]) if group.held else _room(group.caches[0], kept)


def _make_room(
    group: CacheGroup, kept: dict[str, Value], count: int, probed: Mapping[str, Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Enlarges the buffers if a run needs that. Gives the places held that it may overwrite, each with a copy."""
    held = _tokens_held(group, kept)
    writes = group.writes(held, count, probed)
    # These differ only if the last move was interrupted.
    first, last = _room(group.caches[0], kept), _room(group.caches[-1], kept)
    if group.held and (first != last or max(writes.room, 1) > first):
        move_to_new_buffers(group, kept, held, with_spare_room(writes.room))
    if writes.start >= held:
        return []
    endangered = (kept[cache.buffer][cache.places(writes.start, writes.stop)] for cache in group.caches)
    return [(places, places.copy()) for places in endangered]
