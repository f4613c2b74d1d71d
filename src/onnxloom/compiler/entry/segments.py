"""Runs a segment of the size program in the middle of a run, when sizes have come from data or a block is entered."""

from functools import cache

from onnxloom.compiler.entry.sizing import add_up_arguments
from onnxloom.compiler.llvm.values import INT64, POINTER, Value
from onnxloom.compiler.llvm.writer import Code, Writer
from onnxloom.compiler.routines.convention import GO_ON, argument, new_kernel
from onnxloom.compiler.targets.target import Target
from onnxloom.executable import abi
from onnxloom.executable.arenas import CACHE_LINE

_LINE_WORDS = CACHE_LINE // 8


@cache
def run_segment(target: Target) -> Code:
    """A kernel that takes the state and the segment's position on the tape. It may be called again after it stops."""
    writer = new_kernel(target)
    state = writer.pointer(argument(writer, 0))
    start = argument(writer, 1)
    tape = writer.load(state, POINTER, abi.TAPE)
    frame = writer.element(state, INT64, abi.FRAME)
    reservations, arguments, end, first_argument, work_register = (
        writer.load(tape, INT64, start + word) for word in range(abi.SEGMENT_HEADER)
    )
    compute_sizes = writer.load(writer.parameters[1], POINTER, abi.ENTRIES.index("compute_sizes"))
    with writer.when(writer.call(compute_sizes, [state, start + abi.SEGMENT_HEADER, reservations]) > abi.DONE):
        writer.ret(-abi.BAD_SIZES)
    with writer.loop(reservations, arguments, abi.RESERVATION_WORDS) as position:
        _reserve(writer, state, frame, writer.element(tape, INT64, position))
    add_up_arguments(writer, state, arguments, end, first_argument)
    work = writer.load(frame, INT64, work_register)
    was_small = ~(writer.load(frame, INT64, abi.WORK) > abi.LEAST_PARALLEL_WORK)
    with writer.when(was_small & (work > abi.LEAST_PARALLEL_WORK)):
        # The host may now want to call other threads in.
        writer.store(work, frame, abi.WORK)
        writer.ret(-abi.PAUSED)
    writer.ret(GO_ON)
    return writer.compile()


def _reserve(writer: Writer, state: Value, frame: Value, words: Value) -> None:
    """A slot that is too small moves to the heap. Its old memory stays, since an earlier buffer may still be there."""
    result, slot, needed, room, kept = (writer.load(words, INT64, word) for word in range(abi.RESERVATION_WORDS))
    needed, room, kept = (writer.load(frame, INT64, register) for register in (needed, room, kept))
    arena = writer.load(frame, INT64, abi.ARENA)
    with writer.when(writer.load(frame, INT64, slot + 1) < needed):
        start = writer.load(state, INT64, abi.HEAP)
        with writer.when(writer.load(state, INT64, abi.HEAP_END) - start < room):
            writer.store(room, state, abi.NEEDED_BYTES)
            writer.ret(-abi.NEEDS_MEMORY)
        old = writer.pointer(arena + writer.load(frame, INT64, slot))
        new = writer.pointer(start)
        with writer.loop(0, (kept + 7) >> 3, _LINE_WORDS) as word:
            writer.store(writer.load(old, INT64, word, _LINE_WORDS), new, word)
        writer.store(start + room, state, abi.HEAP)
        writer.store(start - arena, frame, slot)
        writer.store(room, frame, slot + 1)
    writer.store(arena + writer.load(frame, INT64, slot), frame, result)
