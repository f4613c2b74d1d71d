"""Inverses, by Gauss-Jordan elimination in place, with partial pivoting, in float64."""

from functools import cache

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import FLOAT64, INT64, Value
from onnxloom.compiler.llvm.writer import Code, Integer
from onnxloom.compiler.routines.convention import FAULT, GO_ON, argument, new_kernel
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

# The columns that are eliminated before the rest of the matrix is brought up to date. Rows are whole panels long.
PANEL = 8


@cache
def inverse_kernel(target: Target, dtype: DType) -> Code:
    """A singular matrix is a fault. The scratch has `PANEL` rows more than a matrix."""
    writer = new_kernel(target)
    count, size, *addresses = (argument(writer, position) for position in range(6))
    matrices, result, scratch, origins = map(writer.pointer, addresses)
    matrix = _Matrix(scratch, origins, size)
    with writer.loop(0, count) as number:
        matrix.fill(writer.element(matrices, dtype, size * size * number), dtype)
        with writer.loop(0, size, PANEL) as start:
            first = writer.integer(start)
            end = (first + PANEL).intrinsic("smin", size)
            with writer.loop(first, end) as step:
                matrix.eliminate(first, writer.integer(step))
            with writer.when(size > PANEL):
                matrix.update(first, end)
        matrix.write(writer.element(result, dtype, size * size * number), dtype)
    writer.ret(GO_ON)
    return writer.compile()


class _Matrix:
    """`origins` has the number that each row had before the swaps."""

    def __init__(self, start: Value, origins: Value, size: Value) -> None:
        self.writer, self.start, self.origins, self.size = start.writer, start, origins, size
        self.width = (size + (PANEL - 1)) & -PANEL
        self.zeros = self.writer.constant(0, FLOAT64).splat(PANEL)

    def row(self, number: Integer) -> Value:
        return self.writer.element(self.start, FLOAT64, self.width * number)

    def piece(self, row: Integer, column: Integer) -> Value:
        return self.writer.load(self.row(row), FLOAT64, column, PANEL)

    def fill(self, source: Value, dtype: DType) -> None:
        writer = self.writer
        with writer.loop(0, self.size) as row:
            writer.store(writer.integer(row), self.origins, row)
            writer.store(self.zeros, self.row(row), self.width - PANEL)
            with writer.loop(0, self.size) as column:
                writer.store(writer.load(source, dtype, self.size * row + column).cast(FLOAT64), self.row(row), column)

    def eliminate(self, first: Value, step: Value) -> None:
        """Within the panel at `first`. The column that is cleared takes the inverse's column."""
        writer = self.writer
        self._swap(step, self._pivot_row(step))
        is_own = writer.vector(range(PANEL), INT64).binary("eq", step - first)
        top = is_own.select(1, self.piece(step, first)) * (1 / writer.load(self.row(step), FLOAT64, step))
        with writer.loop(0, self.size) as row:
            factor = -writer.load(self.row(row), FLOAT64, step)
            writer.store(multiply_add(top, factor, is_own.select(0, self.piece(row, first))), self.row(row), first)
        writer.store(top, self.row(step), first)

    def _pivot_row(self, step: Value) -> Value:
        writer = self.writer
        best, largest = writer.variable(step), writer.variable(writer.constant(0, FLOAT64))
        with writer.loop(step, self.size) as row:
            magnitude = writer.load(self.row(row), FLOAT64, step).intrinsic("fabs")
            wins = (magnitude > largest.get()) | magnitude.is_nan()
            best.set(wins.select(row, best.get()))
            largest.set(wins.select(magnitude, largest.get()))
        with writer.when(largest.get().binary("eq", 0)):
            writer.ret(FAULT)
        return best.get()

    def _swap(self, first: Value, second: Value) -> None:
        writer = self.writer
        with writer.loop(0, self.width, PANEL) as column:
            upper, lower = self.piece(first, column), self.piece(second, column)
            writer.store(upper, self.row(second), column)
            writer.store(lower, self.row(first), column)
        upper, lower = (writer.load(self.origins, INT64, row) for row in (first, second))
        writer.store(upper, self.origins, second)
        writer.store(lower, self.origins, first)

    def update(self, first: Value, end: Value) -> None:
        """Each row's part of the panel says how much of the pivots' rows it gains. Those move to the spare rows."""
        writer = self.writer
        with writer.loop(0, PANEL) as number, writer.loop(0, self.width, PANEL) as column:
            writer.store(self.zeros, self.row(self.size + number), column)
            with writer.when(first.binary("ne", column) & (first + number < end)):
                writer.store(self.piece(first + number, column), self.row(self.size + number), column)
                writer.store(self.zeros, self.row(first + number), column)
        with writer.loop(0, self.size) as row:
            factors = [writer.load(self.row(row), FLOAT64, first + number) for number in range(PANEL)]
            for start, stop in ((writer.integer(0), first), (first + PANEL, self.width)):
                with writer.loop(start, stop, PANEL) as column:
                    total = self.piece(row, column)
                    for number, factor in enumerate(factors):
                        total = multiply_add(self.piece(self.size + number, column), factor, total)
                    writer.store(total, self.row(row), column)

    def write(self, target: Value, dtype: DType) -> None:
        """Swapping rows of the matrix has swapped the columns of its inverse."""
        writer = self.writer
        with writer.loop(0, self.size) as row, writer.loop(0, self.size) as column:
            place = self.size * row + writer.load(self.origins, INT64, column)
            writer.store(writer.load(self.row(row), FLOAT64, column).cast(dtype), target, place)
