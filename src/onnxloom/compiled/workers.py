"""The threads that share a batch with its caller. They start on first use, and again in a forked child."""

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue


class _Task:
    """Runs once, on a worker or never: a caller that has done all the work need not wait for one to wake."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function: Callable[[], object] | None = function
        self._lock = threading.Lock()
        self.error: BaseException | None = None

    def run(self) -> None:
        with self._lock:
            try:
                if self._function is not None:
                    self._function()
            except BaseException as error:
                self.error = error

    def close(self) -> None:
        with self._lock:
            self._function = None


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tasks: SimpleQueue[_Task] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def share(
        self, own: Callable[[], object], help_: Callable[[], object], threads: int, stop: Callable[[], object]
    ) -> None:
        """Calls `own` here and `help_` on up to `threads - 1` workers. `stop` must make those calls end soon."""
        tasks = [_Task(help_) for _ in range(threads - 1)]
        while len(self._threads) < len(tasks):
            self._threads.append(thread := threading.Thread(target=self._serve, name="onnxloom", daemon=True))
            thread.start()
        try:
            for task in tasks:
                self._tasks.put(task)
            own()
        finally:
            stop()
            for task in tasks:
                task.close()
        for error in filter(None, (task.error for task in tasks)):
            raise error

    def _serve(self) -> None:
        while True:
            self._tasks.get().run()


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
