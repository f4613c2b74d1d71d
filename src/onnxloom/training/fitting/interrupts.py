"""Keeps Ctrl-C from landing in the middle of a step that writes the weights in place."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

from onnxloom.compiler.lock import compiler_lock

_Handler = Callable[[int, FrameType | None], object]


@contextmanager
def interrupts_delayed() -> Iterator[None]:
    """Python's handlers of Ctrl-C and of termination run after the block.

    While it compiles they run at once, as that takes long and writes nothing.
    """
    delayed: list[Callable[[], object]] = []

    def delay(handler: _Handler, number: int, frame: FrameType | None) -> None:
        if compiler_lock.is_mine():
            handler(number, frame)
        else:
            delayed.append(partial(handler, number, frame))

    try:
        with ExitStack() as restoring:
            # Handlers run in the main thread, so no other is interrupted.
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(number)):
                        restoring.callback(signal.signal, number, handler)
                        signal.signal(number, partial(delay, handler))
            yield
    finally:
        for call in delayed:
            call()
