"""The memory that a run works in."""

import numpy as np

from onnxloom.values import DType, Tensor

CACHE_LINE = 64
# Fresh memory costs a page fault for every 4 KB, so arenas up to this size are kept for the next run.
_LARGEST_KEPT_ARENA = 256 << 20
_SMALLEST_ARENA = 1 << 16
_WORD = np.dtype(np.int64)

# Appending and popping are atomic, so threads need no lock here.
idle_arenas: list[Tensor] = []


def aligned_empty(size: int, dtype: DType) -> Tensor:
    """Starts on a cache line, so that no whole vector straddles two."""
    raw = np.empty(size * dtype.itemsize + CACHE_LINE, np.uint8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + size * dtype.itemsize].view(dtype)


def address_of(array: Tensor) -> int:
    return array.__array_interface__["data"][0]


def take_arena(size: int = 0) -> Tensor:
    """Int64s that take at least `size` bytes."""
    try:
        if (arena := idle_arenas.pop()).nbytes >= size:
            return arena
    except IndexError:
        pass
    # With room to grow, or a decoder would need a new one for every token.
    return aligned_empty(max(size + size // 8, _SMALLEST_ARENA) // _WORD.itemsize + 1, _WORD)


def give_back(arena: Tensor) -> None:
    if arena.nbytes <= _LARGEST_KEPT_ARENA:
        idle_arenas.append(arena)
