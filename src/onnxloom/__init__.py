"""onnxloom: the ONNX runtime you can see into. The names in `__all__` are the public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxloom.errors import FeedError, GradientError, ModelError, OnnxLoomError, RunError, ShapeError
from onnxloom.version import __version__

if TYPE_CHECKING:
    from onnxloom.dims import Dim, ShapeConstraint
    from onnxloom.gradients.sweep import gradient
    from onnxloom.inspection.compare import compare
    from onnxloom.inspection.dot import to_dot
    from onnxloom.inspection.overview import show
    from onnxloom.inspection.page import to_html
    from onnxloom.inspection.precision import check_precision
    from onnxloom.inspection.protos import describe, from_bytes, to_bytes
    from onnxloom.inspection.python import to_python
    from onnxloom.inspection.text import to_text
    from onnxloom.inspection.values import summarize
    from onnxloom.passes.editing import extract, optimize, to_float64
    from onnxloom.runtime.options import ExecutionMode, GraphOptimizationLevel, SessionOptions, get_available_providers
    from onnxloom.runtime.session import InferenceSession
    from onnxloom.shapes.report import infer_shapes
    from onnxloom.shapes.result import OnnxKind, ShapeResult
    from onnxloom.shipping.ship import compile
    from onnxloom.tables.score import score, score_batches, score_schema

# Imported on first use, so that a program pays only for what it calls.
_HOMES = {
    "gradient": "gradients.sweep",
    "Dim": "dims",
    "OnnxKind": "shapes.result",
    "ShapeConstraint": "dims",
    "ShapeResult": "shapes.result",
    "infer_shapes": "shapes.report",
    "InferenceSession": "runtime.session",
    "SessionOptions": "runtime.options",
    "ExecutionMode": "runtime.options",
    "GraphOptimizationLevel": "runtime.options",
    "get_available_providers": "runtime.options",
    "check_precision": "inspection.precision",
    "compare": "inspection.compare",
    "compile": "shipping.ship",
    "describe": "inspection.protos",
    "extract": "passes.editing",
    "from_bytes": "inspection.protos",
    "optimize": "passes.editing",
    "show": "inspection.overview",
    "summarize": "inspection.values",
    "to_bytes": "inspection.protos",
    "to_dot": "inspection.dot",
    "to_float64": "passes.editing",
    "to_html": "inspection.page",
    "to_python": "inspection.python",
    "to_text": "inspection.text",
    "score": "tables.score",
    "score_batches": "tables.score",
    "score_schema": "tables.score",
}

__all__ = [
    "Dim",
    "ExecutionMode",
    "FeedError",
    "GradientError",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelError",
    "OnnxKind",
    "OnnxLoomError",
    "RunError",
    "SessionOptions",
    "ShapeConstraint",
    "ShapeError",
    "ShapeResult",
    "__version__",
    "check_precision",
    "compare",
    "compile",
    "describe",
    "extract",
    "from_bytes",
    "get_available_providers",
    "gradient",
    "infer_shapes",
    "optimize",
    "score",
    "score_batches",
    "score_schema",
    "show",
    "summarize",
    "to_bytes",
    "to_dot",
    "to_float64",
    "to_html",
    "to_python",
    "to_text",
]


def __getattr__(name: str) -> Any:
    if name in ("backend", "estimators"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
