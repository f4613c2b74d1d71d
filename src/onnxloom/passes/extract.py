"""Cuts a graph at any of its values, to take a part out or to put other nodes in."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

from onnxloom.errors import ModelError, listed, quoted
from onnxloom.graph.builder import Names
from onnxloom.graph.model import Graph, Node, ValueInfo
from onnxloom.graph.order import ordered
from onnxloom.passes.annotate import with_types
from onnxloom.passes.prune import prune
from onnxloom.values import TensorType


def extract_graph(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
    """The part of `graph` that computes `outputs`. It takes `inputs`, then whichever other inputs it still needs."""
    _check_names(graph, (*inputs, *outputs))
    inferred = with_types(graph).declared_types
    # Exporters often declare an output's shape wrongly, which would refuse its value as a feed.
    original = {info.name: replace(info, type=inferred.get(info.name)) for info in graph.outputs}
    original |= {info.name: info for info in graph.inputs}

    def info_of(name: str) -> ValueInfo:
        if name in original:
            return original[name]
        stored = graph.initializers.get(name)
        value_type = inferred.get(name) if stored is None else TensorType(stored.dtype, stored.shape)
        if value_type is None and name in inputs:
            raise ModelError(f"The type of {quoted(name)} is neither declared nor can be inferred, so it is no input.")
        return ValueInfo(name, value_type)

    cut, ends = set(inputs), {*inputs, *outputs}
    part = prune(
        replace(
            graph,
            nodes=_not_writing(graph.nodes, cut, Names(graph)),
            inputs=(),
            outputs=tuple(map(info_of, dict.fromkeys(outputs))),
            initializers={name: tensor for name, tensor in graph.initializers.items() if name not in cut},
            value_info=tuple(info for info in graph.value_info if info.name not in ends),
        )
    )
    needed = {*part.outer_names, *part.initializers}
    kept = (info for info in graph.inputs if info.name in needed and info.name not in cut)
    return with_double_outputs_declared(replace(part, inputs=(*map(info_of, dict.fromkeys(inputs)), *kept)))


def with_nodes(graph: Graph, added: Sequence[Node]) -> Graph:
    """Each of `added` takes the place of whatever wrote its outputs. What nothing needs then is dropped."""
    written = {name for node in added for name in node.outputs if name}
    kept = _not_writing(graph.nodes, written, Names(graph, Graph(tuple(added), (), ())))
    return prune(ordered(replace(graph, nodes=(*kept, *added))))


def _not_writing(nodes: Sequence[Node], cut: set[str], names: Names) -> tuple[Node, ...]:
    """A node stays if another of its outputs is needed, and must then write a value of `cut` under a new name."""
    return tuple(
        replace(node, outputs=tuple(names.fresh(name) if name in cut else name for name in node.outputs))
        for node in nodes
    )


def with_double_outputs_declared(graph: Graph) -> Graph:
    """Only the types around an ai.onnx.ml node say that it gives float64, and an edit may take those away."""
    names = {name for node in graph.nodes if node.double_outputs for name in node.outputs}
    if not names:
        return graph
    added = tuple(info for info in with_types(graph).value_info if info.name in names)
    return replace(graph, value_info=(*(info for info in graph.value_info if info.name not in names), *added))


def _check_names(graph: Graph, names: Sequence[str]) -> None:
    for name in names:
        if name in graph.local_names:
            continue
        if any(name in inner.local_names for inner in graph.walk()):
            raise ModelError(f"{quoted(name)} lies inside a subgraph, and a cut must be at values of the main graph.")
        close = get_close_matches(str(name), sorted(graph.local_names), 3)
        hint = f"Close names: {listed(close)}." if close else "`onnxloom show --graph` lists them."
        raise ModelError(f"The model has no value {quoted(name)}. {hint}")
