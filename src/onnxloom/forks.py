"""Makes a fork wait for the threads that load or compile a model.

A child has only the thread that forked. It would wait for ever for another's lock, or for a half-imported module.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property

# New work lets a waiting fork go first, but not for ever: the fork may wait for a thread that waits for this one.
_MOST_YIELDING_SECONDS = 10

_changed = threading.Condition()
_working: set[int] = set()
_forking: set[int] = set()
_has_other_threads = False


@contextmanager
def delaying_forks() -> Iterator[None]:
    """No other thread forks during the block. Any number of threads may be in such blocks, and they may nest."""
    if (thread := threading.get_ident()) in _working:
        yield
        return
    try:
        with _changed:
            _changed.wait_for(lambda: not _forking, _MOST_YIELDING_SECONDS)
            _working.add(thread)
        yield
    finally:
        with _changed:
            _working.discard(thread)
            _changed.notify_all()


def _before_fork() -> None:
    global _has_other_threads
    _changed.acquire()
    _forking.add(threading.get_ident())
    with ExitStack() as afterwards:
        # The hook of logging may have run first, and taken a lock that the others need to import a library.
        with suppress(KeyError, AttributeError, RuntimeError):
            (logging_lock := sys.modules["logging"]._lock).release()
            afterwards.callback(logging_lock.acquire)
        _changed.wait_for(lambda: _working <= _forking)
    _has_other_threads = threading.active_count() > 1


def _in_parent() -> None:
    _forking.discard(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    _working.intersection_update([threading.get_ident()])
    if sys.version_info < (3, 12) and _has_other_threads:
        _unlock_cached_properties()


def _unlock_cached_properties() -> None:
    """In Python 3.11 each has one lock for all instances, which a thread that only runs a model may hold too."""
    modules = [module for name, module in sys.modules.items() if name.startswith("onnxloom.")]
    for owner in {item for module in modules for item in vars(module).values() if isinstance(item, type)}:
        for member in vars(owner).values():
            if isinstance(member, cached_property):
                vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
