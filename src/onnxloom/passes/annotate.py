"""Writes inferred types into a graph, for the passes and views that read `declared_types`."""

from collections.abc import Mapping
from dataclasses import replace

from onnxloom.graph.model import Graph, ValueInfo
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.shapes.inference import infer_graph
from onnxloom.shapes.result import ShapeResult
from onnxloom.values import TensorType, ValueType


def with_types(graph: Graph) -> Graph:
    """`graph` with a type for every value that has one, at any depth. What inference cannot tell stays as declared."""
    shapes = infer_graph(graph, lenient=True)

    def annotated(inner: Graph, results: Mapping[str, ShapeResult]) -> Graph:
        def typed(info: ValueInfo, is_input: bool = False) -> ValueInfo:
            declared = inner.declared_types.get(info.name)
            inferred = results[info.name].to_type() if info.name in results else None
            return replace(info, type=_filled(declared, inferred) if is_input else _filled(inferred, declared))

        outputs = set(inner.output_names)
        between = (typed(ValueInfo(name)) for name in inner.producers if name not in outputs)
        return replace(
            inner,
            nodes=tuple(map_subgraphs(node, lambda body: annotated(body, shapes.of(body))) for node in inner.nodes),
            inputs=tuple(typed(info, is_input=True) for info in inner.inputs),
            outputs=tuple(map(typed, inner.outputs)),
            value_info=tuple(info for info in between if info.type),
        )

    return annotated(graph, shapes)


def _filled(first: ValueType | None, second: ValueType | None) -> ValueType | None:
    """`first`, with what it leaves unknown taken from `second`."""
    if not (isinstance(first, TensorType) and isinstance(second, TensorType)):
        return first or second
    shape = second.shape if first.shape is None else first.shape
    if first.shape and second.shape and len(first.shape) == len(second.shape):
        shape = tuple(b if a in (None, -1) else a for a, b in zip(first.shape, second.shape, strict=True))
    return replace(first, dtype=second.dtype if first.dtype is None else first.dtype, shape=shape)
