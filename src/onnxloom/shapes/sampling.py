"""Random operators."""

from collections.abc import Sequence

from onnxloom.graph.element_types import dtype_of
from onnxloom.graph.model import PRIVATE
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("RandomNormal", "RandomUniform")
def random(*, shape: Sequence[int], dtype: int) -> ShapeResult:
    return ShapeResult.tensor(dtype_of(dtype), shape)


@rule("RandomNormalLike", "RandomUniformLike", "Bernoulli")
def random_like(x: ShapeResult, *, dtype: int | None) -> ShapeResult:
    return x.astype(x.dtype if dtype is None else dtype_of(dtype))


@rule("RunSeed", domain=PRIVATE)
def run_seed() -> ShapeResult:
    return ShapeResult.tensor("int64", ())


@rule("Multinomial")
def multinomial(logits: ShapeResult, *, dtype: int, sample_size: int) -> ShapeResult:
    if logits.shape is not None and logits.rank != 2:
        raise ValueError("it needs a matrix with a column for each class")
    return ShapeResult.tensor(dtype_of(dtype), (logits.shape[0] if logits.shape else None, sample_size))


@rule("Dropout")
def dropout(x: ShapeResult, *settings: ShapeResult | None, opset: int) -> tuple[ShapeResult, ShapeResult]:
    return x.astype(x.dtype), x.astype(bool if opset >= 10 else x.dtype)
