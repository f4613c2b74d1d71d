"""The threads that share work with its caller. They start on first use, and again in a forked child."""

import os
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from onnxloom.compiler.loops.packing import CACHE_LINE, aligned_empty
from onnxloom.compiler.native import mailbox
from onnxloom.compiler.native.interpreter import Entry

# An entry point's two arguments.
Job = tuple[tuple[Any, ...], tuple[Any, ...]]


class _Worker:
    """It stays in native code while jobs keep coming, and otherwise sleeps."""

    def __init__(self) -> None:
        self.box = (aligned_empty(2 * CACHE_LINE // 8, np.dtype(np.int64)),)
        self.box[0].fill(0)
        self.job: Job | None = None
        self.alarm: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._serve, args=[mailbox.watch()], name="onnxloom", daemon=True).start()

    def _serve(self, watch: Entry) -> None:
        while True:
            self.alarm.get()
            watch(self.box)


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle: list[_Worker] = []
        self._count = 0
        self._lock = threading.Lock()

    def share(self, own: Callable[[], None], function: Entry, jobs: Sequence[Job], stop: Callable[[], object]) -> int:
        """Calls `own` here while free workers do the jobs, and gives the highest of their statuses.

        No job is sure to run, so `own` must be able to do all the work. `stop` must make the jobs end soon.
        """
        workers, offer, withdraw, status = self._take(len(jobs)), mailbox.offer(), mailbox.withdraw(), 0
        try:
            for worker, job in zip(workers, jobs, strict=False):
                # If Ctrl-C cuts the clean-up short, the worker is lost but what it writes into stays alive.
                worker.job = job
                if not offer(worker.box, function, *job) and worker.alarm.empty():
                    worker.alarm.put(None)
            own()
        finally:
            stop()
            for worker in workers:
                status, worker.job = max(status, withdraw(worker.box)), None
                self._idle.append(worker)
        return status

    def _take(self, count: int) -> list[_Worker]:
        """Callers that overlap share the workers, so the process never has more than one call asks for."""
        with self._lock:
            while self._count < count:
                self._idle.append(_Worker())
                self._count += 1
            return [self._idle.pop() for _ in range(min(count, len(self._idle)))]


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
