"""Subgraphs as the callables that control-flow kernels take."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxloom.executable.plan import Observer
from onnxloom.graph.model import Graph, Node
from onnxloom.kernels.bodies import Body, Runnable
from onnxloom.kernels.registry import Kernel
from onnxloom.shapes.inference import infer_graph
from onnxloom.shapes.result import OnnxKind, ShapeResult
from onnxloom.values import Tensor, Value, ValueType


def with_bodies(kernel: Kernel, node: Node, plans: Mapping[str, Runnable]) -> Kernel:
    """`kernel` as a function of the node's inputs followed by the values that its subgraphs capture."""
    count = len(node.inputs)
    position = {name: count + index for index, name in enumerate(node.captured)}

    def body(attribute: str, values: Sequence[Value], observer: Observer | None) -> Body:
        graph: Graph = node.attributes[attribute].value
        outer = [values[position[name]] for name in graph.outer_names]
        return Body(attribute, plans[attribute], outer, observer, partial(_empty_stacks, graph, outer))

    def run(*values: Value, observer: Observer | None = None) -> Any:
        return kernel(*values[:count], **{attribute: body(attribute, values, observer) for attribute in plans})

    return run


def _empty_stacks(graph: Graph, outer: Sequence[Value], types: Sequence[ValueType | None], first: int) -> list[Tensor]:
    known = dict(zip(graph.input_names, map(_described, types), strict=True))
    known |= zip(graph.outer_names, map(ShapeResult.from_value, outer), strict=True)
    inferred = infer_graph(graph, known, lenient=True)
    return [_empty_stack(inferred[info.name], ShapeResult.from_type(info.type)) for info in graph.outputs[first:]]


def _described(value_type: ValueType | None) -> ShapeResult:
    """A sequence has the type of its first item, which says nothing of the other items' shapes."""
    result = ShapeResult.from_type(value_type)
    return result if result.kind is OnnxKind.TENSOR else result.without_shape()


def _empty_stack(inferred: ShapeResult, declared: ShapeResult) -> Tensor:
    """The declared type fills in what inference leaves open. A size that neither tells is 0."""
    dtype = next((result.dtype for result in (inferred, declared) if result.dtype is not None), np.float32)
    shape = declared.shape or () if inferred.shape is None else inferred.shape
    hints = declared.shape if declared.shape is not None and len(declared.shape) == len(shape) else shape
    sizes = (next((size for size in pair if isinstance(size, int)), 0) for pair in zip(shape, hints, strict=True))
    return np.empty((0, *sizes), dtype)
