"""The native loop that makes a tape's kernel calls, so that Python makes one call however many kernels there are."""

from onnxloom.compiler.entry.sharing import call_kernel, share_slice
from onnxloom.compiler.entry.sizing import add_up_arguments
from onnxloom.compiler.llvm.values import BOOL, INT64, POINTER, UINT64, Value
from onnxloom.compiler.llvm.writer import Writer
from onnxloom.compiler.routines.convention import GO_ON, JUMP
from onnxloom.compiler.targets.target import Target
from onnxloom.executable import abi
from onnxloom.executable.abi import FRAME


def run(target: Target) -> Writer:
    """Goes on with a prepared state, block after block of rows. After PAUSED or NEEDS_MEMORY it can be called again.

    Each thread that takes blocks has a copy of the leader's state. A fault is noted in the leader's.
    """
    writer = Writer(target, "run", [POINTER])
    (state,) = writer.parameters
    tape, leader = (writer.load(state, POINTER, word) for word in (abi.TAPE, abi.LEADER))
    writer.store(state, state, FRAME + abi.ARENA)
    fuel = writer.variable(writer.integer(abi.CYCLES_PER_TURN))
    with writer.while_(lambda: writer.atomic_load(leader, abi.IS_OVER).binary("eq", 0)):
        with writer.when(writer.load(state, INT64, abi.POSITION).binary("eq", 0)):
            _take_block(writer, state, tape, leader)
        position = writer.load(state, INT64, abi.POSITION)
        call = writer.element(tape, INT64, position)
        writer.store(writer.integer(0), state, abi.POSITION)
        with writer.when(writer.load(call, INT64, abi.KERNEL) > -1):
            following = writer.variable(position + abi.CALL_WORDS)
            is_wanted = (writer.load(call, INT64, abi.OUTPUTS) & writer.load(state, INT64, abi.WANTED)).cast(BOOL)
            is_skipped = writer.load(state, INT64, writer.load(call, INT64, abi.SKIPPED) + FRAME).cast(BOOL)
            with writer.when(is_wanted & ~is_skipped):
                status, cycles, is_whole = _call_slice(writer, state, call)
                # One test serves the usual case: as an unsigned number, a negative status is large too.
                with writer.when(status.cast(UINT64) > JUMP):
                    with writer.when(status < 0):
                        writer.store(position, state, abi.POSITION)
                        writer.ret(-status)
                    writer.store(writer.load(call, INT64, abi.SECTION), leader, abi.GUARD)
                    writer.store(writer.integer(abi.BAD_INDEX), leader, abi.STATUS)
                    writer.atomic_add(leader, abi.IS_OVER, 1)
                    writer.ret(abi.BAD_INDEX)
                onward = (status > GO_ON).select(writer.load(call, INT64, abi.JUMP_TO), following.get())
                following.set(is_whole.select(onward, position))
                fuel.set(fuel.get() - cycles - abi.CYCLES_PER_CALL)
            writer.store(following.get(), state, abi.POSITION)
            section = writer.load(tape, INT64, following.get() + abi.SECTION)
            has_ended = section.binary("ne", writer.load(call, INT64, abi.SECTION))
            with writer.when((fuel.get() < 0) | (has_ended & (writer.load(state, INT64, abi.IS_STEPPING) > 0))):
                writer.ret(abi.PAUSED)
    writer.ret(abi.DONE)
    return writer


def _take_block(writer: Writer, state: Value, tape: Value, leader: Value) -> None:
    rows, block = (writer.load(state, INT64, FRAME + register) for register in (abi.ALL_ROWS, abi.BLOCK_ROWS))
    first = writer.atomic_add(leader, abi.NEXT_ROW, block)
    with writer.when(~(first < rows)):
        # Those who assist must stop now, while those with blocks of their own must finish them.
        writer.atomic_add(leader, abi.IS_OVER, (writer.load(state, INT64, abi.TEAM) > 1).cast(INT64))
        writer.ret(abi.DONE)
    sizes_end, first_call = (writer.load(tape, INT64, word) for word in (abi.SIZES_END, abi.FIRST_CALL))
    # The frame comes prepared for the first block.
    with writer.when(first > 0):
        writer.store(first, state, FRAME + abi.FIRST_ROW)
        writer.store(block.intrinsic("smin", rows - first), state, FRAME + abi.ROWS)
        writer.call("compute_sizes", [state, writer.load(tape, INT64, abi.BLOCK_SIZES), sizes_end])
    add_up_arguments(writer, state, sizes_end, first_call, writer.load(tape, INT64, abi.FIRST_ARGUMENT))
    writer.store(first_call, state, abi.POSITION)


def _call_slice(writer: Writer, state: Value, call: Value) -> tuple[Value, Value, Value]:
    """A long kernel is called a slice at a time. Gives its status, its cycles, and whether that was the last."""
    cycles = writer.load(state, INT64, writer.load(call, INT64, abi.CYCLES) + FRAME)
    status = writer.variable(writer.integer(GO_ON))
    slices = writer.variable(writer.integer(1))
    is_divided = (cycles > abi.LEAST_DIVIDED_WORK) & (writer.load(call, INT64, abi.IS_DIVISIBLE) > 0)
    number = writer.load(state, INT64, abi.SLICE)
    with writer.when(is_divided):
        slices.set(cycles / abi.CYCLES_PER_TURN + 1)
    is_shared = is_divided & (writer.load(state, INT64, abi.TEAM) > 1)
    with writer.when(~is_shared):
        functions = writer.load(state, POINTER, abi.FUNCTIONS)
        status.set(call_kernel(state, functions, call, task=number, n_tasks=slices.get(), thread=0))
    with writer.when(is_shared):
        status.set(share_slice(state, call, cycles, number, slices.get()))
    is_whole = ~(number + 1 < slices.get())
    writer.store(is_whole.select(0, number + 1), state, abi.SLICE)
    return status.get(), cycles, is_whole
