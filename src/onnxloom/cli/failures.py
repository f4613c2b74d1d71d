"""Ends a command that fails with one message, and never a traceback."""

import functools
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import typer

from onnxloom.errors import OnnxLoomError, printable, quoted

_TRACEBACK_VARIABLE = "ONNXLOOM_TRACEBACK"
_EXTRAS = {
    "sklearn": "estimators",
    "pandas": "convert",
    "joblib": "convert",
    "dask": "dask",
    "distributed": "dask",
    "cloudpickle": "dask",
    "onnxruntime": "compare",
    "PIL": "images",
    "matplotlib": "plot",
    "graphviz": "plot",
    "tokenizers": "generate",
    "jinja2": "generate",
}


class _TerminatedError(KeyboardInterrupt):
    """Unwinds like Ctrl-C, so that temporary files are removed."""


def unwind_on_termination() -> None:
    def terminate(*_: object) -> None:
        raise _TerminatedError

    signal.signal(signal.SIGTERM, terminate)


def show_warnings_plainly() -> None:
    def plain(message: Warning | str, *_: object, **__: object) -> str:
        return f"onnxloom: warning: {printable(str(message))}\n"

    warnings.formatwarning = plain


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        try:
            command(*arguments, **options)
            sys.stdout.flush()
        except BrokenPipeError:
            # The reader has all it wants. Python would try the pipe again as it exits, and complain.
            _discard_output()
        except KeyboardInterrupt as error:
            _stop("Interrupted.", 128 + (signal.SIGTERM if isinstance(error, _TerminatedError) else signal.SIGINT))
        except Exception as error:
            # Typer's own exits and usage errors carry a status, and are its to report.
            if hasattr(error, "exit_code") or isinstance(error, typer.Abort) or os.environ.get(_TRACEBACK_VARIABLE):
                raise
            _stop(_message(error), 1)

    return run


def _message(error: Exception) -> str:
    if isinstance(error, OnnxLoomError):
        return str(error)
    if isinstance(error, ImportError) and (package := (error.name or "").partition(".")[0]) in _EXTRAS:
        return f"This needs {package}. Install it with: pip install 'onnxloom[{_EXTRAS[package]}]'"
    if isinstance(error, OSError):
        return f"{error.strerror or error}{f': {quoted(error.filename)}' if error.filename else ''}."
    if isinstance(error, MemoryError):
        return f"Out of memory. {error}".strip()
    return f"Unexpected {type(error).__name__}: {error}. Set {_TRACEBACK_VARIABLE}=1 to see where."


def _stop(message: str, status: int) -> NoReturn:
    try:
        sys.stdout.flush()
    except OSError:
        _discard_output()
    print("onnxloom:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.exit(status)


def _discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
