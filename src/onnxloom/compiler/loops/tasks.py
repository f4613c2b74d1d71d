"""Divides a kernel's units of work among parallel tasks. Each call of the kernel runs one task's range of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onnxloom.compiler.formulas import product
from onnxloom.compiler.llvm.values import Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.routines.convention import task_of


class ParallelTasks:
    """Every task runs the whole loop nest and counts its units, but skips those outside its own range."""

    def __init__(self, writer: Writer, *, divisible: bool) -> None:
        self._writer = writer
        self._divisible = divisible
        self._next_unit = writer.variable(writer.integer(0))
        self._range: tuple[Value, Value] | None = None

    def divide(self, counts: Sequence[Integer]) -> None:
        """There are as many units as the product of `counts`."""
        if not self._divisible:
            return
        writer = self._writer
        task, n_tasks = task_of(writer)
        n_units = self._product(counts)
        first = writer.variable(writer.integer(0))
        stop = writer.variable(n_units)
        # A division takes as long as a small kernel.
        with writer.when(n_tasks > 1):
            first.set(n_units * task / n_tasks)
            stop.set(n_units * (task + 1) / n_tasks)
        self._range = first.get(), stop.get()

    @contextmanager
    def units(self, *counts: Integer) -> Iterator[None]:
        """Goes around as many units as the product of `counts`. Skips them at once if none is this task's."""
        if self._range is None:
            yield
            return
        own_first, own_stop = self._range
        first = self._next_unit.get()
        stop = first + self._product(counts)
        with self._writer.when((stop > own_first) & (first < own_stop)):
            yield
        self._next_unit.set(stop)

    def _product(self, counts: Sequence[Integer]) -> Value:
        return self._writer.integer(product(counts))  # type: ignore[arg-type]
