"""Buffer donation: an output is computed in the memory of an input that its caller has given up.

A cache then gets only its new tokens written, and an optimizer's state needs no second copy. A loop's next
state takes the memory of its last in the same way.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from onnxloom.compiler.formulas import Buffer, Read, Substitution
from onnxloom.compiler.program import HostCall, Program, Region
from onnxloom.compiler.statements import (
    Block,
    ExternCall,
    Guard,
    Statement,
    Tiled,
    While,
    Write,
    all_reads,
    all_writes,
    defines_symbols,
    walk,
)
from onnxloom.dims import symbols_of


def donate(program: Program) -> Program:
    """An output that cannot be made in place stays an array of its own."""
    program = program.map_regions(lambda region: region.map_blocks(_with_states_in_place))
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


def _with_states_in_place(block: Block) -> Iterator[Statement]:
    for statement in block:
        statement = statement.map_blocks(_with_states_in_place)
        yield (
            replace(statement, body=_without_state_copies(statement.body))
            if isinstance(statement, While)
            else statement
        )


def _without_state_copies(body: Block) -> Block:
    """A turn ends by copying each next state into its variable. That is needless if the old one is dead by then."""
    readers, writers = defaultdict[Buffer, list[int]](list), defaultdict[Buffer, list[int]](list)
    for number, statement in enumerate(body):
        for buffer in all_reads(statement):
            readers[buffer].append(number)
        for buffer in all_writes(statement):
            writers[buffer].append(number)
    places: dict[Buffer, Buffer] = {}
    dropped = set[Statement]()
    for number, copy in enumerate(body):
        if not (isinstance(copy, Write) and copy.target.is_variable and (new := _copied_whole(copy))):
            continue
        variable, made = copy.target, writers[new]
        if new in places or new.is_variable or len(made) != 1 or writers[variable] != [number]:
            continue
        writer, is_dead = body[made[0]], max(readers[variable], default=0) <= made[0]
        can_move = all(isinstance(body[user], Write | ExternCall) for user in (*made, *readers[new]))
        is_whole = isinstance(writer, ExternCall) or (isinstance(writer, Write) and writer.whole)
        if is_dead and can_move and is_whole and _can_overwrite(writer, variable, new):
            places[new] = variable
            dropped.add(copy)
    return tuple(_moved(own, places) for own in body if own not in dropped)


def _moved(statement: Statement, places: Mapping[Buffer, Buffer]) -> Statement:
    if places.keys().isdisjoint((*statement.reads(), *statement.writes())):
        return statement
    if isinstance(statement, Write):
        return statement.rewritten(_Moving(places))
    assert isinstance(statement, ExternCall)
    arguments = tuple(places.get(own, own) if isinstance(own, Buffer) else own for own in statement.arguments)
    return replace(statement, arguments=arguments, targets=tuple(places.get(own, own) for own in statement.targets))


def _copied_whole(write: Write) -> Buffer | None:
    """The buffer of the same fixed shape and order that it copies."""
    if write.value.op != "read":
        return None
    buffer, indices, is_flat = write.value.detail
    shape = tuple(axis.size for axis in write.axes)
    is_alike = buffer.dense and buffer.shape == write.target.shape == shape and not symbols_of(*shape)
    return buffer if is_alike and indices == write.indices and not is_flat else None


class _Moving(Substitution):
    def __init__(self, places: Mapping[Buffer, Buffer]) -> None:
        super().__init__({})
        self._places = places

    def element(self, place: Read) -> Read:
        place = super().element(place)
        return place._replace(buffer=self._places.get(place.buffer, place.buffer))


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
        return (given, output) in writer.in_place and writer.arguments.count(given) == 1
    if isinstance(writer, Tiled):
        *producers, writer = writer.nests
        if any(given in nest.reads() for nest in producers):
            return False
    if not isinstance(writer, Write) or not writer.whole or given.shape != output.shape:
        return False
    return all(load.indices == writer.indices and not load.flat for load in writer.loads if load.buffer is given)
