"""The functions that start every executable's table."""

from functools import cache

from onnxloom.compiler.entry import interpreter, mailbox, python_call, sharing, sizing
from onnxloom.compiler.llvm.writer import Code, compile_together
from onnxloom.compiler.targets.target import Target
from onnxloom.executable.abi import ENTRIES

_WRITERS = (
    sizing.prepare,
    sizing.compute_sizes,
    interpreter.run,
    sharing.assist,
    sharing.run_tasks,
    mailbox.watch,
    mailbox.offer,
    mailbox.withdraw,
    python_call.call,
)


@cache
def entries(target: Target) -> tuple[Code, ...]:
    writers = [write(target) for write in _WRITERS]
    for writer in writers:
        writer.attributes += " noinline"
    return compile_together(writers, ENTRIES)
