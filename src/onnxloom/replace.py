"""Puts onnxloom's session in onnxruntime's package, for the libraries that call it there."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from importlib.util import find_spec
from typing import Any

import numpy as np

from onnxloom.compat import environment
from onnxloom.compat.binding import IOBinding
from onnxloom.compat.exceptions import as_onnxruntimes
from onnxloom.compat.options import RunOptions, SessionOptions
from onnxloom.compat.settings import twins
from onnxloom.compat.values import OrtValue
from onnxloom.compiler.targets.target import checked_precision
from onnxloom.errors import OnnxLoomError
from onnxloom.runtime.session import InferenceSession
from onnxloom.values import Value

_COLLECTION = "onnxruntime.capi.onnxruntime_inference_collection"
# What these methods of onnxruntime's options take cannot be read back.
_NOTED_METHODS = (
    *("add_free_dimension_override_by_name", "add_free_dimension_override_by_denotation", "add_initializer"),
    *("add_external_initializers", "add_external_initializers_from_files_in_memory"),
    *("set_load_cancellation_flag", "register_custom_ops_library"),
)


class ReplacingSession(InferenceSession):
    """It differs from its base only in using onnxruntime's classes for errors, values and default options."""

    # The class whose place it took, if onnxruntime is installed.
    replaced: Any = None
    default_precision = "highest"

    def __init__(self, path_or_bytes: Any, sess_options: Any = None, *arguments: Any, **keywords: Any) -> None:
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        keywords.setdefault("matmul_precision", self.default_precision)
        try:
            super().__init__(path_or_bytes, sess_options or _package().SessionOptions(), *arguments, **keywords)
        except OnnxLoomError as error:
            raise as_onnxruntimes(error, path_or_bytes) from None

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Value], run_options: Any = None
    ) -> list[Value]:
        try:
            return InferenceSession.run(self, output_names, input_feed, run_options)
        except OnnxLoomError as error:
            raise as_onnxruntimes(error) from error.__cause__

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        try:
            super().run_with_iobinding(iobinding, run_options)
        except OnnxLoomError as error:
            raise as_onnxruntimes(error, is_bound=True) from error.__cause__

    def _wrapped(self, value: Value) -> OrtValue:
        is_plain = isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.isbuiltin == 1
        return _package().OrtValue.ortvalue_from_numpy(value) if is_plain else OrtValue(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        replace_onnxruntime()
        super().__setstate__(state)
        self._model_bytes, self._sess_options = None, _package().SessionOptions()


def replace_onnxruntime(*, matmul_precision: str | None = None) -> None:
    """From now on `onnxruntime.InferenceSession` makes sessions of onnxloom. Call it before importing what uses that.

    If onnxruntime is not installed, `import onnxruntime` gives onnxloom's interface. Sessions that are made later
    have the `matmul_precision` that was last given. A second call does nothing else.
    """
    if matmul_precision is not None:
        ReplacingSession.default_precision = checked_precision(matmul_precision)
    if getattr(sys.modules.get("onnxruntime"), "InferenceSession", None) is ReplacingSession:
        return
    if find_spec("onnxruntime") is None:
        from onnxloom.compat.stand_in import install_stand_in

        install_stand_in()
    else:
        ReplacingSession.replaced = _package().InferenceSession
        _adapt(_package())
    vars(_package()).update(InferenceSession=ReplacingSession, IOBinding=IOBinding)
    vars(sys.modules[_COLLECTION]).update(InferenceSession=ReplacingSession)


def real_session_class() -> Any:
    """onnxruntime's own InferenceSession, replaced or not. None if it is not installed."""
    try:
        found = _package().InferenceSession
    except ImportError:
        return None
    return found.replaced if found is ReplacingSession else found


def _package() -> Any:
    return importlib.import_module("onnxruntime")


def _adapt(package: Any) -> None:
    # A library that saw a GPU on offer would put its tensors there.
    package.get_available_providers, package.get_device = environment.get_available_providers, environment.get_device
    for name in ("set_seed", "set_global_thread_pool_sizes"):
        if hasattr(package, name):
            setattr(package, name, _both(getattr(environment, name), getattr(package, name)))
    for name in _NOTED_METHODS:
        if hasattr(package.SessionOptions, name):
            setattr(package.SessionOptions, name, _both(_on_twin(name), getattr(package.SessionOptions, name)))
    package.RunOptions.add_active_adapter = RunOptions.add_active_adapter
    # Older releases lack it, and feeds are read through it.
    if not hasattr(package.OrtValue, "__array__"):
        package.OrtValue.__array__ = OrtValue.__array__


def _both(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
    @wraps(theirs)
    def call(*arguments: Any, **keywords: Any) -> None:
        ours(*arguments, **keywords)
        theirs(*arguments, **keywords)

    return call


def _on_twin(method: str) -> Callable[..., None]:
    return lambda options, *arguments: getattr(twins.setdefault(options, SessionOptions()), method)(*arguments)
