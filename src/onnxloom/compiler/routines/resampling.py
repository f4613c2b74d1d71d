"""Resizes the last two axes of images that lie in planes, where a formula would pick one pixel at a time."""

from functools import cache
from typing import NamedTuple, TypeAlias

from onnxloom.compiler.llvm.functions import multiply_add
from onnxloom.compiler.llvm.values import INT64, Value, vector_of
from onnxloom.compiler.llvm.writer import Code, Integer, Writer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel, task_loop
from onnxloom.compiler.targets.target import Target
from onnxloom.values import DType

# These many lines share the loads of a vector of indices and weights.
_LINES_TOGETHER = 4
_GATHERED_LANES = 4
# The lines that a line of results reads, each with its weight.
Lines: TypeAlias = list[tuple[Value, Value | None]]


class _ResamplingAxis(NamedTuple):
    """Both tables have `taps` rows of `new` entries."""

    old: Value
    new: Value
    taps: Integer
    indices: Value
    weights: Value


def _axis(writer: Writer, first: int, taps: int | None) -> _ResamplingAxis:
    old, new, given, indices, weights = (argument(writer, first + position) for position in range(5))
    return _ResamplingAxis(old, new, given if taps is None else taps, writer.pointer(indices), writer.pointer(weights))


@cache
def resampling_kernel(target: Target, dtype: DType, row_taps: int, column_taps: int | None) -> Code:
    """A lone tap is copied, and its weight is not read. With no `row_taps` the rows stay as they are.

    If `column_taps` is None, an argument counts them.
    """
    writer = new_kernel(target)
    planes = argument(writer, 0)
    (x, y) = (writer.pointer(argument(writer, position)) for position in (1, 2))
    columns, rows = _axis(writer, 3, column_taps), _axis(writer, 8, row_taps)
    blocks = (rows.new + (_LINES_TOGETHER - 1)) / _LINES_TOGETHER
    with task_loop(writer, planes * blocks) as unit:
        plane = unit / blocks
        top = unit.binary("rem", blocks) * _LINES_TOGETHER
        # Past the end, the last line is taken again.
        lines = [(top + line).intrinsic("smin", rows.new - 1) for line in range(_LINES_TOGETHER)]
        sources = [_source_lines(x, dtype, plane, line, rows, columns.old) for line in lines]
        results = [writer.element(y, dtype, (plane * rows.new + line) * columns.new) for line in lines]
        whole = columns.new & -_GATHERED_LANES
        for start, stop, lanes in ((writer.integer(0), whole, _GATHERED_LANES), (whole, columns.new, 1)):
            with writer.loop(start, stop, lanes) as left:
                for vector, result in zip(_resampled(sources, dtype, columns, left, lanes), results, strict=True):
                    writer.store(vector, result, left)
    writer.ret(GO_ON)
    return writer.compile()


def _source_lines(x: Value, dtype: DType, plane: Value, line: Value, rows: _ResamplingAxis, width: Value) -> Lines:
    writer = x.writer
    found = []
    assert isinstance(rows.taps, int)
    for tap in range(max(rows.taps, 1)):
        row = writer.load(rows.indices, INT64, rows.new * tap + line) if rows.taps else line
        weight = writer.load(rows.weights, dtype, rows.new * tap + line) if rows.taps > 1 else None
        found.append((writer.element(x, dtype, (plane * rows.old + row) * width), weight))
    return found


def _resampled(sources: list[Lines], dtype: DType, columns: _ResamplingAxis, left: Integer, lanes: int) -> list[Value]:
    """A vector of each line of results."""
    writer = columns.new.writer

    def picked(entry: Value) -> list[Value]:
        indices = [writer.load(columns.indices, INT64, entry + lane) for lane in range(lanes)]
        return [_joined_lines(lines, dtype, indices) for lines in sources]

    if columns.taps == 1:
        return picked(writer.integer(left))
    totals = [writer.variable(writer.constant(0, dtype).splat(lanes)) for _ in sources]
    with writer.loop(0, columns.taps) as tap:
        entry = columns.new * tap + left
        weights = writer.load(columns.weights, dtype, entry, lanes)
        for total, vector in zip(totals, picked(entry), strict=True):
            total.set(multiply_add(vector, weights, total.get()))
    return [total.get() for total in totals]


def _joined_lines(lines: Lines, dtype: DType, indices: list[Value]) -> Value:
    writer = indices[0].writer
    (first, share), *others = ((vector_of([writer.load(line, dtype, i) for i in indices]), own) for line, own in lines)
    total = first if share is None else first * share
    for pixels, weight in others:
        assert weight is not None
        total = multiply_add(pixels, weight, total)
    return total


@cache
def repeating_kernel(target: Target, dtype: DType, down: int, across: int) -> Code:
    """Each pixel becomes a block of `down` by `across`."""
    writer = new_kernel(target)
    lines, width = argument(writer, 0), argument(writer, 1)
    x, y = (writer.pointer(argument(writer, position)) for position in (2, 3))
    vector = target.vector_bytes // dtype.itemsize
    whole = width & -vector
    with task_loop(writer, lines) as line, writer.loop(0, down) as copy:
        source = writer.element(x, dtype, line * width)
        result = writer.element(y, dtype, (line * down + copy) * width * across)
        for start, stop, lanes in ((writer.integer(0), whole, vector), (whole, width, 1)):
            with writer.loop(start, stop, lanes) as left:
                pixels = writer.load(source, dtype, left, lanes)
                order = [n // across for n in range(lanes * across)]
                writer.store(
                    pixels.splat(across) if lanes == 1 else pixels.shuffle(pixels, order), result, left * across
                )
    writer.ret(GO_ON)
    return writer.compile()
