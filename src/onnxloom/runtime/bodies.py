"""Subgraphs as the callables that control-flow kernels take."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np

from onnxloom.executable.plan import Observer
from onnxloom.graph.model import Graph, Node
from onnxloom.kernels.bodies import Body, Runnable
from onnxloom.kernels.registry import Kernel
from onnxloom.shapes.inference import infer_graph
from onnxloom.shapes.result import MOST_VALUES, OnnxKind, ShapeResult
from onnxloom.values import Tensor, TensorType, Value, ValueType, type_of

_MOST_KEPT = 32


def with_bodies(kernel: Kernel, node: Node, plans: Mapping[str, Runnable]) -> Kernel:
    """`kernel` as a function of the node's inputs followed by the values that its subgraphs capture."""
    count = len(node.inputs)
    position = {name: count + index for index, name in enumerate(node.captured)}
    stacks = {attribute: _EmptyStacks(node.attributes[attribute].value) for attribute in plans}

    def body(attribute: str, values: Sequence[Value], observer: Observer | None) -> Body:
        graph: Graph = node.attributes[attribute].value
        outer = [values[position[name]] for name in graph.outer_names]
        return Body(attribute, plans[attribute], outer, observer, partial(stacks[attribute], outer))

    def run(*values: Value, observer: Observer | None = None) -> Any:
        return kernel(*values[:count], **{attribute: body(attribute, values, observer) for attribute in plans})

    return run


class _Outline(NamedTuple):
    """What mostly settles the shapes that follow from a value: its type, and its elements if they may be sizes."""

    type: ValueType
    sizes: tuple[int, ...] | None = None

    @staticmethod
    def of(value: Value) -> _Outline:
        may_be_sizes = isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.size <= MOST_VALUES
        return _Outline(type_of(value), tuple(value.ravel().tolist()) if may_be_sizes else None)

    def described(self) -> ShapeResult:
        if self.sizes is None or not isinstance(self.type, TensorType):
            return _described(self.type)
        return ShapeResult.constant(np.array(self.sizes, self.type.dtype).reshape(cast(Any, self.type.shape)))


class _EmptyStacks:
    """The scan outputs of a body that never ran. Inferring their shapes takes milliseconds, so they are kept."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._from_outlines = lru_cache(_MOST_KEPT)(self._infer_from_outlines)

    def __call__(self, outer: Sequence[Value], types: Sequence[ValueType | None], first: int) -> list[Tensor]:
        if not (infos := self._graph.outputs[first:]):
            return []
        results = self._from_outlines(tuple(types), tuple(map(_Outline.of, outer)))[first:]
        if not all(map(_is_settled, results)):
            results = self._infer(types, map(ShapeResult.from_value, outer))[first:]
        pairs = zip(results, infos, strict=True)
        return [_empty_stack(result, ShapeResult.from_type(info.type)) for result, info in pairs]

    def _infer_from_outlines(self, types: Sequence[ValueType | None], outer: Sequence[_Outline]) -> list[ShapeResult]:
        return self._infer(types, (outline.described() for outline in outer))

    def _infer(self, types: Sequence[ValueType | None], outer: Iterable[ShapeResult]) -> list[ShapeResult]:
        graph = self._graph
        known = dict(zip(graph.input_names, map(_described, types), strict=True))
        known |= zip(graph.outer_names, outer, strict=True)
        inferred = infer_graph(graph, known, lenient=True)
        return [inferred[name] for name in graph.output_names]


def _is_settled(result: ShapeResult) -> bool:
    return result.dtype is not None and result.shape is not None and all(isinstance(size, int) for size in result.shape)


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
