"""Gives each call of a kernel its share of the units of work."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onnxloom.compiler.formulas import product
from onnxloom.compiler.llvm.values import Value
from onnxloom.compiler.llvm.writer import Integer, Writer


class Shares:
    """`given` says which share a call does, and of how many. It is empty for a kernel that is never divided."""

    def __init__(self, writer: Writer, given: Sequence[Value]) -> None:
        self._writer, self._given, self._unit = writer, given, writer.variable(writer.integer(0))
        self._stretch: tuple[Value, Value] | None = None

    def divide(self, counts: Sequence[Integer]) -> None:
        """There are as many units as the product of `counts`."""
        if self._given:
            writer, (share, shares) = self._writer, self._given
            units = writer.integer(product(counts))  # type: ignore[arg-type]
            first, stop = writer.variable(writer.integer(0)), writer.variable(units)
            # Dividing takes as long as a small kernel.
            with writer.when(shares > 1):
                first.set(units * share / shares)
                stop.set(units * (share + 1) / shares)
            self._stretch = first.get(), stop.get()

    @contextmanager
    def units(self, *counts: Integer) -> Iterator[None]:
        """Around as many units as the product of `counts`. Skips them at once if none is this call's."""
        if self._stretch is None:
            yield
            return
        stop = (first := self._unit.get()) + self._writer.integer(product(counts))  # type: ignore[arg-type]
        with self._writer.when((stop > self._stretch[0]) & (first < self._stretch[1])):
            yield
        self._unit.set(stop)


def pieces(size: Integer, piece: int) -> Integer:
    return -(-size // piece) if isinstance(size, int) else (size + (piece - 1)) / piece
