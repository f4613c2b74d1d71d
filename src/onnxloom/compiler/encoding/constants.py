"""Gives each constant its place in a constant pool. Equal ones share a place, also with earlier executables."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from blake3 import blake3

from onnxloom.compiler.formulas import Buffer
from onnxloom.executable.arenas import CACHE_LINE
from onnxloom.executable.format import PooledArray
from onnxloom.graph.mapped import drop_pages
from onnxloom.values import STRING, Tensor

# Smaller constants are not worth a look-up, nor keeping another pool alive for.
_SMALLEST_SHARED = 4096
_DIGEST_BYTES = 16


class PoolWriter(Protocol):
    """Takes a new pool's bytes as they come, so that no more than one packed constant is in memory."""

    size: int

    def write(self, data: memoryview) -> None: ...


class Constants:
    """Pool 0 is the new one. `earlier` gives the name of a pool and an offset in it by a piece's digest."""

    def __init__(self, pool: PoolWriter, earlier: Mapping[str, tuple[str, int]]) -> None:
        self._pool, self._earlier = pool, earlier
        self.borrowed: dict[str, int] = {}
        self.pieces: dict[str, tuple[int, int]] = {}
        self._places: dict[str, tuple[int, int]] = {}
        self._of_buffer: dict[Buffer, tuple[int, int]] = {}

    def of_buffer(self, buffer: Buffer) -> tuple[int, int]:
        if buffer not in self._of_buffer:
            assert buffer.array is not None
            self._of_buffer[buffer] = self._place(buffer.pack(buffer.array) if buffer.pack else buffer.array)
            drop_pages(buffer.array)
        return self._of_buffer[buffer]

    def stored(self, array: Tensor) -> PooledArray | Tensor:
        if array.dtype == STRING or array.nbytes < _SMALLEST_SHARED:
            return array
        place = self._place(array)
        drop_pages(array)
        return PooledArray(*place, array.dtype, array.shape)

    def _place(self, array: Tensor) -> tuple[int, int]:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = blake3(data).hexdigest(_DIGEST_BYTES)
        if digest not in self._places:
            if digest in self._earlier:
                name, offset = self._earlier[digest]
                self._places[digest] = self.borrowed.setdefault(name, 1 + len(self.borrowed)), offset
            else:
                self._places[digest] = 0, self._pool.size
                self._pool.write(data)
                self._pool.write(memoryview(bytes(-len(data) % CACHE_LINE)))
            if len(data) >= _SMALLEST_SHARED:
                self.pieces[digest] = self._places[digest]
        return self._places[digest]
