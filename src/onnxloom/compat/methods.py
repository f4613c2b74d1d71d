"""The methods that a session has because onnxruntime's does."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxloom.compat.options import SessionOptions
from onnxloom.compat.settings import Providers, SessionSettings, check_providers
from onnxloom.errors import FeedError
from onnxloom.executable.session import CPU_PROVIDER, BaseSession
from onnxloom.values import Value

if TYPE_CHECKING:
    from onnxloom.compat.background import Callback
    from onnxloom.compat.binding import IOBinding
    from onnxloom.compat.memory import OrtMemoryInfo
    from onnxloom.compat.profiling import Recording
    from onnxloom.compat.values import OrtValue


class CompatibleSession(BaseSession):
    """Libraries read `_model_path`, `_sess_options`, `_providers` and `_provider_options`, private as they look."""

    _recording: Recording | None = None

    def _configure(self, model: object, options: Any, providers: Providers) -> SessionSettings:
        settings = SessionSettings(SessionOptions() if options is None else options)
        check_providers(providers or settings.added.providers, stacklevel=4)
        self._model_path = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._sess_options = settings.options
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()
        if (prefix := settings.profile_prefix) is not None:
            from onnxloom.compat.profiling import Recording

            self._recording = Recording(prefix)
        return settings

    def _start_recording(self) -> None:
        """Once the session is whole. Its file is written at the latest when it is dropped."""
        if self._recording is not None:
            self._end_recording = weakref.finalize(self, self._recording.finish)

    def _donating_program(self, outputs: Sequence[str], fed: Iterable[str], donated: Mapping[str, str]) -> Any:
        raise NotImplementedError

    def _recorded(self, program: Any) -> Any:
        if self._recording is None:
            return program
        from onnxloom.compat.profiling import RecordedProgram

        return RecordedProgram(program, self._recording)

    def end_profiling(self) -> str:
        """Writes what `enable_profiling` has recorded, and gives the file's path; or "" if there is nothing to end."""
        return (self._recording and self._end_recording()) or ""

    def get_profiling_start_time_ns(self) -> int:
        return self._recording.start_ns if self._recording else 0

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(self, providers: Providers = None, provider_options: Any = None) -> None:
        """The session stays on the CPU, and warns if that is not among them."""
        check_providers(providers, stacklevel=3)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back from."""

    enable_fallback = disable_fallback

    def get_tuning_results(self) -> list[Any]:
        return []

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        from onnxloom.compat.memory import OrtMemoryInfo

        return [OrtMemoryInfo() for _ in self._signature.inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        from onnxloom.compat.memory import OrtMemoryInfo

        return [OrtMemoryInfo() for _ in self._signature.outputs]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: Any = None,
    ) -> list[OrtValue]:
        return [*map(self._wrapped, self.run(output_names, _plain_feeds(input_dict_ort_values), run_options))]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Value],
        callback: Callback,
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Returns at once. Another thread calls `callback(results, user_data, error)`, with "" for no error."""
        from onnxloom.compat.background import run_in_background

        run_in_background(partial(self.run, output_names, _plain_feeds(input_feed), run_options), callback, user_data)

    def io_binding(self) -> IOBinding:
        from onnxloom.compat.binding import IOBinding

        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        iobinding._run(self, run_options)

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        from onnxloom.compat.values import OrtValue

        return self._wrapped(OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type).numpy())

    def _wrapped(self, value: Value) -> OrtValue:
        from onnxloom.compat.values import OrtValue

        return OrtValue(value)


def _plain_feeds(feeds: Mapping[str, Any]) -> dict[str, Value]:
    from onnxloom.compat.values import plain_value

    if not isinstance(feeds, Mapping):
        raise FeedError(f"Feeds are a dict from input names to values, not a {type(feeds).__name__}.")
    return {name: plain_value(value) for name, value in feeds.items()}
