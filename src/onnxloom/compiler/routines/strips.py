"""Calls a tiled group's kernels for one strip after another."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from onnxloom.compiler.formulas import COLUMN_BLOCK, Buffer
from onnxloom.compiler.kernels import THREADS, Pointer
from onnxloom.compiler.llvm.values import BOOL, INT64, POINTER, UINT8, Value
from onnxloom.compiler.llvm.writer import Code, Writer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.targets.target import Target
from onnxloom.dims import Size, symbol
from onnxloom.executable.arenas import CACHE_LINE

# A kernel has a pointer or a size for each of its operations at most, and for each of its strides.
_MOST_ARGUMENTS = 256


class StripGrid(NamedTuple):
    """The rows are cut into strips of `height`, at each position on two outer cuts. A triangle has `columns`."""

    rows: Size
    height: Size
    first_count: Size = 1
    second_count: Size = 1
    columns: Size = 0
    diagonal: Size = 0


class StripArgument(NamedTuple):
    """A value in the first strip, and what it gains elsewhere."""

    first: Pointer | Size
    on_first_cut: Size = 0
    on_second_cut: Size = 0
    with_row: Size = 0
    with_skipped_column: Size = 0
    with_skipped_block: Size = 0
    in_last_strip: Size = 0
    with_thread: Size = 0


class StripCall(NamedTuple):
    """One that `moves` depends on the rows. The others prepare what all rows share, as a copy of the keys does."""

    kernel: Code
    arguments: list[StripArgument]
    skipped: Size = 0
    moves: bool = True


_HEAD, _CALL_HEAD, _ARGUMENT_WORDS = len(StripGrid._fields) + 1, 4, len(StripArgument._fields)


def strip_words(grid: StripGrid, calls: list[StripCall]) -> Iterator[Pointer | Size | Code]:
    """The arguments of `run_strips`."""
    yield from (*grid, len(calls))
    for call in calls:
        assert len(call.arguments) <= _MOST_ARGUMENTS
        yield from (call.kernel, len(call.arguments), call.skipped, int(call.moves))
        for item in call.arguments:
            yield from item


def for_each_thread(nbytes: Size) -> Buffer:
    """Scratch memory, in which no two threads share a cache line."""
    lines = (nbytes + (CACHE_LINE - 1)) // CACHE_LINE
    return Buffer(UINT8, (symbol(THREADS), lines * CACHE_LINE), dense=True)


@cache
def run_strips(target: Target) -> Code:
    writer = new_kernel(target)
    _, functions, task, n_tasks, thread = writer.parameters
    rows, height, first_count, second_count, columns, diagonal, n_calls = (
        argument(writer, number) for number in range(_HEAD)
    )
    per_outer = (rows + height - 1) / height
    count = first_count * second_count * per_outer
    status = writer.variable(writer.integer(GO_ON))
    first = count * task / n_tasks
    with writer.loop(first, count * (task + 1) / n_tasks) as strip:
        outer = writer.integer(strip) / per_outer
        number = writer.integer(strip).binary("rem", per_outer)
        is_last = (number + 1).binary("eq", per_outer).cast(INT64)
        reach = ((number + 1) * height + diagonal + (COLUMN_BLOCK - 1)) & -COLUMN_BLOCK
        unseen = (columns - reach).intrinsic("smax", 0)
        starts = outer / second_count, outer.binary("rem", second_count), number * height
        factors = *starts, unseen, unseen / COLUMN_BLOCK, is_last, thread
        is_fresh = number.binary("eq", 0) | first.binary("eq", strip)
        position = writer.variable(writer.integer(_HEAD))
        with writer.loop(0, n_calls):
            start = position.get()
            kernel, n_arguments, skipped, moves = (argument(writer, start + word) for word in range(_CALL_HEAD))
            with writer.when(~skipped.cast(BOOL) & (moves.cast(BOOL) | is_fresh)):
                words = _arguments(writer, start + _CALL_HEAD, n_arguments, factors)
                arguments = [words, functions, *map(writer.integer, (0, 1, 0))]
                status.set(status.get() | writer.call(writer.load(functions, POINTER, kernel), arguments))
            position.set(start + _CALL_HEAD + n_arguments * _ARGUMENT_WORDS)
    writer.ret(status.get())
    return writer.compile()


def _arguments(writer: Writer, start: Value, count: Value, factors: tuple[Value, ...]) -> Value:
    words = writer.scratch(INT64, _MOST_ARGUMENTS)
    with writer.loop(0, count) as number:
        value, *gains = (argument(writer, start + number * _ARGUMENT_WORDS + word) for word in range(_ARGUMENT_WORDS))
        writer.store(sum((gain * factor for gain, factor in zip(gains, factors, strict=True)), value), words, number)
    return words
