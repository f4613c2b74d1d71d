"""Reads the arguments of onnxruntime's InferenceSession. The options may be its own class or ours."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

from onnxloom.compat.environment import process
from onnxloom.compat.options import Additions, GraphOptimizationLevel, SessionOptions
from onnxloom.errors import ModelError, OnnxLoomError, listed, quoted
from onnxloom.executable.session import CPU_PROVIDER

if TYPE_CHECKING:
    from onnxloom.graph.model import Model

Providers: TypeAlias = Iterable[str | tuple[str, Any]] | None

# onnxruntime's options do not give back what their methods took, so `replace_onnxruntime` keeps a twin of each.
twins: WeakKeyDictionary[object, SessionOptions] = WeakKeyDictionary()

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SAVED_DATA = "session.optimized_model_external_initializers_file_name"
_LEAST_SAVED_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"
_NO_ORT_FORMAT = "onnxruntime's own file format is neither read nor written"
# The entries that ask for a file or a refusal: the values that do not, and why onnxloom cannot oblige.
_REFUSED = {
    "session.load_model_format": (("ONNX",), _NO_ORT_FORMAT),
    "session.save_model_format": (("ONNX",), _NO_ORT_FORMAT),
    "ep.context_enable": (("0",), "`onnxloom.compile` is what writes a compiled model"),
    "session.compile_only": (("0",), "`onnxloom.compile` is what writes a compiled model"),
    "session.save_external_prepacked_constant_initializers": (("0",), "packed weights are kept only in the cache"),
    "session.disable_cpu_ep_fallback": (("0",), "sessions run on the CPU"),
    "session.collect_node_memory_stats_to_file": ((), "`session.profile` is what gives the bytes of each node"),
    "session.moe_expert_counter_state_file": ((), "experts are not counted"),
}
_TUNING_KEYWORDS = frozenset(("disabled_optimizers", "enable_fallback", "read_config_from_model"))


class SessionSettings:
    """What the options ask of a session. Whatever would change answers or files, and is not done, is refused here."""

    def __init__(self, options: Any) -> None:
        if not hasattr(options, "intra_op_num_threads"):
            raise OnnxLoomError(f"sess_options must be a SessionOptions or None, not {quoted(options)}.")
        self.options = options
        own = options if isinstance(options, SessionOptions) else twins.get(options) if options.__hash__ else None
        self.added: Additions = own._added if own else Additions()
        if self.added.is_load_cancelled:
            raise ModelError("The model is not loaded, because its options have the cancellation flag set.")
        for key, (harmless, reason) in _REFUSED.items():
            if (value := self._entry(key)) and value not in harmless:
                raise OnnxLoomError(f"The config entry {key} = {quoted(value)} is not supported: {reason}.")
        self._saved_path = os.fspath(getattr(options, "optimized_model_filepath", ""))
        if self._saved_path.endswith(".ort") and not self._entry("session.save_model_format"):
            raise OnnxLoomError(f"Cannot write {quoted(self._saved_path)}: {_NO_ORT_FORMAT}.")

    def _entry(self, key: str) -> str:
        try:
            return self.options.get_session_config_entry(key)
        except (RuntimeError, AttributeError):
            return ""

    @property
    def threads(self) -> int | None:
        """onnxruntime takes any number below 1 for every core."""
        is_own = getattr(self.options, "use_per_session_threads", True)
        count = self.options.intra_op_num_threads if is_own else process.threads
        return None if isinstance(count, int) and count < 1 else count

    @property
    def profile_prefix(self) -> str | None:
        return self.options.profile_file_prefix if getattr(self.options, "enable_profiling", False) else None

    @property
    def gives_weights(self) -> bool:
        return bool(self.added.initializers or self.added.external_initializers or self.added.external_files)

    def edited(self, model: Any) -> Any:
        """The model that is to run. Most options leave it as it is, and unread."""
        added, folder = self.added, self._entry(_DATA_FOLDER)
        sizes = added.sizes_by_name or added.sizes_by_denotation
        if not (folder or sizes or self.gives_weights):
            return model
        from onnxloom.compat.edits import edited_model

        return edited_model(model, added, folder)

    @property
    def needs_graph(self) -> bool:
        return bool(self._saved_path)

    def use_graph(self, model: Model) -> None:
        from onnxloom.compat.saving import save_optimized

        as_written = int(self.options.graph_optimization_level) == GraphOptimizationLevel.ORT_DISABLE_ALL
        data_name, least_bytes = self._entry(_SAVED_DATA), self._entry(_LEAST_SAVED_BYTES)
        save_optimized(model, self._saved_path, as_written, data_name, least_bytes)


def check_providers(providers: Providers, stacklevel: int) -> None:
    given = [providers] if isinstance(providers, str) else providers or ()
    try:
        names = [provider if isinstance(provider, str) else provider[0] for provider in given]
    except (TypeError, LookupError):
        raise OnnxLoomError(f"providers is a list of names, or of (name, options), not {quoted(providers)}.") from None
    if names and CPU_PROVIDER not in names:
        warnings.warn(f"onnxloom has no provider {listed(names)}, so the model runs on the CPU.", stacklevel=stacklevel)


def check_keywords(keywords: Iterable[str], own: Iterable[str]) -> None:
    """onnxruntime ignores any keyword that it does not know. A slip in one of our `own` must not pass so."""
    for keyword in set(keywords) - _TUNING_KEYWORDS:
        from difflib import get_close_matches

        if meant := get_close_matches(keyword, own, 1, cutoff=0.8):
            raise TypeError(f"InferenceSession has no argument {keyword!r}. Did you mean {meant[0]!r}?")
        warnings.warn(f"InferenceSession has no argument {keyword!r}, and ignores it.", stacklevel=3)
