"""The options of a session and of a run, as code written for onnxruntime sets them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from onnxloom.errors import OnnxLoomError, quoted


class GraphOptimizationLevel(IntEnum):
    """`engine` decides whether the graph that runs is rewritten. This decides it for `optimized_model_filepath`."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Accepted and ignored: nodes run in order, and threads share the work inside them."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """Accepted and ignored: the compiler orders the work."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class MissingEntryError(OnnxLoomError, RuntimeError):
    """Code written for onnxruntime catches RuntimeError to learn that an entry is not set."""


class Additions:
    """What the methods of a SessionOptions have added. Each dataclass would add a millisecond to every start."""

    def __init__(self) -> None:
        self.entries: dict[str, str] = {}
        self.sizes_by_name: dict[str, int] = {}
        self.sizes_by_denotation: dict[str, int] = {}
        self.initializers: dict[str, Any] = {}
        self.external_initializers: dict[str, Any] = {}
        self.external_files: dict[str, bytes] = {}
        self.providers: list[str] = []
        self.is_load_cancelled = False


@dataclass
class SessionOptions:
    """Threads, the optimized file and profiling have an effect. The other fields tune onnxruntime's internals."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    log_severity_level: int = 2
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL
    execution_order: int = ExecutionOrder.DEFAULT
    optimized_model_filepath: str | os.PathLike[str] = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    use_per_session_threads: bool = True
    use_deterministic_compute: bool = False
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_verbosity_level: int = 0
    logid: str = ""
    _added: Additions = field(default_factory=Additions, init=False, repr=False, compare=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._added.entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._added.entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the inputs' sizes of that name."""
        self._added.sizes_by_name[name] = _checked_size(name, size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._added.sizes_by_denotation[denotation.lower()] = _checked_size(denotation, size)

    def add_initializer(self, name: str, value: Any) -> None:
        """Replaces the initializer of that name, in any model that has one."""
        self._added.initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Supplies initializers that the model keeps in other files, which then need not exist."""
        _check_pairs(names, values)
        self._added.external_initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        _check_pairs(names, buffers, lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._added.external_files[os.path.normpath(name)] = bytes(memoryview(buffer).cast("B")[:length])

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        self._added.providers.append(name)

    def has_providers(self) -> bool:
        return bool(self._added.providers)

    def set_load_cancellation_flag(self, value: bool) -> None:
        """While it is set, no session is made with these options."""
        self._added.is_load_cancelled = value

    def register_custom_ops_library(self, path: str) -> None:
        raise OnnxLoomError(
            f"The library {quoted(path)} is written for onnxruntime, and onnxloom cannot load it. "
            "Give its operators as functions: InferenceSession(model, operators={(domain, name): function})."
        )


class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that have these options. The rest has no effect."""

    terminate = False
    only_execute_path_to_fetches = False
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        raise OnnxLoomError("LoRA adapters are not supported. Feed their weights as the inputs that they are.")


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise MissingEntryError(f"The options have no entry {quoted(key)}.")
    return entries[key]


def _checked_size(name: str, size: int) -> int:
    if not hasattr(size, "__index__") or size < 0:
        raise OnnxLoomError(f"The size for {quoted(name)} must be an integer of 0 or more, not {quoted(size)}.")
    return int(size)


def _check_pairs(names: Sequence[str], *others: Sequence[Any]) -> None:
    if any(len(other) != len(names) for other in others):
        raise OnnxLoomError(f"There are {len(names)} names, so each other list must have {len(names)} items.")
