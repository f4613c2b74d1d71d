"""Ends a run from another thread, through the `terminate` flag of its options."""

from collections.abc import Callable, Mapping
from threading import get_ident
from typing import Any

from onnxloom.errors import RunError
from onnxloom.values import Value

# The options of the runs under way, by thread. Most runs have none, and pay only for seeing that this is empty.
stoppable: dict[int, Any] = {}


class _Stopped(BaseException):
    """Like Ctrl-C, it must pass the handlers that answer an error by trying another way."""


def stop_if_asked() -> None:
    if (options := stoppable.get(get_ident())) is not None and options.terminate:
        raise _Stopped


def run_stoppable(
    run: Callable[[Mapping[str, Value]], list[Value]], feeds: Mapping[str, Value], options: Any
) -> list[Value]:
    thread = get_ident()
    # A user's kernel may run a session of its own.
    outer = stoppable.get(thread)
    try:
        stoppable[thread] = options
        stop_if_asked()
        return run(feeds)
    except _Stopped:
        raise RunError("The run was stopped, because `terminate` is set in its options.") from None
    finally:
        if outer is None:
            stoppable.pop(thread, None)
        else:
            stoppable[thread] = outer
