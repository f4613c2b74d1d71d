"""The Shapley values of a forest, and their tables."""

import numpy as np

from onnxloom.forests.shapley_plan import TABLED_SLOTS
from onnxloom.graph.model import PRIVATE
from onnxloom.shapes.registry import rule
from onnxloom.shapes.result import ShapeResult


@rule("ForestShapley", domain=PRIVATE)
def forest_shapley(
    background: ShapeResult,
    plan: ShapeResult,
    tables: ShapeResult | None = None,
    x: ShapeResult | None = None,
    *,
    size: int,
) -> ShapeResult:
    if x is None:
        return ShapeResult.tensor(np.dtype(np.float32), (size, TABLED_SLOTS))
    return ShapeResult.tensor(np.dtype(np.float64), (x.dims[0], size))
