"""Calls a tiled group's kernels for one strip after another."""

from functools import cache

from onnxloom.compiler.llvm.values import BOOL, INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Code, Writer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.targets.target import Target

# A kernel has a pointer or a size for each of its operations at most, and for each of its strides.
MOST_ARGUMENTS = 256
_HEAD, _CALL_HEAD, _ARGUMENT_WORDS = 7, 4, 7
# Columns are skipped in whole rounds of any vectorized sum, so that a strip's height changes no bit of an answer.
_COLUMN_STEP = 64


@cache
def run_strips(target: Target) -> Code:
    """Takes the counts of two outer cuts, the rows, those of a strip, the number of calls, and the columns and the
    diagonal of a triangle, or zeros.

    A call is its kernel, its number of arguments, whether it is skipped, and whether it depends on the rows. Each of
    its arguments is a first value and what that gains: with a position on each outer cut, with a row, with a
    skipped column, in the last strip, and with the number of the thread.
    """
    writer = new_kernel(target)
    _, functions, task, n_tasks, thread = writer.parameters
    first_count, second_count, rows, height, n_calls, columns, diagonal = (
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
        reach = ((number + 1) * height + diagonal + (_COLUMN_STEP - 1)) & -_COLUMN_STEP
        unseen = (columns - reach).intrinsic("smax", 0)
        factors = outer / second_count, outer.binary("rem", second_count), number * height, unseen, is_last, thread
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
    words = writer.scratch(INT64, MOST_ARGUMENTS)
    with writer.loop(0, count) as number:
        value, *gains = (argument(writer, start + number * _ARGUMENT_WORDS + word) for word in range(_ARGUMENT_WORDS))
        writer.store(sum((gain * factor for gain, factor in zip(gains, factors, strict=True)), value), words, number)
    return words
