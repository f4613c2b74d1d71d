"""The two ends of a loop on the tape."""

from functools import cache

from onnxloom.compiler.llvm.values import INT64
from onnxloom.compiler.llvm.writer import Code
from onnxloom.compiler.routines.convention import GO_ON, JUMP, argument, new_kernel
from onnxloom.compiler.targets.target import Target


@cache
def enter_loop(target: Target) -> Code:
    """Jumps to the foot. Its argument points to the turn's number."""
    writer = new_kernel(target)
    writer.store(writer.integer(-1), writer.pointer(argument(writer, 0)))
    writer.ret(JUMP)
    return writer.compile()


@cache
def next_turn(target: Target) -> Code:
    """Its arguments point to the turn's number, their count and the condition."""
    writer = new_kernel(target)
    turn, count, condition = (writer.pointer(argument(writer, position)) for position in range(3))
    following = writer.load(turn, INT64) + 1
    writer.store(following, turn)
    going = (following < writer.load(count, INT64)) & (writer.load(condition, INT64) > 0)
    writer.ret(going.select(writer.integer(JUMP), GO_ON))
    return writer.compile()
