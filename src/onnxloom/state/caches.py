"""Caches that lie in buffers with spare room, and what a stream must know before a run writes to them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnxloom.dims import Size
from onnxloom.errors import FeedError, quoted
from onnxloom.limits import check_tensor_size
from onnxloom.values import DType, Tensor

_LEAST_SPARE = 64
_ALIGNMENT = 64


class Cache(NamedTuple):
    """The model's input `past` is the first tokens along `axis` of the input `buffer`, which becomes `updated`."""

    past: str
    buffer: str
    updated: str
    axis: int

    def places(self, start: int, stop: int) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(start, stop))


class Writes(NamedTuple):
    """A run needs buffers of `room` tokens, and changes no place outside `start` to `stop`."""

    start: int
    stop: int
    room: int


@dataclass(eq=False)
class CacheGroup:
    """Caches that always hold equally many tokens. A run writes at most `count` new ones.

    If they can grow, the number held is the first size of the empty input `held`, and the next one is the output
    `length`. Otherwise they fill their buffers. The values `probes` tell, before a run, where it will write.
    """

    count: Size
    probes: tuple[str, ...] = ()
    held: str | None = None
    length: str | None = None
    caches: list[Cache] = field(default_factory=list)

    def writes(self, held: int, count: int, probed: Mapping[str, Tensor]) -> Writes:
        raise NotImplementedError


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
    """Half as much again, so that all the copying stays in proportion to the tokens."""
    return tokens + max(tokens // 2, _LEAST_SPARE)


def new_buffer(tokens: Tensor, cache: Cache, room: int) -> Tensor:
    """`tokens`, and then zeros. The system gives a large buffer its memory only as it is written."""
    shape = (*tokens.shape[: cache.axis], room, *tokens.shape[cache.axis + 1 :])
    buffer = _aligned_zeros(check_tensor_size(shape, tokens.dtype), tokens.dtype)
    buffer[cache.places(0, tokens.shape[cache.axis])] = tokens
    return buffer


def _aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Tensor:
    """No vector of a token then straddles two cache lines."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
