"""Small edits to a ModelProto."""

from collections.abc import Iterable, Iterator, Sequence

import onnx
from onnx import helper

from onnxloom.graph.model import ML

# Old enough for any runtime, and new enough for every node that is added.
_ADDED_OPSET = 9


def fresh_name(proto: onnx.ModelProto, stem: str) -> str:
    """A name that nothing in the graph starts with, so that it can be extended freely."""
    graph = proto.graph
    taken = [name for node in graph.node for name in (node.name, *node.output)]
    taken += [value.name for value in (*graph.input, *graph.initializer)]
    while any(name.startswith(stem) for name in taken):
        stem = f"re{stem}"
    return stem


def splice(proto: onnx.ModelProto, added: Sequence[onnx.NodeProto]) -> None:
    """Adds nodes, each in the place of the one that wrote its outputs, and drops those that nothing needs then."""
    graph = proto.graph
    writers = {name: node for node in (*graph.node, *added) for name in node.output}
    ordered: dict[int, onnx.NodeProto] = {}
    pending = [(output.name, False) for output in reversed(graph.output)]
    while pending:
        name, is_ready = pending.pop()
        if (node := writers.get(name)) is None or id(node) in ordered:
            continue
        if is_ready:
            ordered[id(node)] = node
        else:
            pending += [(name, True), *((read, False) for read in _reads(node))]
    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in ordered.values()]
    used = {name for node in nodes for name in (*_reads(node), *node.output)}
    used |= {value.name for value in (*graph.input, *graph.output)}
    del graph.node[:]
    graph.node.extend(nodes)
    for values in (graph.initializer, graph.value_info):
        for number in reversed([n for n, value in enumerate(values) if value.name not in used]):
            del values[number]
    if not any(entry.domain in ("", "ai.onnx") for entry in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid("", _ADDED_OPSET))


def require_ml_opset(proto: onnx.ModelProto, version: int) -> None:
    for entry in proto.opset_import:
        if entry.domain == ML:
            entry.version = max(entry.version, version)


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    bodies: Iterable[onnx.GraphProto] = (a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH)
    yield from (name for body in bodies for inner in body.node for name in _reads(inner))
