"""One thread compiles at a time."""

import threading
from contextlib import ExitStack

from onnxloom.forks import delaying_forks


class _CompilerLock:
    """Reentrant. A fork waits for it, so that no child inherits half-made state."""

    def __init__(self) -> None:
        self._lock, self._holds = threading.RLock(), list[ExitStack]()
        self._holder: int | None = None

    def __enter__(self) -> None:
        with ExitStack() as hold:
            hold.enter_context(delaying_forks())
            hold.enter_context(self._lock)
            self._holder = threading.get_ident()
            self._holds.append(hold.pop_all())

    def __exit__(self, *_: object) -> None:
        self._holds.pop().close()

    def is_mine(self) -> bool:
        return bool(self._holds) and self._holder == threading.get_ident()


compiler_lock = _CompilerLock()
