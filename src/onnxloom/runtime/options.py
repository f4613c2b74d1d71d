"""The options of a session, as code written for onnxruntime expects them."""

from dataclasses import dataclass
from enum import IntEnum

from onnxloom.executable.session import CPU_PROVIDER


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


class GraphOptimizationLevel(IntEnum):
    """Accepted and ignored: `engine` decides whether a graph is rewritten."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Accepted and ignored: nodes run in order, and threads share the work inside them."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` has an effect; 0 uses every core. Other settings are accepted and ignored."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    log_severity_level: int = 2
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: int = ExecutionMode.ORT_SEQUENTIAL

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Accepted and ignored: the entries tune onnxruntime's internals."""
