"""The memory that a run works in."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import numpy as np

from onnxloom.values import DType, Tensor

CACHE_LINE = 64
# Fresh memory costs a page fault for every 4 KB, so this much is kept for later runs.
_MOST_KEPT_BYTES = 256 << 20
_SMALLEST_ARENA = 1 << 16
_SMALLEST_OWN = 16 << 20
# Buffers share allocations of about this size, for which NumPy asks for huge pages. Those are read a seventh faster.
_SLAB_BYTES = 16 << 20
_WORD = np.dtype(np.int64)

# Appending and popping are atomic, so threads need no lock here.
idle_arenas: list[Tensor] = []
# The size of each arena that exists, idle or not, by its id; and their sum when it was last taken.
_sizes: dict[int, int] = {}
_total_bytes = 0
_own_arenas = ContextVar[list[Tensor] | None]("own arenas", default=None)


@contextmanager
def arenas_kept_in(own: list[Tensor]) -> Iterator[None]:
    """For a caller that repeats a large run, as training does. Its arenas wait in `own`, however large they are."""
    token = _own_arenas.set(own)
    try:
        yield
    finally:
        _own_arenas.reset(token)


def aligned_empty(size: int, dtype: DType) -> Tensor:
    """Starts on a cache line, so that no whole vector straddles two."""
    raw = np.empty(size * dtype.itemsize + CACHE_LINE, np.uint8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + size * dtype.itemsize].view(dtype)


def zeroed_memory(sizes: Sequence[int]) -> Iterator[Tensor]:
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


def address_of(array: Tensor) -> int:
    return array.__array_interface__["data"][0]


def take_arena(size: int = 0) -> Tensor:
    """Int64s that take at least `size` bytes."""
    own = _own_arenas.get() if size > _SMALLEST_ARENA else None
    try:
        arena = (own or idle_arenas).pop()
        if arena.nbytes >= size:
            return arena
    except IndexError:
        pass
    # With room to grow, or a decoder would need a new one for every token. Pages that no run touches cost nothing.
    room = size if own is not None and size >= _SMALLEST_OWN else size // 8
    arena = aligned_empty(max(size + room, _SMALLEST_ARENA) // _WORD.itemsize + 1, _WORD)
    weakref.finalize(arena, _sizes.pop, id(arena), None)
    _sizes[id(arena)] = arena.nbytes
    _count_bytes()
    return arena


def give_back(arena: Tensor) -> None:
    if arena.nbytes >= _SMALLEST_OWN and (own := _own_arenas.get()) is not None:
        _sizes.pop(id(arena), None)
        own.append(arena)
    elif arena.nbytes <= _MOST_KEPT_BYTES:
        idle_arenas.append(arena)
    else:
        _sizes.pop(id(arena), None)
    if _total_bytes > _MOST_KEPT_BYTES:
        _trim()


def _count_bytes() -> int:
    global _total_bytes
    _total_bytes = sum(_sizes.copy().values())
    return _total_bytes


def _trim() -> None:
    """Frees the longest idle. As much again as other runs are using may stay, so a busy server keeps its arenas."""
    idle_bytes = sum(arena.nbytes for arena in idle_arenas.copy())
    busy_bytes = _count_bytes() - idle_bytes
    with suppress(IndexError):
        while idle_bytes > _MOST_KEPT_BYTES + busy_bytes:
            idle_bytes -= idle_arenas.pop(0).nbytes
