"""Caches that lie in buffers with spare room, and what a stream must know before a run writes to them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from onnxloom.dims import Size
from onnxloom.errors import FeedError, quoted
from onnxloom.executable.arenas import zeroed_memory
from onnxloom.limits import check_tensor_size
from onnxloom.values import Tensor, Value

_LEAST_SPARE = 64
# Places in buffers, each with a copy of what it held.
Saved: TypeAlias = list[tuple[Tensor, Tensor]]


class Cache(NamedTuple):
    """The model's input `past` is the first tokens along `axis` of the input `buffer`, which becomes `updated`."""

    past: str
    buffer: str
    updated: str
    axis: int

    def places(self, start: int, stop: int) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(start, stop))

    def with_room(self, buffer: Tensor, room: int) -> tuple[int, ...]:
        return check_tensor_size((*buffer.shape[: self.axis], room, *buffer.shape[self.axis + 1 :]), buffer.dtype)


class Writes(NamedTuple):
    """A run needs buffers of `room` tokens, and changes no place outside `start` to `stop`."""

    start: int
    stop: int
    room: int


@dataclass(eq=False)
class CacheGroup:
    """Caches that always hold equally many tokens. A run writes at most `count` new ones.

    If they can grow, the number held is the first size of the empty input `held`, and the next one is the output
    `length`, for all or for each. Otherwise they fill their buffers. The values `probes` tell, before a run, where it
    will write. What a stream has `kept` is by the inputs of its graph.
    """

    count: Size
    probes: tuple[str, ...] = ()
    held: str | None = None
    length: str | None = None
    caches: list[Cache] = field(default_factory=list)

    def writes(self, held: int, count: int, probed: Mapping[str, Tensor]) -> Writes:
        raise NotImplementedError

    def loaded(self, pasts: Mapping[str, Value]) -> dict[str, Value]:
        """What to keep for these inputs of the model. The buffers are new."""
        held = self.tokens_in(pasts)
        kept = {cache.buffer: pasts[cache.past] for cache in self.caches}
        self._move(kept, held, held)
        return kept | ({self.held: _counter(held)} if self.held else {})

    def pasts(self, kept: Mapping[str, Value]) -> dict[str, Value]:
        """The model's inputs, which may be views of the buffers."""
        held = self._tokens_held(kept)
        return {cache.past: kept[cache.buffer][cache.places(0, held)] for cache in self.caches}

    def copied(self, kept: Mapping[str, Value]) -> dict[str, Value]:
        """New buffers with the same tokens."""
        return self.loaded(self.pasts(kept))

    def prepare(self, kept: dict[str, Value], count: int, probed: Mapping[str, Tensor]) -> Saved:
        """Enlarges the buffers if a run needs that. Gives the places held that it may overwrite."""
        held, room = self._tokens_held(kept), self.room(kept)
        writes = self.writes(held, count, probed)
        # The buffers differ only if the last move was interrupted.
        if self.held and (room != self.room(kept, -1) or max(writes.room, 1) > room):
            self._move(kept, held, with_spare_room(writes.room))
        return [] if writes.start >= held else self.saved(kept, writes.start, writes.stop)

    def advanced(
        self, kept: Mapping[str, Value], probed: Mapping[str, Tensor], results: Mapping[str, Value]
    ) -> dict[str, Value]:
        """What a run changes, besides the buffers. A model may give one name to sizes that differ, which it shows."""
        if not self.held or not self.length:
            return {}
        first, *others = results[self.length].ravel().tolist()
        for cache, length in zip(self.caches[1:], others, strict=False):
            if length != first:
                raise FeedError(
                    f"{quoted(self.caches[0].past)} would have {first:,} tokens and {quoted(cache.past)} {length:,},"
                    " though the model declares that they grow alike. Give the inputs' axes different names."
                )
        return {self.held: _counter(first)}

    def tokens_in(self, pasts: Mapping[str, Value]) -> int:
        leader, *others = self.caches
        held = pasts[leader.past].shape[leader.axis]
        for cache in others:
            if (tokens := pasts[cache.past].shape[cache.axis]) != held:
                raise FeedError(f"{quoted(leader.past)} has {held:,} tokens, and {quoted(cache.past)} {tokens:,}.")
        return held

    def room(self, kept: Mapping[str, Value], number: int = 0) -> int:
        return kept[self.caches[number].buffer].shape[self.caches[number].axis]

    def saved(self, kept: Mapping[str, Value], start: int, stop: int) -> Saved:
        endangered = (kept[cache.buffer][cache.places(start, stop)] for cache in self.caches)
        return [(places, places.copy()) for places in endangered]

    def _tokens_held(self, kept: Mapping[str, Value]) -> int:
        return len(kept[self.held]) if self.held else self.room(kept)

    def _move(self, kept: dict[str, Value], held: int, room: int) -> None:
        """The buffers are replaced one at a time, so that there are never two copies of them all."""
        for cache, buffer in zip(self.caches, new_buffers(self.caches, kept, room), strict=True):
            buffer[cache.places(0, held)] = kept[cache.buffer][cache.places(0, held)]
            kept[cache.buffer] = buffer


class ConcatGroup(CacheGroup):
    """New tokens follow those held."""

    def writes(self, held: int, count: int, probed: Mapping[str, Tensor]) -> Writes:
        return Writes(held, held + count, held + count)


class AttentionGroup(CacheGroup):
    """GroupQueryAttention's. Each sequence says where its last token goes, and the batch has a total length."""

    def writes(self, held: int, count: int, probed: Mapping[str, Tensor]) -> Writes:
        last_places, total = (probed[name].ravel().tolist() or [0] for name in self.probes)
        start, latest = (max(last + 1 - count, 0) for last in (min(last_places), max(last_places)))
        room = max(held, *total)
        if latest > held:
            raise FeedError(
                f"The attention mask or lengths count {latest:,} earlier tokens, and the stream holds {held:,}."
            )
        if self.held is None and room > held:
            raise FeedError(f"The cache {quoted(self.caches[0].past)} has room for {held:,} tokens, not {room:,}.")
        return Writes(start, latest + count, room)


class ScatterGroup(CacheGroup):
    """TensorScatter's. Each sequence says where its first token goes, and a circular cache may wrap around."""

    def writes(self, held: int, count: int, probed: Mapping[str, Tensor]) -> Writes:
        starts = [start for name in self.probes for start in probed[name].ravel().tolist()] or [0]
        start, stop = min(starts), max(starts) + count
        return Writes(start, stop, held) if start >= 0 and stop <= held else Writes(0, held, held)


def with_spare_room(tokens: int) -> int:
    """A quarter more, so that all the copying stays in proportion to the tokens."""
    return tokens + max(tokens // 4, _LEAST_SPARE)


def new_buffers(caches: Sequence[Cache], kept: Mapping[str, Value], room: int) -> Iterator[Tensor]:
    """Zeros like each cache's buffer, with this room. Each is made when it is asked for."""
    shapes = [cache.with_room(kept[cache.buffer], room) for cache in caches]
    dtypes = [kept[cache.buffer].dtype for cache in caches]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
    for shape, dtype, memory in zip(shapes, dtypes, zeroed_memory(sizes), strict=True):
        yield memory.view(dtype).reshape(shape)


def _counter(tokens: int) -> Tensor:
    """As a size, the compiler can follow it through the model's arithmetic on shapes."""
    return np.empty((tokens, 0), np.uint8)
