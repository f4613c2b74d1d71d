"""The threads that share work with its caller. They start on first use, and again in a forked child."""

import ctypes
import os
import threading
from _thread import LockType
from collections.abc import Callable, Sequence
from queue import SimpleQueue

import numpy as np

from onnxloom.executable.abi import ENTRIES, IS_OVER
from onnxloom.executable.arenas import CACHE_LINE, address_of, aligned_empty
from onnxloom.executable.image import Functions
from onnxloom.values import Tensor

_word, _address = ctypes.c_int64, ctypes.c_void_p


class Entries:
    """The functions that every executable has. All but `offer` release the interpreter's lock."""

    def __init__(self, functions: Functions) -> None:
        self.functions = functions
        self.addresses = dict(zip(ENTRIES, functions.addresses, strict=False))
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
        # The call that took it last holds this lock until it ends.
        self.lease = threading.Lock()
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
        self._workers: list[_Worker] = []
        self._lock = threading.Lock()

    def run_parallel(
        self,
        entries: Entries,
        entry: str,
        leader: Tensor,
        states: Sequence[Tensor],
        own: Callable[[], None],
        held: object,
    ) -> None:
        """Calls `own` here while free workers call `entry` on the states, which follow the `leader` state.

        No worker is sure to come, so `own` must be able to do all the work.
        """
        if not states:
            own()
            return
        # Ctrl-C can cut any clean-up in Python short, but not the release of a lock by `with`.
        lease = threading.Lock()
        with lease:
            workers = self._take(len(states), lease)
            try:
                for worker, state in zip(workers, states, strict=False):
                    if worker.held is not None:
                        # Its last call was interrupted, and that job's memory has been kept alive until now.
                        entries.withdraw(worker.box)
                    worker.held = entries, leader, states, held
                    is_awake = entries.offer(worker.box, entries.addresses[entry], address_of(state))
                    if not is_awake and worker.alarm.empty():
                        worker.alarm.put(entries)
                own()
            except BaseException:
                leader[IS_OVER] = 1
                raise
            finally:
                for worker in workers:
                    entries.withdraw(worker.box)
                    worker.held = None

    def _take(self, count: int, lease: LockType) -> list[_Worker]:
        """Callers that overlap share the workers, so the process never has more than one call asks for."""
        with self._lock:
            try:
                while len(self._workers) < count:
                    self._workers.append(_Worker())
            except (RuntimeError, MemoryError):
                # The system has no room for another thread, so the run makes do with fewer.
                pass
            taken = [worker for worker in self._workers if not worker.lease.locked()][:count]
            for worker in taken:
                worker.lease = lease
            return taken


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
