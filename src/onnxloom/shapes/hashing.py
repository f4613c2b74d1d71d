"""MurmurHash3."""

from onnxloom.graph.model import MICROSOFT
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("MurmurHash3", domain=MICROSOFT)
def murmur_hash(x: ShapeResult, *, positive: int) -> ShapeResult:
    return x.astype("uint32" if positive else "int32")
