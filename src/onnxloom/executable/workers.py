"""The threads that share work with its caller. They start on first use, and again in a forked child."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np

from onnxloom.executable.abi import ENTRIES
from onnxloom.executable.arenas import CACHE_LINE, address_of, aligned_empty
from onnxloom.executable.image import Functions
from onnxloom.values import Tensor

_word, _address = ctypes.c_int64, ctypes.c_void_p


class Entries:
    """The functions that every executable has. All but `offer` release the interpreter's lock."""

    def __init__(self, functions: Functions) -> None:
        self.functions, self.addresses = functions, dict(zip(ENTRIES, functions.addresses, strict=False))
        self.run, self.watch, self.withdraw = (
            ctypes.CFUNCTYPE(_word, _address)(self.addresses[name]) for name in ("run", "watch", "withdraw")
        )
        self.offer = ctypes.PYFUNCTYPE(_word, _address, _address, _address)(self.addresses["offer"])


class _Worker:
    """It stays in native code while jobs keep coming, and otherwise sleeps."""

    def __init__(self) -> None:
        self._words = aligned_empty(2 * CACHE_LINE // 8, np.dtype(np.int64))
        self._words.fill(0)
        self.box = address_of(self._words)
        self.held: object = None
        self.alarm: SimpleQueue[Entries] = SimpleQueue()
        threading.Thread(target=self._serve, name="onnxloom", daemon=True).start()

    def _serve(self) -> None:
        while True:
            # The code that it waits in must not be freed under it, nor kept while it sleeps.
            entries = self.alarm.get()
            entries.watch(self.box)
            del entries


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle: list[_Worker] = []
        self._count = 0
        self._lock = threading.Lock()

    def share(
        self, entries: Entries, entry: str, states: Sequence[Tensor], own: Callable[[], None], held: object
    ) -> None:
        """Calls `own` here while free workers call `entry` on the states.

        No worker is sure to come, so `own` must be able to do all the work. However it ends, it must make theirs end.
        """
        workers = self._take(len(states))
        for worker, state in zip(workers, states, strict=False):
            # If Ctrl-C cuts the clean-up short, the worker is lost but what it uses stays alive.
            worker.held = entries, states, held
            if not entries.offer(worker.box, entries.addresses[entry], address_of(state)) and worker.alarm.empty():
                worker.alarm.put(entries)
        try:
            own()
        finally:
            for worker in workers:
                entries.withdraw(worker.box)
                worker.held = None
                self._idle.append(worker)

    def _take(self, count: int) -> list[_Worker]:
        """Callers that overlap share the workers, so the process never has more than one call asks for."""
        with self._lock:
            while self._count < count:
                self._idle.append(_Worker())
                self._count += 1
            return [self._idle.pop() for _ in range(min(count, len(self._idle)))]


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
