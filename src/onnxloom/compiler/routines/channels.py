"""Reads and writes a block of a pixel's channels as vectors, whether images have channels innermost or in planes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from onnxloom.compiler.llvm.values import Value, vector_of
from onnxloom.compiler.llvm.writer import Integer
from onnxloom.values import DType


class Layout(NamedTuple):
    """A block is `vectors` vectors of `lanes` channels. An `interleaved` image has at least `lanes` channels."""

    dtype: DType
    interleaved: bool
    lanes: int
    vectors: int


class Block:
    """Some channels of one image. Where the channels run out, the last ones are taken again.

    A pixel of an interleaved image has `depth` elements, and a plane of any other has `area`.
    """

    def __init__(self, layout: Layout, image: Value, channels: Sequence[Value], depth: Value, area: Value) -> None:
        self._layout = layout
        self._writer = image.writer
        self._step: Integer = depth if layout.interleaved else 1
        starts = channels if layout.interleaved else [channel * area for channel in channels]
        self._pointers = [image.writer.element(image, layout.dtype, start) for start in starts]

    def load(self, pixel: Value) -> list[Value]:
        writer = self._writer
        (dtype, interleaved, lanes, _) = self._layout
        offset = pixel * self._step
        if interleaved:
            return [writer.load(pointer, dtype, offset, lanes) for pointer in self._pointers]
        values = [writer.load(pointer, dtype, offset) for pointer in self._pointers]
        return [vector_of(values[first : first + lanes]) for first in range(0, len(values), lanes)]

    def store(self, vectors: Sequence[Value], pixel: Value) -> None:
        if not self._layout.interleaved:
            vectors = [vector.part(lane, 1) for vector in vectors for lane in range(vector.lanes)]
        for value, pointer in zip(vectors, self._pointers, strict=True):
            self._writer.store(value, pointer, pixel * self._step)


@contextmanager
def channel_blocks(layout: Layout, count: Value) -> Iterator[list[Value]]:
    """Loops over `count` channels. Gives the channel at which each load of a block starts."""
    width = layout.lanes * layout.vectors
    per_load = layout.lanes if layout.interleaved else 1
    with count.writer.loop(0, count, width) as first:
        yield [(count - per_load).intrinsic("smin", first + offset) for offset in range(0, width, per_load)]
