"""Follows the contents of small tensors by running the kernels on them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloom.executable.plan import as_results
from onnxloom.graph.model import Node
from onnxloom.kernels.registry import bind_kernel, kernel
from onnxloom.opset.randomness import RANDOM_OPERATORS
from onnxloom.opset.traits import Trait, data_positions, has_trait
from onnxloom.shapes.result import MOST_VALUES, OnnxKind, ShapeResult

_SELECTING = frozenset(["Compress", "NonZero", "Unique"])


def with_contents(node: Node, inputs: Sequence[ShapeResult | None], outputs: list[ShapeResult]) -> list[ShapeResult]:
    """`outputs` with their contents, where the inputs' contents are known and everything is small."""
    if (
        node.domain
        or node.is_op(*RANDOM_OPERATORS, "Dropout")
        or not inputs
        or all(o.array is not None for o in outputs)
    ):
        return outputs
    given = [result for result in inputs if result]
    constant = all(result.array is not None and result.array.size <= MOST_VALUES for result in given)
    # Operators that only move elements can move formulas.
    if not (constant or has_trait(node, Trait.MOVES)) or any(node.subgraphs):
        return outputs
    if not all(o.kind is OnnxKind.TENSOR and (o.is_small or node.op_type in _SELECTING) for o in outputs):
        return outputs
    if constant:
        arrays = _run(node, [result and result.array for result in inputs])
        return outputs if arrays is None else [ShapeResult.constant(array) for array in arrays]
    moved = data_positions(node)
    if all(given[index].values is None for index in moved):
        return outputs
    arguments = [r and (_formulas(r) if index in moved else r.array) for index, r in enumerate(inputs)]
    if sum(argument is not None for argument in arguments) < len(given) or (arrays := _run(node, arguments)) is None:
        return outputs
    return [output.with_values(array) for output, array in zip(outputs, arrays, strict=True)]


def _formulas(result: ShapeResult) -> Any:
    values = result.values
    return np.full(result.static_shape or (), None) if values is None and result.is_small else values


def _run(node: Node, arguments: list[Any]) -> list[Any] | None:
    """None if the kernel fails, which is for a run to report."""
    function = kernel.find(node)
    if function is None:
        return None
    try:
        with np.errstate(all="ignore"):
            results = as_results(bind_kernel(function, node)(*arguments))[: len(node.outputs)]
    except Exception:
        return None
    return [np.asarray(result) for result in results] if len(results) == len(node.outputs) else None
