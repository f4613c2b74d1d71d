"""Splits off the frozen front of a graph: what no trained weight affects, and so needs to run only once."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from onnxloom.graph.model import Graph, Model, ValueInfo
from onnxloom.passes.prune import prune
from onnxloom.runtime.planner import Operators
from onnxloom.tables.batches import count_rows, take_rows
from onnxloom.training.data.rows import Rows
from onnxloom.training.data.runner import BatchRunner
from onnxloom.training.model.draws import draws
from onnxloom.training.model.flow import downstream
from onnxloom.values import Value

# Dynamic quantization lets the rows of a batch sway one another a little.
_SWAY = 0.05


def per_row_values(model: Model, weights: Collection[str], rows: Rows, operators: Operators) -> set[str]:
    """The frozen values that have a row for each sample, which depends on that sample alone.

    It is found by trial on two overlapping batches, which works for any operator, whatever is known of its shapes.
    """
    graph = model.graph
    drawn = [name for node in graph.nodes if draws(node, graph) for name in node.outputs]
    frozen = downstream(graph.nodes, graph.input_names) - downstream(graph.nodes, [*weights, *drawn])
    names = [name for name in graph.producers if name in frozen]
    if not names:
        return set()
    runner, picks = (
        BatchRunner(model, names, "numpy", operators=operators),
        np.linspace(0, count_rows(rows) - 1, 3).astype(int),
    )
    three, two = (runner.run_once(take_rows(rows, chosen)) for chosen in (picks, picks[1:]))
    return {name for name, *results in zip(names, three, two, strict=True) if _is_per_row(*results)}


def _is_per_row(three: Value, two: Value) -> bool:
    if not (isinstance(three, np.ndarray) and three.ndim and len(three) == 3 and three[1:].shape == two.shape):
        return False
    # Text is padded to the longest row of its batch, and an empty cache is not worth feeding.
    if three.dtype.hasobject or not three.size:
        return False
    first, second = (np.nan_to_num(a.astype(np.float64), posinf=0, neginf=0) for a in (three[1:], two))
    return bool(np.abs(first - second).sum() <= _SWAY * np.abs(second).sum())


def behind(graph: Graph, cuts: Collection[str]) -> Graph:
    """The part of `graph` that follows `cuts`. Those that it reads become its inputs, with no types."""
    nodes = (
        replace(node, outputs=tuple(f"{name}:unused" if name in cuts else name for name in node.outputs))
        for node in graph.nodes
    )
    rest = prune(replace(graph, nodes=tuple(nodes), inputs=()))
    return replace(rest, inputs=tuple(map(ValueInfo, rest.outer_names)))
