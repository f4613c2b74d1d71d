"""Errors that are onnxloom's and onnxruntime's at once, so that `except` clauses written for either catch them."""

import importlib
import os
from functools import cache
from typing import Any

from onnxloom.errors import FeedError, ModelError, OnnxLoomError, RunError

HOME = "onnxruntime.capi.onnxruntime_pybind11_state"
NAMES = (
    *("Fail", "InvalidArgument", "NoSuchFile", "NoModel", "EngineError", "RuntimeException", "InvalidProtobuf"),
    *("ModelLoaded", "NotImplemented", "InvalidGraph", "EPFail", "ModelLoadCanceled"),
)


def as_onnxruntimes(error: OnnxLoomError, model: object = None, *, is_bound: bool = False) -> OnnxLoomError:
    """Which class it raises often depends on the operator, so an error has all that it raises for such a fault.

    `model` is what was being loaded. A run through an I/O binding raises RuntimeError there.
    """
    names: tuple[str, ...] = ("Fail", "InvalidArgument")
    if isinstance(error, ModelError):
        if isinstance(model, str | os.PathLike) and not os.path.exists(model):  # noqa: PTH110 - it never raises
            names = ("NoSuchFile",)
        elif "is not an ONNX model" in str(error):
            names += ("InvalidProtobuf",)
        elif "cancellation flag" in str(error):
            names = ("ModelLoadCanceled",)
        else:
            names += ("InvalidGraph", "NotImplemented", "RuntimeException")
    elif isinstance(error, RunError):
        names += ("RuntimeException",)
    elif isinstance(error, FeedError):
        names = ("InvalidArgument", "ValueError")
    plain = next(kind for kind in type(error).__mro__ if kind.__module__ != __name__)
    names += ("RuntimeError",) * is_bound
    return _made(plain, names, error.args, vars(error)).with_traceback(error.__traceback__)


def _made(plain: type, names: tuple[str, ...], args: tuple[Any, ...], state: dict[str, Any]) -> OnnxLoomError:
    error = _joint_class(plain, names)(*args)
    vars(error).update(state)
    return error


@cache
def _joint_class(plain: type, names: tuple[str, ...]) -> Any:
    known = {"ValueError": ValueError, "RuntimeError": RuntimeError} | vars(importlib.import_module(HOME))
    theirs = (known.get(name, known["Fail"]) for name in names)

    def reduce(error: OnnxLoomError) -> tuple[Any, ...]:
        return _made, (plain, names, error.args, vars(error))

    return type(plain.__name__, (plain, *dict.fromkeys(theirs)), {"__module__": __name__, "__reduce__": reduce})
