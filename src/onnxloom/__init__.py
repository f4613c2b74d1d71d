"""onnxloom: the ONNX runtime you can see into. The names in `__all__` are the public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxloom.errors import FeedError, GradientError, ModelError, OnnxLoomError, RunError, ShapeError
from onnxloom.forks import delaying_forks
from onnxloom.version import __version__

if TYPE_CHECKING:
    from onnxloom.compat.binding import IOBinding
    from onnxloom.compat.environment import (
        disable_telemetry_events,
        enable_telemetry_events,
        get_all_providers,
        get_available_providers,
        get_build_info,
        get_device,
        get_version_string,
        has_collective_ops,
        preload_dlls,
        print_debug_info,
        set_default_logger_callback,
        set_default_logger_severity,
        set_default_logger_verbosity,
        set_global_thread_pool_sizes,
        set_seed,
    )
    from onnxloom.compat.memory import (
        OrtAllocatorType,
        OrtArenaCfg,
        OrtDevice,
        OrtMemoryInfo,
        OrtMemType,
        create_and_register_allocator,
        create_and_register_allocator_v2,
    )
    from onnxloom.compat.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
    )
    from onnxloom.compat.values import OrtValue, copy_tensors
    from onnxloom.dims import Dim, ShapeConstraint
    from onnxloom.executable.signature import ModelMetadata, NodeArg
    from onnxloom.explanation.explainer import Explainer
    from onnxloom.generation.generate import generate
    from onnxloom.gradients.sweep import gradient
    from onnxloom.inspection.comparing.compare import compare
    from onnxloom.inspection.page.document import to_html
    from onnxloom.inspection.precision.study import check_precision
    from onnxloom.inspection.values import summarize
    from onnxloom.inspection.views.dot import to_dot
    from onnxloom.inspection.views.overview import show
    from onnxloom.inspection.views.protos import describe, from_bytes, to_bytes
    from onnxloom.inspection.views.python import to_python
    from onnxloom.inspection.views.text import to_text
    from onnxloom.passes.editing import extract, optimize, to_float64
    from onnxloom.replace import replace_onnxruntime
    from onnxloom.runtime.session import InferenceSession
    from onnxloom.shapes.report import infer_shapes
    from onnxloom.shapes.result import OnnxKind, ShapeResult
    from onnxloom.shipping.ship import compile
    from onnxloom.tables.score import score, score_batches, score_schema
    from onnxloom.verification.convert import convert
    from onnxloom.verification.verify import verify

# Imported on first use, so that a program pays only for what it calls.
_HOMES = {
    "Explainer": "explanation.explainer",
    "generate": "generation.generate",
    "gradient": "gradients.sweep",
    "Dim": "dims",
    "OnnxKind": "shapes.result",
    "ShapeConstraint": "dims",
    "ShapeResult": "shapes.result",
    "infer_shapes": "shapes.report",
    "InferenceSession": "runtime.session",
    "IOBinding": "compat.binding",
    "disable_telemetry_events": "compat.environment",
    "enable_telemetry_events": "compat.environment",
    "get_all_providers": "compat.environment",
    "get_available_providers": "compat.environment",
    "get_build_info": "compat.environment",
    "get_device": "compat.environment",
    "get_version_string": "compat.environment",
    "has_collective_ops": "compat.environment",
    "preload_dlls": "compat.environment",
    "print_debug_info": "compat.environment",
    "set_default_logger_callback": "compat.environment",
    "set_default_logger_severity": "compat.environment",
    "set_default_logger_verbosity": "compat.environment",
    "set_global_thread_pool_sizes": "compat.environment",
    "set_seed": "compat.environment",
    "OrtAllocatorType": "compat.memory",
    "OrtArenaCfg": "compat.memory",
    "OrtDevice": "compat.memory",
    "OrtMemoryInfo": "compat.memory",
    "OrtMemType": "compat.memory",
    "create_and_register_allocator": "compat.memory",
    "create_and_register_allocator_v2": "compat.memory",
    "ExecutionMode": "compat.options",
    "ExecutionOrder": "compat.options",
    "GraphOptimizationLevel": "compat.options",
    "RunOptions": "compat.options",
    "SessionOptions": "compat.options",
    "OrtValue": "compat.values",
    "copy_tensors": "compat.values",
    "ModelMetadata": "executable.signature",
    "NodeArg": "executable.signature",
    "replace_onnxruntime": "replace",
    "check_precision": "inspection.precision.study",
    "compare": "inspection.comparing.compare",
    "compile": "shipping.ship",
    "describe": "inspection.views.protos",
    "extract": "passes.editing",
    "from_bytes": "inspection.views.protos",
    "optimize": "passes.editing",
    "show": "inspection.views.overview",
    "summarize": "inspection.values",
    "to_bytes": "inspection.views.protos",
    "to_dot": "inspection.views.dot",
    "to_float64": "passes.editing",
    "to_html": "inspection.page.document",
    "to_python": "inspection.views.python",
    "to_text": "inspection.views.text",
    "convert": "verification.convert",
    "verify": "verification.verify",
    "score": "tables.score",
    "score_batches": "tables.score",
    "score_schema": "tables.score",
}

__all__ = [
    "Dim",
    "ExecutionMode",
    "ExecutionOrder",
    "Explainer",
    "FeedError",
    "GradientError",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "OnnxKind",
    "OnnxLoomError",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunError",
    "RunOptions",
    "SessionOptions",
    "ShapeConstraint",
    "ShapeError",
    "ShapeResult",
    "__version__",
    "check_precision",
    "compare",
    "compile",
    "convert",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "describe",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "extract",
    "from_bytes",
    "generate",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "gradient",
    "has_collective_ops",
    "infer_shapes",
    "optimize",
    "preload_dlls",
    "print_debug_info",
    "replace_onnxruntime",
    "score",
    "score_batches",
    "score_schema",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "show",
    "summarize",
    "to_bytes",
    "to_dot",
    "to_float64",
    "to_html",
    "to_python",
    "to_text",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in ("backend", "estimators"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with delaying_forks():
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
