"""GroupQueryAttention's sliding caches. The operator moves all their tokens at each step, and a stream only seldom."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxloom.errors import FeedError, quoted
from onnxloom.state.caches import CacheGroup, Saved, new_buffers, with_spare_room
from onnxloom.values import Tensor, Value


class _Extent(NamedTuple):
    """The model's own caches have room for `capacity` tokens. Each sequence has had `lengths` of them.

    A state that was fed does not tell those, and the next run's feeds will.
    """

    capacity: int
    lengths: Tensor | None


@dataclass(eq=False, kw_only=True)
class SlidingGroup(CacheGroup):
    """A buffer has each sequence's tokens but for the first few, whose number is the input `dropped`.

    Tokens that have left the `window` stay until the spare room is used up. The stream keeps an extent as `extent`.
    """

    window: int
    dropped: str = ""
    extent: str = ""

    def loaded(self, pasts: Mapping[str, Value]) -> dict[str, Value]:
        capacity, leader = self.tokens_in(pasts), self.caches[0].past
        if capacity < self.window:
            raise FeedError(f"{quoted(leader)} has room for {capacity:,} tokens, and its window is {self.window:,}.")
        kept = {cache.buffer: pasts[cache.past] for cache in self.caches}
        kept |= {self.dropped: np.zeros(len(pasts[leader]), np.int64), self.extent: _Extent(capacity, None)}
        return kept | self._moved(kept, kept[self.dropped], with_spare_room(capacity))

    def pasts(self, kept: Mapping[str, Value]) -> dict[str, Value]:
        capacity, lengths = kept[self.extent]
        moved = self._moved(kept, kept[self.dropped] if lengths is None else self._evicted(lengths, capacity), capacity)
        return {cache.past: moved[cache.buffer] for cache in self.caches}

    def copied(self, kept: Mapping[str, Value]) -> dict[str, Value]:
        """The model's own caches would not tell the lengths, which a run that goes back needs."""
        return self._moved(kept, kept[self.dropped], self.room(kept))

    def prepare(self, kept: dict[str, Value], count: int, probed: Mapping[str, Tensor]) -> Saved:
        capacity, lengths = kept[self.extent]
        starts = np.maximum(self._ends(probed) - count, 0)
        if starts.shape != kept[self.dropped].shape:
            raise FeedError(f"The lengths are for {len(starts):,} sequences, not {len(kept[self.dropped]):,}.")
        evicted = self._evicted(starts, capacity)
        if lengths is None:
            kept[self.dropped] = evicted
        else:
            self._check_held(starts, lengths, evicted - kept[self.dropped])
        places, room = starts - kept[self.dropped], self.room(kept)
        latest = int(places.max(initial=0))
        if latest + count > room or latest > with_spare_room(capacity):
            places = starts - evicted
            # A run that goes back may fail, and then the tokens after its start are still needed.
            held = capacity if lengths is None else int((lengths - evicted).max(initial=0))
            # One update, so that an interruption leaves the buffers and their numbers in step.
            kept.update(self._moved(kept, evicted, max(with_spare_room(capacity) + count, held)))
        if lengths is not None and (starts >= lengths).all():
            return []
        return self.saved(kept, min(places.tolist(), default=0), int(places.max(initial=0)) + count)

    def advanced(
        self, kept: Mapping[str, Value], probed: Mapping[str, Tensor], results: Mapping[str, Value]
    ) -> dict[str, Value]:
        return {self.extent: _Extent(kept[self.extent].capacity, self._ends(probed))}

    def _ends(self, probed: Mapping[str, Tensor]) -> Tensor:
        return probed[self.probes[0]].astype(np.int64).ravel() + 1

    def _evicted(self, lengths: Tensor, capacity: int) -> Tensor:
        """When the model's cache is full, all the tokens leave that the next one cannot see."""
        stride = capacity - self.window + 1
        return -(-np.maximum(lengths - capacity, 0) // stride) * stride

    def _check_held(self, starts: Tensor, lengths: Tensor, surplus: Tensor) -> None:
        for start, length, extra in zip(starts.tolist(), lengths.tolist(), surplus.tolist(), strict=True):
            counted = f"The attention mask or lengths count {start:,} earlier tokens"
            if start > length:
                raise FeedError(f"{counted}, and the stream has had {length:,}.")
            if extra < 0:
                raise FeedError(
                    f"{counted}, and after {length:,} a sliding cache cannot go back so far."
                    " Call reset() to start again."
                )

    def _moved(self, kept: Mapping[str, Value], dropped: Tensor, room: int) -> dict[str, Value]:
        """New buffers without each sequence's first `dropped` tokens."""
        capacity, lengths = kept[self.extent]
        firsts = dropped - kept[self.dropped]
        stops = np.full_like(firsts, capacity) if lengths is None else lengths - kept[self.dropped]
        moved = {self.dropped: dropped}
        for cache, buffer in zip(self.caches, new_buffers(self.caches, kept, room), strict=True):
            for new, old, first, stop in zip(buffer, kept[cache.buffer], firsts, stops, strict=True):
                tokens = old[:, first:stop]
                new[:, : tokens.shape[1]] = tokens
            moved[cache.buffer] = buffer
        return moved
