"""Gives each constant its place in a bank. Equal ones share a place, also with a model's earlier executables."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from blake3 import blake3

from onnxloom.compiler.formulas import Buffer
from onnxloom.executable.arenas import CACHE_LINE
from onnxloom.executable.format import Stored
from onnxloom.graph.mapped import drop_pages
from onnxloom.values import STRING, Tensor

# Smaller constants are not worth a look-up, nor keeping another bank alive for.
_SMALLEST_SHARED = 4096
_DIGEST_BYTES = 16


class Bank(Protocol):
    """Takes a new bank's bytes as they come, so that no more than one packed constant is in memory."""

    size: int

    def write(self, data: memoryview) -> None: ...


class Constants:
    """Bank 0 is the new one. `earlier` gives the name of a bank and an offset in it by a piece's digest."""

    def __init__(self, bank: Bank, earlier: Mapping[str, tuple[str, int]]) -> None:
        self._bank, self._earlier = bank, earlier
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

    def stored(self, array: Tensor) -> Stored | Tensor:
        if array.dtype == STRING or array.nbytes < _SMALLEST_SHARED:
            return array
        place = self._place(array)
        drop_pages(array)
        return Stored(*place, array.dtype, array.shape)

    def _place(self, array: Tensor) -> tuple[int, int]:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = blake3(data).hexdigest(_DIGEST_BYTES)
        if digest not in self._places:
            if digest in self._earlier:
                name, offset = self._earlier[digest]
                self._places[digest] = self.borrowed.setdefault(name, 1 + len(self.borrowed)), offset
            else:
                self._places[digest] = 0, self._bank.size
                self._bank.write(data)
                self._bank.write(memoryview(bytes(-len(data) % CACHE_LINE)))
            if len(data) >= _SMALLEST_SHARED:
                self.pieces[digest] = self._places[digest]
        return self._places[digest]
