"""onnxloom: the ONNX runtime you can see into. The names in `__all__` are the public interface."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxloom.errors import FeedError, GradientError, ModelError, OnnxLoomError, RunError, ShapeError
from onnxloom.version import __version__

if TYPE_CHECKING:
    from onnxloom.dims import Dim, ShapeConstraint
    from onnxloom.inspection.shapes import infer_shapes
    from onnxloom.runtime.metadata import SessionOptions
    from onnxloom.runtime.session import InferenceSession
    from onnxloom.shapes.result import OnnxKind, ShapeResult
    from onnxloom.tables.score import score, score_batches, score_schema

# Imported on first use, so that a program pays only for what it calls.
_HOMES = {
    "Dim": "dims",
    "OnnxKind": "shapes.result",
    "ShapeConstraint": "dims",
    "ShapeResult": "shapes.result",
    "infer_shapes": "inspection.shapes",
    "InferenceSession": "runtime.session",
    "SessionOptions": "runtime.metadata",
    "score": "tables.score",
    "score_batches": "tables.score",
    "score_schema": "tables.score",
}

__all__ = [
    "Dim",
    "FeedError",
    "GradientError",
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
    "infer_shapes",
    "score",
    "score_batches",
    "score_schema",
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
