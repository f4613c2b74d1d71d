"""The kernels that branches and loops are made of on a tape. Each gives JUMP or GO_ON."""

from functools import cache

from onnxloom.compiler.llvm.values import INT64, Value
from onnxloom.compiler.llvm.writer import Code, Writer
from onnxloom.compiler.routines.convention import GO_ON, JUMP, argument, new_kernel
from onnxloom.compiler.targets.target import Target


@cache
def jump_if_zero(target: Target) -> Code:
    """Its argument points to an int64."""
    writer = new_kernel(target)
    _jump_if(writer, writer.load(writer.pointer(argument(writer, 0)), INT64).binary("eq", 0))
    return writer.compile()


@cache
def jump(target: Target) -> Code:
    writer = new_kernel(target)
    writer.ret(JUMP)
    return writer.compile()


@cache
def loop_test(target: Target, *, is_entry: bool) -> Code:
    """Its arguments point to the turn's number, their count and the condition.

    At the entry it jumps past a loop that makes no turn. At the foot it counts the turn, and jumps back for another.
    """
    writer = new_kernel(target)
    turn, count, condition = (writer.pointer(argument(writer, position)) for position in range(3))
    following = writer.integer(0) if is_entry else writer.load(turn, INT64) + 1
    writer.store(following, turn)
    goes_on = (following < writer.load(count, INT64)) & writer.load(condition, INT64).binary("ne", 0)
    _jump_if(writer, ~goes_on if is_entry else goes_on)
    return writer.compile()


def _jump_if(writer: Writer, condition: Value) -> None:
    writer.ret(condition.select(writer.integer(JUMP), GO_ON))
