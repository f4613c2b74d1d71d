"""How a routine is written.

A routine is a cached function from a target, and from any settings, to `Code`. It starts a `new_kernel`, reads each
`argument` of its `ExternCall`, and ends with `writer.ret(GO_ON)`. Its tables hold offsets, and never an address.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from onnxloom.compiler.llvm.values import INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.targets.target import Target

# What a kernel gives. FAULT means that an index is out of range. Minus a status of the ABI's stops the run with that.
GO_ON, JUMP, FAULT = 0, 1, 2


def new_kernel(target: Target) -> Writer:
    """It takes its arguments, the table of functions, its parallel task, the number of tasks, and its thread."""
    return Writer(target, "kernel", (POINTER, POINTER, INT64, INT64, INT64))


def argument(writer: Writer, position: Integer) -> Value:
    """A number, or the address of a buffer for `writer.pointer`."""
    return writer.load(writer.parameters[0], INT64, position)


def task_of(writer: Writer) -> tuple[Value, Value]:
    """The parallel task that this call of a kernel runs, and the number of tasks."""
    return writer.parameters[2], writer.parameters[3]


@contextmanager
def task_loop(writer: Writer, units: Value) -> Iterator[Value]:
    """Loops over this task's range of `units` of work, in a divisible routine."""
    task, n_tasks = task_of(writer)
    with writer.loop(units * task / n_tasks, units * (task + 1) / n_tasks) as unit:
        yield writer.integer(unit)
