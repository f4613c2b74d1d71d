"""Buffer donation: an output is computed in the memory of an input that its caller has given up.

A cache then gets only its new tokens written, and an optimizer's state needs no second copy.
"""

from collections.abc import Mapping
from dataclasses import replace

from onnxloom.compiler.formulas import Buffer
from onnxloom.compiler.program import HostCall, Program, Region
from onnxloom.compiler.statements import (
    ExternCall,
    Guard,
    Statement,
    Tiled,
    Write,
    all_reads,
    all_writes,
    defines_symbols,
    walk,
)


def donate(program: Program) -> Program:
    """An output that cannot be made in place stays an array of its own."""
    if not program.donated:
        return program
    # No later step may read either array, nor fail and have the run start again.
    last = program.body[-1] if program.body else None
    if not isinstance(last, Region):
        return program
    has_host_calls = any(isinstance(step, HostCall) and step.reason for step in program.body)
    # What NumPy makes of an input may be a view of it.
    wanted = {} if has_host_calls else {o: i for o, i in program.donated.items() if i not in program.outputs}
    aliases = _aliases(last, wanted)
    renamed = {last.outputs[output].name: last.inputs[given].name for output, given in aliases.items()}
    outputs = {buffer: port for buffer, port in last.outputs.items() if buffer not in aliases}
    return replace(
        program,
        body=(*program.body[:-1], replace(last, outputs=outputs, aliases=aliases)),
        outputs=tuple(renamed.get(name, name) for name in program.outputs),
    )


def _aliases(region: Region, wanted: Mapping[str, str]) -> dict[Buffer, Buffer]:
    inputs = {port.name: buffer for buffer, port in region.inputs.items()}
    readers: dict[Buffer, list[int]] = {}
    writers: dict[Buffer, list[int]] = {}
    last_guard = -1
    for number, statement in enumerate(region.body):
        for buffer in all_reads(statement):
            readers.setdefault(buffer, []).append(number)
        for buffer in all_writes(statement):
            writers.setdefault(buffer, []).append(number)
        if any(isinstance(inner, Guard) or defines_symbols(inner) for inner in walk(statement)):
            last_guard = number
    aliases = {}
    for output, port in region.outputs.items():
        given = inputs.get(wanted.get(port.name, ""))
        if given is None or (given.dtype, given.shape, None) != (output.dtype, port.shape, port.rank):
            continue
        number, *others = writers[output]
        writer = region.body[number]
        if others or max(readers[given]) > number:
            continue
        # A failed guess starts the run again, on the memory as it is by then.
        can_repeat = isinstance(writer, ExternCall) and writer.is_idempotent and min(readers[given]) == number
        if (can_repeat or last_guard < number) and _can_overwrite(writer, given, output):
            aliases[output] = given
    return aliases


def _can_overwrite(writer: Statement, given: Buffer, output: Buffer) -> bool:
    """Whether it reads each element of the input only to compute the same element of the output."""
    if given not in writer.reads():
        return isinstance(writer, Write | Tiled | ExternCall)
    if isinstance(writer, ExternCall):
        return writer.in_place == (given, output) and writer.arguments.count(given) == 1
    if isinstance(writer, Tiled):
        *producers, writer = writer.nests
        if any(given in nest.reads() for nest in producers):
            return False
    if not isinstance(writer, Write) or not writer.whole or given.shape != output.shape:
        return False
    return all(load.indices == writer.indices and not load.flat for load in writer.loads if load.buffer is given)
