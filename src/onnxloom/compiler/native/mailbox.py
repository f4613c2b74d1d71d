"""Hands native jobs to worker threads with no system call. Waking a thread takes as long as a small batch does.

A mailbox is a few int64s that one worker watches. Each entry point takes a tuple that holds it.
"""

import ctypes
from functools import cache

from onnxloom.compiler.llvm.values import INT64, POINTER
from onnxloom.compiler.llvm.writer import Writer
from onnxloom.compiler.native.interpreter import DONE, PAUSED, Entry, array_data
from onnxloom.compiler.targets.instructions import pause
from onnxloom.compiler.targets.target import host_target

STATE, IS_AWAKE, FUNCTION, FIRST_ARGUMENT, SECOND_ARGUMENT, STATUS, MAILBOX_WORDS = range(7)
_EMPTY, _OFFERED, _RUNNING = range(3)
# A few tenths of a millisecond, after which the worker goes to sleep.
_IDLE_PAUSES = 10_000


@cache
def watch() -> Entry:
    """Runs the jobs that arrive, and returns when none has for a while."""
    writer = Writer(host_target(), "watch", [POINTER])
    box, idle = array_data(writer, 0), writer.variable(writer.integer(0))
    writer.shared_add(box, IS_AWAKE, 1)
    with writer.as_long_as(lambda: idle.get() < _IDLE_PAUSES):
        idle.set(idle.get() + 1)
        pause(writer)
        offered = writer.shared_load(box, STATE).binary("eq", _OFFERED)
        with writer.when(offered), writer.when(writer.shared_replace(box, STATE, _OFFERED, _RUNNING)):
            function, *arguments = (writer.load(box, POINTER, word) for word in range(FUNCTION, STATUS))
            status = writer.variable(writer.integer(PAUSED))
            with writer.as_long_as(lambda: status.get().binary("eq", PAUSED)):
                status.set(writer.call(function, arguments))
            writer.store(status.get(), box, STATUS)
            writer.shared_add(box, STATE, _EMPTY - _RUNNING)
            idle.set(0)
    writer.shared_add(box, IS_AWAKE, -1)
    writer.give(DONE)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object)(writer.compile())


@cache
def offer() -> Entry:
    """Offers a call of an entry point on two tuples, which must outlive it. Gives whether the worker is awake."""
    writer = Writer(host_target(), "offer", [POINTER] * 4)
    box = array_data(writer, 0)
    for word, value in enumerate([*writer.parameters[1:], writer.integer(DONE)], FUNCTION):
        writer.store(value, box, word)
    writer.shared_add(box, STATE, _OFFERED - _EMPTY)
    writer.give(writer.shared_load(box, IS_AWAKE))
    parameters = (ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *parameters)(writer.compile())


@cache
def withdraw() -> Entry:
    """Takes back an offer, or waits for its job to end. Gives the job's status."""
    writer = Writer(host_target(), "withdraw", [POINTER])
    box = array_data(writer, 0)
    writer.shared_replace(box, STATE, _OFFERED, _EMPTY)
    with writer.as_long_as(lambda: writer.shared_load(box, STATE).binary("ne", _EMPTY)):
        pause(writer)
    writer.give(writer.load(box, INT64, STATUS))
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object)(writer.compile())
