"""Caches that lie in buffers with spare room, and what a stream must know before a run writes to them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnxloom.dims import Size
from onnxloom.errors import FeedError, quoted
from onnxloom.executable.arenas import CACHE_LINE, address_of
from onnxloom.limits import check_tensor_size
from onnxloom.values import Tensor

_LEAST_SPARE = 64
# Buffers share allocations of about this size, for which NumPy asks for huge pages. Those are read a seventh faster.
_SLAB_BYTES = 16 << 20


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
    will write.
    """

    count: Size
    probes: tuple[str, ...] = ()
    held: str | None = None
    length: str | None = None
    caches: list[Cache] = field(default_factory=list)

    def writes(self, held: int, count: int, probed: Mapping[str, Tensor]) -> Writes:
        raise NotImplementedError

    def next_length(self, lengths: Tensor) -> int:
        """A model may give one name to sizes that differ, and only a run shows that."""
        first, *others = lengths.ravel().tolist()
        for cache, length in zip(self.caches[1:], others, strict=False):
            if length != first:
                raise FeedError(
                    f"{quoted(self.caches[0].past)} would have {first:,} tokens and {quoted(cache.past)} {length:,},"
                    " though the model declares that they grow alike. Give the inputs' axes different names."
                )
        return first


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


def move_to_new_buffers(group: CacheGroup, values: dict[str, Tensor], held: int, room: int) -> None:
    """Each of the group's buffers among `values` is replaced by one that has its `held` tokens, and then zeros.

    They move one at a time, so that there are never two copies of them all.
    """
    caches = group.caches
    shapes = [cache.with_room(values[cache.buffer], room) for cache in caches]
    sizes = [math.prod(shape) * values[cache.buffer].itemsize for cache, shape in zip(caches, shapes, strict=True)]
    for cache, shape, memory in zip(caches, shapes, _zeroed_memory(sizes), strict=True):
        buffer = memory.view(values[cache.buffer].dtype).reshape(shape)
        buffer[cache.places(0, held)] = values[cache.buffer][cache.places(0, held)]
        values[cache.buffer] = buffer


def _zeroed_memory(sizes: Sequence[int]) -> Iterator[Tensor]:
    """Pieces of these numbers of bytes, each at the start of a cache line."""
    spans = [-(-size // CACHE_LINE) * CACHE_LINE for size in sizes]
    free: Tensor = np.zeros(0, np.uint8)
    for number, size in enumerate(sizes):
        if spans[number] > len(free):
            count = -(-_SLAB_BYTES // spans[number])
            free = np.zeros(sum(spans[number : number + count]) + CACHE_LINE, np.uint8)
            free = free[-address_of(free) % CACHE_LINE :]
        yield free[:size]
        free = free[spans[number] :]
