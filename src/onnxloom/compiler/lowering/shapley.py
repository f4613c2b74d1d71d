"""The Shapley values of a forest. Its plan and tables are inputs, so nothing of a background reaches the cache."""

import numpy as np

from onnxloom.compiler.formulas import FLOAT32
from onnxloom.compiler.lowering.elementwise import FLOAT64
from onnxloom.compiler.lowering.operand import Operand
from onnxloom.compiler.lowering.registry import expect, lowering
from onnxloom.compiler.routines.shapley import tables_kernel, values_kernel
from onnxloom.forests.shapley_plan import TABLED_SLOTS, Patterns
from onnxloom.graph.model import PRIVATE


@lowering("ForestShapley", domain=PRIVATE)
def forest_shapley(
    background: Operand,
    plan: Operand,
    tables: Operand | None = None,
    x: Operand | None = None,
    *,
    patterns: str,
    size: int,
    scratch_bytes: int,
    block_rows: int,
    work: int,
) -> Operand:
    # The kernels trust the plan, so a model file must not reach them.
    expect(isinstance(patterns, Patterns), "only an Explainer can make it")
    builder = plan.builder
    (n_background, width) = background.shape
    source, memory = builder.dense(background), builder.dense(plan)
    scratch = builder.new_buffer(plan.dtype, (scratch_bytes,))
    settings = (background.dtype, np.dtype(str(patterns)))
    if x is None or tables is None:
        result = builder.new_buffer(FLOAT32, (size, TABLED_SLOTS))
        kernel = tables_kernel(builder.target, *settings)
        arguments = (1, width, source, result, scratch, memory, n_background, source, result, block_rows)
    else:
        result = builder.new_buffer(FLOAT64, (x.shape[0], size))
        kernel = values_kernel(builder.target, *settings)
        rows, entries = builder.dense(x), builder.dense(tables)
        arguments = (x.shape[0], width, rows, result, scratch, memory, n_background, source, entries, block_rows)  # type: ignore[assignment]
    builder.call("Shapley values", kernel, arguments, (result, scratch), work, best_rows=block_rows)
    return builder.whole(result)
