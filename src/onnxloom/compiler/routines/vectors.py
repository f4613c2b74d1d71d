"""Loops of a routine over neighbouring elements, a vector at a time."""

from collections.abc import Iterator

from onnxloom.compiler.llvm.values import Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.values import DType


def in_vectors(writer: Writer, dtype: DType, count: Value) -> Iterator[tuple[Integer, int]]:
    """The start and the lanes of each whole vector, and then of each element that is left."""
    lanes = writer.target.vector_bytes // dtype.itemsize
    whole = count & -lanes
    with writer.loop(0, whole, lanes) as start:
        yield start, lanes
    with writer.loop(whole, count) as start:
        yield start, 1


def copy_elements(source: Value, target: Value, dtype: DType, count: Value) -> None:
    writer = source.writer
    for start, lanes in in_vectors(writer, dtype, count):
        writer.store(writer.load(source, dtype, start, lanes), target, start)
