"""Runs a region's size program, which checks its guards and computes its shapes and offsets."""

from onnxloom.compiler.llvm.values import BOOL, INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Writer
from onnxloom.compiler.targets.target import Target
from onnxloom.executable import abi


def prepare(target: Target) -> Writer:
    """Makes a state whose inputs are filled in ready to run. Gives DONE or BAD_SIZES."""
    writer = Writer(target, "prepare", [POINTER])
    (state,) = writer.parameters
    shared = *range(abi.NEXT_ROW, abi.SHARED_END), *range(abi.BOARDS + abi.UNCLAIMED, abi.FRAME, abi.BOARD_WORDS)
    for word in (abi.POSITION, abi.SLICE, abi.IS_STEPPING, *shared, abi.FRAME + abi.ZERO):
        writer.store(writer.integer(0), state, word)
    writer.store(writer.integer(1), state, abi.TEAM)
    writer.store(state, state, abi.LEADER)
    tape = writer.load(state, POINTER, abi.TAPE)
    bounds = (writer.load(tape, INT64, word) for word in (abi.SIZES, abi.SIZES_END))
    status = writer.call("compute_sizes", [state, *bounds])
    # The heap is what the slots leave of the arena.
    writer.store(writer.element(state, BOOL, writer.load(state, INT64, abi.FRAME + abi.ARENA_BYTES)), state, abi.HEAP)
    writer.ret(status)
    return writer


def add_up_arguments(writer: Writer, state: Value, start: Value, stop: Value, first_register: Value) -> None:
    """Ahead of the calls, so that no kernel needs code for it, and no turn of a loop repeats it."""
    tape = writer.load(state, POINTER, abi.TAPE)
    frame = writer.element(state, INT64, abi.FRAME)
    register = writer.variable(first_register)
    with writer.loop(start, stop, abi.ARGUMENT_WORDS) as at:
        base, offset, number = (writer.load(tape, INT64, at + part) for part in range(abi.ARGUMENT_WORDS))
        value = writer.load(frame, INT64, base) + writer.load(frame, INT64, offset) + number
        writer.store(value, frame, register.get())
        register.set(register.get() + 1)


def _floor_divide(a: Value, b: Value) -> Value:
    remainder = a.binary("rem", b)
    truncated = a / b
    was_rounded_up = remainder.binary("ne", 0) & ((remainder ^ b) < 0)
    return truncated - was_rounded_up.cast(INT64)


def compute_sizes(target: Target) -> Writer:
    """Runs the instructions between two positions on the tape."""
    writer = Writer(target, "compute_sizes", [POINTER, INT64, INT64])
    state, start, stop = writer.parameters
    tape = writer.load(state, POINTER, abi.TAPE)
    frame = writer.element(state, INT64, abi.FRAME)

    def refuse(condition: Value, guard: Value | int = -1) -> None:
        with writer.when(condition):
            writer.store(writer.integer(guard), state, abi.GUARD)
            writer.ret(abi.BAD_SIZES)

    def result_of(code: int, first: Value, second: Value) -> Value:
        if code == abi.NUMBER:
            return first
        if code == abi.GIVEN:
            return writer.load(writer.load(state, POINTER, abi.GIVENS), INT64, first)
        a = writer.load(frame, INT64, first)
        if code == abi.REQUIRE:
            refuse(a.binary("eq", 0), second)
            return first
        b = writer.load(frame, INT64, second)
        if code in (abi.ADD, abi.MULTIPLY):
            value, overflows = writer.checked("sadd" if code == abi.ADD else "smul", a, b)
            refuse(overflows)
            return value
        if code == abi.QUOTIENT:
            refuse(b.binary("eq", 0) | a.binary("eq", -(2**63)))
            return _floor_divide(a, b)
        if code in (abi.LEAST, abi.MOST):
            return a.intrinsic("smin" if code == abi.LEAST else "smax", b)
        if code == abi.EITHER:
            return a.binary("ne", 0).select(a, b)
        return a.binary("le" if code == abi.AT_MOST else "eq", b).cast(INT64)

    with writer.loop(start, stop, abi.SIZE_WORDS) as at:
        operation, place, first, second = (writer.load(tape, INT64, at + word) for word in range(abi.SIZE_WORDS))
        for code in writer.switch(operation, range(abi.QUOTIENT + 1)):
            writer.store(result_of(code, first, second), frame, place)
    writer.ret(abi.DONE)
    return writer
