"""Determinants, by Gaussian elimination with partial pivoting in float64."""

from collections.abc import Sequence
from functools import cache

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import FLOAT64, Value
from onnxloom.compiler.llvm.writer import Code, Integer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.routines.vectors import in_vectors
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

# The columns that are eliminated before the rest of the matrix is brought up to date.
_PANEL = 8
# The scratch's rows are longer by this: they are filled up to whole panels, and end in a panel of factors.
ROW_MARGIN = 2 * _PANEL


@cache
def determinant_kernel(target: Target, dtype: DType) -> Code:
    writer = new_kernel(target)
    count, size, *addresses = (argument(writer, position) for position in range(5))
    matrices, result, scratch = map(writer.pointer, addresses)
    matrix = _Matrix(scratch, size)
    with writer.loop(0, count) as number:
        matrix.fill(writer.element(matrices, dtype, size * size * number), dtype)
        total = writer.variable(writer.constant(1, FLOAT64))
        with writer.loop(0, size, _PANEL) as start:
            first = writer.integer(start)
            with writer.loop(first, (first + _PANEL).intrinsic("smin", size)) as step:
                total.set(total.get() * matrix.eliminate(first, writer.integer(step)))
            with writer.when(first + _PANEL < size):
                matrix.update(first)
        writer.store((total.get() + 0).cast(dtype), result, number)
    writer.ret(GO_ON)
    return writer.compile()


class _Matrix:
    def __init__(self, start: Value, size: Value) -> None:
        self.writer = start.writer
        self.start = start
        self.size = size
        self.width = (size + _PANEL - 1) & -_PANEL
        self.lanes = self.writer.target.vector_bytes // FLOAT64.itemsize
        self.zeros = self.writer.constant(0, FLOAT64).splat(_PANEL)

    def row(self, number: Integer) -> Value:
        return self.writer.element(self.start, FLOAT64, (self.width + _PANEL) * number)

    def fill(self, source: Value, dtype: DType) -> None:
        writer = self.writer
        with writer.loop(0, self.size) as row:
            for start in (self.width - _PANEL, self.width):
                writer.store(self.zeros, self.row(row), start)
            for column, lanes in in_vectors(writer, dtype, self.size):
                writer.store(
                    writer.load(source, dtype, self.size * row + column, lanes).cast(FLOAT64), self.row(row), column
                )

    def eliminate(self, first: Value, step: Value) -> Value:
        """Clears a column within the panel at `first`, and notes each row's factor. Gives the pivot, with its sign."""
        writer = self.writer
        best = writer.variable(step)
        largest = writer.variable(writer.constant(0, FLOAT64))
        with writer.loop(step, self.size) as row:
            magnitude = writer.load(self.row(row), FLOAT64, step).intrinsic("fabs")
            wins = (magnitude > largest.get()) | magnitude.is_nan()
            best.set(wins.select(row, best.get()))
            largest.set(wins.select(magnitude, largest.get()))
        top, other = self.row(step), self.row(best.get())
        pivot = writer.load(other, FLOAT64, step)
        with writer.loop(first, self.width + _PANEL, _PANEL) as column:
            upper, lower = (writer.load(own, FLOAT64, column, _PANEL) for own in (top, other))
            writer.store(upper, other, column)
            writer.store(lower, top, column)
        upper = writer.load(top, FLOAT64, first, _PANEL)
        with writer.when(pivot.binary("ne", 0)), writer.loop(step + 1, self.size) as row:
            own = self.row(row)
            factor = -writer.load(own, FLOAT64, step) / pivot
            writer.store(multiply_add(upper, factor, writer.load(own, FLOAT64, first, _PANEL)), own, first)
            writer.store(factor, own, self.width + step - first)
        return best.get().binary("eq", step).select(pivot, -pivot)

    def update(self, first: Value) -> None:
        """Applies the factors of a panel to the columns after it. Each row of the panel needs those above it."""
        with self.writer.loop(first + 1, first + _PANEL) as row:
            self._update_rows(first, [row])
        with self.writer.loop(first + _PANEL, self.size - 1, 2) as row:
            self._update_rows(first, [row, row + 1])
        with self.writer.when((self.size & 1) > 0):
            self._update_rows(first, [self.size - 1])

    def _update_rows(self, first: Value, numbers: Sequence[Integer]) -> None:
        writer = self.writer
        rows = [self.row(number) for number in numbers]
        width = min(2 * self.lanes, _PANEL)
        with writer.loop(first + _PANEL, self.width, width) as column:
            totals = [writer.load(row, FLOAT64, column, width) for row in rows]
            for step in range(_PANEL):
                upper = writer.load(self.row(first + step), FLOAT64, column, width)
                factors = (writer.load(row, FLOAT64, self.width + step) for row in rows)
                totals = [multiply_add(upper, factor, total) for factor, total in zip(factors, totals, strict=True)]
            for row, total in zip(rows, totals, strict=True):
                writer.store(total, row, column)
        for row in rows:
            writer.store(self.zeros, row, self.width)
