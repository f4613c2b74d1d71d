"""Hands native jobs to worker threads with no system call. Waking a thread takes as long as a small batch does.

A mailbox is a few int64s that one worker watches.
"""

from onnxloom.compiler.llvm.values import INT64, POINTER
from onnxloom.compiler.llvm.writer import Writer
from onnxloom.compiler.targets.instructions import pause
from onnxloom.compiler.targets.target import Target
from onnxloom.executable.abi import BOX_ARGUMENT, BOX_FUNCTION, BOX_STATE, DONE, IS_AWAKE, PAUSED

_EMPTY, _OFFERED, _RUNNING = range(3)
# A few tenths of a millisecond, after which the worker goes to sleep.
_IDLE_PAUSES = 10_000


def watch(target: Target) -> Writer:
    """Runs the jobs that arrive, and returns when none has for a while."""
    writer = Writer(target, "watch", [POINTER])
    (box,) = writer.parameters
    idle = writer.variable(writer.integer(0))
    writer.atomic_add(box, IS_AWAKE, 1)
    with writer.while_(lambda: idle.get() < _IDLE_PAUSES):
        idle.set(idle.get() + 1)
        pause(writer)
        offered = writer.atomic_load(box, BOX_STATE).binary("eq", _OFFERED)
        with writer.when(offered), writer.when(writer.compare_exchange(box, BOX_STATE, _OFFERED, _RUNNING)):
            function, state = (writer.load(box, POINTER, word) for word in (BOX_FUNCTION, BOX_ARGUMENT))
            with writer.while_(lambda: writer.call(function, [state]).binary("eq", PAUSED)):
                pass
            writer.atomic_add(box, BOX_STATE, _EMPTY - _RUNNING)
            idle.set(0)
    writer.atomic_add(box, IS_AWAKE, -1)
    writer.ret(DONE)
    return writer


def offer(target: Target) -> Writer:
    """Offers a call of a function on a state, which must outlive it. Gives whether the worker is awake."""
    writer = Writer(target, "offer", [POINTER, INT64, INT64])
    box, function, state = writer.parameters
    writer.store(function, box, BOX_FUNCTION)
    writer.store(state, box, BOX_ARGUMENT)
    writer.atomic_add(box, BOX_STATE, _OFFERED - _EMPTY)
    writer.ret(writer.atomic_load(box, IS_AWAKE))
    return writer


def withdraw(target: Target) -> Writer:
    """Takes back an offer, or waits for its job to end."""
    writer = Writer(target, "withdraw", [POINTER])
    (box,) = writer.parameters
    writer.compare_exchange(box, BOX_STATE, _OFFERED, _EMPTY)
    with writer.while_(lambda: writer.atomic_load(box, BOX_STATE).binary("ne", _EMPTY)):
        pause(writer)
    writer.ret(DONE)
    return writer
