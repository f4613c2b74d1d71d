"""A tied embedding, which exporters store twice: as a table, and transposed for the last layer."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxloom.graph.builder import make_node
from onnxloom.graph.model import Graph, Model
from onnxloom.training.loss.arithmetic import OPSETS
from onnxloom.training.model.storage import TRAINABLE_DTYPES
from onnxloom.values import Tensor

# A block of so many rows is transposed within the cache.
_COMPARED_ROWS = 256


def find_ties(graph: Graph) -> dict[str, str]:
    """For each initializer that a product reads and that is the transpose of an embedding, that embedding."""

    def matrices(position: int, *op_types: str) -> dict[str, Tensor]:
        names = (node.inputs[position] for node in graph.nodes if node.is_op(*op_types))
        found = {name: graph.initializers.get(name) for name in names}
        return {
            name: value
            for name, value in found.items()
            if isinstance(value, np.ndarray) and value.ndim == 2 and value.size and value.dtype.name in TRAINABLE_DTYPES
        }

    tables = matrices(0, "Gather")
    return {
        copy: table
        for copy, matrix in matrices(1, "MatMul", "Gemm").items()
        for table, rows in tables.items()
        if copy not in tables and _is_transpose(matrix, rows)
    }


def with_ties(model: Model, ties: Mapping[str, str]) -> Model:
    """Each copy is computed from its embedding."""
    if not ties:
        return model
    graph = model.graph
    nodes = (make_node("Transpose", [table], [copy], OPSETS[""]) for copy, table in ties.items())
    initializers = {name: value for name, value in graph.initializers.items() if name not in ties}
    inputs = tuple(info for info in graph.inputs if info.name not in ties)
    return replace(model, graph=replace(graph, nodes=(*nodes, *graph.nodes), inputs=inputs, initializers=initializers))


def without_repeats(model: Model) -> Model:
    """Each copy is a view of its embedding, and so takes no memory."""
    graph = model.graph
    views = {copy: graph.constant(table).T for copy, table in find_ties(graph).items()}
    return replace(model, graph=replace(graph, initializers={**graph.initializers, **views})) if views else model


def with_copies(weights: Mapping[str, Tensor], ties: Mapping[str, str]) -> dict[str, Tensor]:
    return {copy: weights[table].T for copy, table in ties.items() if table in weights} | dict(weights)


def _is_transpose(matrix: Tensor, rows: Tensor) -> bool:
    if matrix.shape != rows.shape[::-1] or matrix.dtype != rows.dtype or not np.array_equal(matrix[:, -1], rows[-1]):
        return False
    # Two tables of zeros are equal by chance.
    if not rows.min() < rows.max():
        return False
    # By their bits, for a zero has a sign.
    first, second = (values.view(f"u{values.itemsize}") for values in (matrix.T, rows))
    starts = range(0, len(rows), _COMPARED_ROWS)
    return all(np.array_equal(first[at : at + _COMPARED_ROWS], second[at : at + _COMPARED_ROWS]) for at in starts)
