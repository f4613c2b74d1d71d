"""onnxruntime's functions about the whole process. There is one provider, and no log, telemetry or shared allocator."""

import sys
from collections.abc import Callable
from types import SimpleNamespace

from onnxloom.errors import OnnxLoomError, quoted
from onnxloom.executable.session import CPU_PROVIDER
from onnxloom.version import __version__

process = SimpleNamespace(threads=0, seed=None)


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CPU_PROVIDER]


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"onnxloom {__version__}, on Python {sys.version.split()[0]} for {sys.platform}"


def print_debug_info() -> None:
    print(get_build_info())


def has_collective_ops() -> bool:
    return False


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """The threads of later sessions whose options have `use_per_session_threads=False`."""
    process.threads = intra_op_num_threads


def set_seed(seed: int) -> None:
    """Seeds the random nodes of later sessions, but for those that have a `seed` of their own."""
    if not hasattr(seed, "__index__"):
        raise OnnxLoomError(f"The seed must be an integer, not {quoted(seed)}.")
    process.seed = int(seed)


def set_default_logger_severity(severity: int) -> None:
    """Accepted and ignored: onnxloom keeps no log, and warns through `warnings`."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Accepted and ignored, as the severity is."""


def set_default_logger_callback(callback: Callable[..., None] | None, severity: int = 2) -> None:
    """Accepted and never called."""


def disable_telemetry_events() -> None:
    """onnxloom sends nothing anywhere."""


def enable_telemetry_events() -> None:
    """Accepted and ignored: onnxloom sends nothing anywhere."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Accepted and ignored: sessions need none of these libraries."""
