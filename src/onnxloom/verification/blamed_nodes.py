"""Finds the nodes of the file that do the work of a step."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxloom.graph.model import Graph, Node, ValueInfo
from onnxloom.passes.prune import prune
from onnxloom.verification.trial import Trial

_PLUMBING = ("Identity", "Cast", "Constant", "Reshape", "Concat", "ArrayFeatureExtractor", "ZipMap")


class StepSpan(NamedTuple):
    """A step reads the value `begin`, or else the inputs, and writes `ends`: a branch, only its `columns` of them."""

    begin: str | None
    ends: tuple[str, ...]
    columns: slice | None = None


def blamed_values(trial: Trial, span: StepSpan | None) -> list[str]:
    """What the step's nodes write, in running order. With no `span`, the inputs are at fault."""
    graph = trial.export.graph
    if span is None:
        return [info.name for info in trial.export.inputs]
    earlier = {node.outputs for node in _leading_to(graph, (span.begin,) if span.begin else ())}
    nodes = [node for node in _leading_to(graph, _own_ends(trial, span)) if node.outputs not in earlier]
    working = [node for node in nodes if node.op_type not in _PLUMBING] or nodes
    return [next(filter(None, node.outputs)) for node in working]


def _leading_to(graph: Graph, names: tuple[str, ...]) -> tuple[Node, ...]:
    return prune(replace(graph, outputs=tuple(map(ValueInfo, names)))).nodes


def _own_ends(trial: Trial, span: StepSpan) -> tuple[str, ...]:
    """Of branches that a Concat joins, those that write the span's columns."""
    producers = trial.export.graph.producers
    node = producers.get(span.ends[0])
    while node and node.is_op("Identity", "Cast"):
        node = producers.get(node.inputs[0])
    if span.columns is None or not (node and node.is_op("Concat") and producers.keys() >= set(node.inputs)):
        return span.ends
    parts = trial.export.run(list(dict.fromkeys(node.inputs)), trial.data.take(np.arange(1)))
    writers = [name for name in node.inputs for _ in range(parts[name].shape[1])]
    return tuple(dict.fromkeys(writers[span.columns])) or span.ends
