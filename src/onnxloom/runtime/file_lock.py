"""A lock between processes. It only saves work, so one that cannot be had is done without."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# The system frees the lock of a process that dies. This is for one that is stopped or stuck.
_MOST_WAITING_SECONDS = 120.0
_POLLING_SECONDS = 0.02


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """All who wait go on together once the holder is done: if it has failed, they would each fail in turn."""
    with ExitStack() as held:
        with suppress(OSError), ExitStack() as trying:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            trying.callback(os.close, descriptor)
            if _wait_for(descriptor) and path.exists():
                # Windows removes no open file. Elsewhere it must go while it is still locked.
                if sys.platform == "win32":
                    held.callback(_remove, path)
                else:
                    trying.callback(_remove, path)
                held.push(trying.pop_all())
        yield


def _wait_for(descriptor: int) -> bool:
    deadline = time.monotonic() + _MOST_WAITING_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError, PermissionError):
            _lock_at_once(descriptor)
            return True
        time.sleep(_POLLING_SECONDS)
    return False


def _lock_at_once(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
