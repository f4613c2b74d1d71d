"""The native loop that runs a tape of kernel calls, so that Python makes one call however many kernels there are.

A tape is int64s: a header, then instructions. An instruction is a kernel's address, the instruction's length, a jump
target, the number of shares to cut it into, then a (slot, offset) pair for each argument. An argument's value is
`frame[slot] + offset`. The frame stands near the start of the arena: slot 0 holds zero, slot 1 the arena's address,
and the rest the addresses of the arrays.

Each entry point takes a Python tuple of arrays: the tape, the arena, then the inputs and outputs.
"""

import ctypes
from collections.abc import Callable
from functools import cache

from onnxloom.compiler.llvm.values import INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Integer, Writer
from onnxloom.compiler.targets.instructions import pause
from onnxloom.compiler.targets.target import host_target

# What a kernel returns, and then what a run does.
GO_ON, JUMP, FAULT = 0, 1, 2
DONE, PAUSED = GO_ON, JUMP
# The header: how many arrays follow the arena, how many jumps or blocks one call may take before Python gets a turn
# to notice Ctrl-C, where the instructions start, then for each array the bytes from one block of rows to the next.
N_ARRAYS, FUEL, START, HEADER = 0, 1, 2, 3
ZERO_SLOT, ARENA_SLOT, FIRST_ARRAY_SLOT = 0, 1, 2
KERNEL, LENGTH, TARGET, SHARES, INSTRUCTION_HEAD = range(5)
# The arena starts with the position of a paused run, then what a team of threads shares: the instruction on offer,
# how many shares have ever been offered, taken and finished, the sum of their statuses, and whether the run is over.
PAUSED_AT, ON_OFFER, OFFERED, TAKEN, FINISHED, FAULTS, OVER = range(7)
# On a cache line of its own, away from those counters.
FRAME_START = 8

# CPython keeps a tuple's items, and NumPy an array's data pointer, right after the object's header.
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__ // 8, object.__basicsize__ // 8
# Pointers to the instruction's pairs and to the frame, then which share of the work to do, and of how many.
KERNEL_PARAMETERS = (POINTER, POINTER, INT64, INT64)
Entry = Callable[..., int]


def argument(writer: Writer, position: int) -> Value:
    """An argument of the kernel being written, whose parameters are KERNEL_PARAMETERS."""
    pairs, frame, *_ = writer.parameters
    slot, offset = (writer.load(pairs, INT64, 2 * position + part) for part in range(2))
    return writer.load(frame, INT64, slot) + offset


@cache
def start() -> Entry:
    """Runs a tape from its first instruction. Gives DONE, PAUSED or FAULT."""
    writer = Writer(host_target(), "start", [POINTER])
    tape, arena = _fill_frame(writer, writer.integer(0))
    writer.give(writer.call("run", [tape, arena, writer.load(tape, INT64, START)]))
    return _callable(writer)


@cache
def resume() -> Entry:
    writer = Writer(host_target(), "resume", [POINTER])
    tape, arena = array_data(writer, 0), array_data(writer, 1)
    writer.give(writer.call("run", [tape, arena, writer.load(arena, INT64, PAUSED_AT)]))
    return _callable(writer)


@cache
def run_blocks() -> Entry:
    """Runs a tape on block after block of rows. Its second argument is a tuple of one array that the threads share:
    the number of the next free block, and how many there are."""
    writer = Writer(host_target(), "run_blocks", [POINTER, POINTER])
    queue = array_data(writer, 0, parameter=1)
    with writer.loop(0, writer.load(array_data(writer, 0), INT64, FUEL)):
        block = writer.shared_add(queue, 0, 1)
        with writer.when(~(block < writer.shared_load(queue, 1))):
            writer.give(DONE)
        tape, arena = _fill_frame(writer, block)
        with writer.when(writer.call("run", [tape, arena, writer.load(tape, INT64, START)]).binary("eq", FAULT)):
            writer.give(FAULT)
    writer.give(PAUSED)
    return _callable(writer)


@cache
def assist() -> Entry:
    """Takes shares of the kernels that another thread runs from the same arena, until that run is over."""
    writer = Writer(host_target(), "assist", [POINTER, POINTER])
    arena = array_data(writer, 1)
    with writer.as_long_as(lambda: writer.shared_load(arena, OVER).binary("eq", 0)):
        writer.call("take_shares", [arena])
        pause(writer)
    writer.give(DONE)
    return _callable(writer)


@cache
def next_turn() -> int:
    """The kernel at the foot of a loop. Its arguments point to the turn's number, their count and the condition."""
    writer = Writer(host_target(), "next_turn", KERNEL_PARAMETERS)
    turn, count, condition = (writer.pointer(argument(writer, position)) for position in range(3))
    following = writer.load(turn, INT64) + 1
    writer.store(following, turn)
    going = (following < writer.load(count, INT64)) & (writer.load(condition, INT64) > 0)
    writer.give(going.select(writer.integer(JUMP), GO_ON))
    return writer.compile()


@cache
def enter_loop() -> int:
    """The kernel at the head of a loop, which jumps to its foot. Its argument points to the turn's number."""
    writer = Writer(host_target(), "enter_loop", KERNEL_PARAMETERS)
    writer.store(writer.integer(-1), writer.pointer(argument(writer, 0)))
    writer.give(JUMP)
    return writer.compile()


def _callable(writer: Writer) -> Entry:
    # ctypes releases the interpreter's lock for the call.
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.py_object] * len(writer.parameters))(
        writer.compile(_run(), _take_shares())
    )


def array_data(writer: Writer, position: Value | int, parameter: int = 0) -> Value:
    array = writer.load(writer.parameters[parameter], POINTER, position + _TUPLE_ITEMS)
    return writer.load(array, POINTER, _ARRAY_DATA)


def _fill_frame(writer: Writer, block: Value) -> tuple[Value, Value]:
    tape, arena = array_data(writer, 0), array_data(writer, 1)
    frame = writer.element(arena, INT64, FRAME_START)
    writer.store(writer.integer(0), frame, ZERO_SLOT)
    writer.store(arena, frame, ARENA_SLOT)
    with writer.loop(0, writer.load(tape, INT64, N_ARRAYS)) as position:
        address = writer.assign(f"ptrtoint {array_data(writer, position + 2)} to i64", INT64)
        step = writer.load(tape, INT64, position + HEADER)
        writer.store(address + block * step, frame, position + FIRST_ARRAY_SLOT)
    return tape, arena


def _call_kernel(writer: Writer, instruction: Value, arena: Value, share: Integer, shares: Integer) -> Value:
    pointers = [writer.element(instruction, INT64, INSTRUCTION_HEAD), writer.element(arena, INT64, FRAME_START)]
    return writer.call(writer.load(instruction, POINTER, KERNEL), [*pointers, *map(writer.integer, (share, shares))])


def _run() -> Writer:
    writer = Writer(host_target(), "run", [POINTER, POINTER, INT64])
    tape, arena, first = writer.parameters
    position, fuel = writer.variable(first), writer.variable(writer.load(tape, INT64, FUEL))
    status = writer.variable(writer.integer(GO_ON))
    with writer.as_long_as(lambda: writer.load(tape, INT64, position.get() + KERNEL).binary("ne", 0)):
        instruction = writer.element(tape, INT64, position.get())
        shares = writer.load(instruction, INT64, SHARES)
        with writer.when(shares < 2):
            status.set(_call_kernel(writer, instruction, arena, 0, 1))
        with writer.when(shares > 1):
            status.set(_run_shared(writer, instruction, arena, shares))
        position.set(position.get() + writer.load(instruction, INT64, LENGTH))
        with writer.when(status.get() > JUMP):
            writer.give(FAULT)
        with writer.when(status.get() > GO_ON):
            position.set(writer.load(instruction, INT64, TARGET))
            fuel.set(fuel.get() - 1)
            with writer.when(fuel.get() < 1):
                writer.store(position.get(), arena, PAUSED_AT)
                writer.give(PAUSED)
    writer.give(DONE)
    return writer


def _run_shared(writer: Writer, instruction: Value, arena: Value, shares: Value) -> Value:
    """This thread takes shares too, so it waits only for those that another has begun."""
    writer.store(instruction, arena, ON_OFFER)
    offered = writer.shared_add(arena, OFFERED, shares) + shares
    writer.call("take_shares", [arena])
    with writer.as_long_as(lambda: writer.shared_load(arena, FINISHED) < offered):
        pause(writer)
    return writer.shared_load(arena, FAULTS)


def _take_shares() -> Writer:
    writer = Writer(host_target(), "take_shares", [POINTER])
    (arena,) = writer.parameters
    ticket = writer.variable(writer.shared_load(arena, TAKEN))
    with writer.as_long_as(lambda: ticket.get() < writer.shared_load(arena, OFFERED)):
        # The offer stands until this share is finished, and every offer of a run has as many shares.
        with writer.when(writer.shared_replace(arena, TAKEN, ticket.get(), ticket.get() + 1)):
            instruction = writer.load(arena, POINTER, ON_OFFER)
            shares = writer.load(instruction, INT64, SHARES)
            writer.shared_add(
                arena, FAULTS, _call_kernel(writer, instruction, arena, ticket.get().binary("rem", shares), shares)
            )
            writer.shared_add(arena, FINISHED, 1)
        ticket.set(writer.shared_load(arena, TAKEN))
    writer.give(DONE)
    return writer
