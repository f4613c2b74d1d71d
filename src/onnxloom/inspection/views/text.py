"""A graph as text."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from onnxloom.compiler.targets.target import checked_precision
from onnxloom.errors import ModelError, OnnxLoomError, printable
from onnxloom.graph.load import ModelSource, load_model
from onnxloom.graph.mapped import spooled
from onnxloom.graph.model import Graph, Model, Node
from onnxloom.inspection.views.trees import Rules, find_tree, forest_size
from onnxloom.inspection.views.view import (
    View,
    attribute_text,
    is_forest,
    operator_name,
    tensor_text,
    type_text,
    view_of,
)
from onnxloom.reports import counted

_PLAIN_NAME = re.compile(r"[\w./:-]+")
_LINE_WIDTH = 120
_MOST_INLINE_RULES = 100
_TABLE_PREFIXES = ("nodes_", "target_", "class_", "leaf_", "tree_roots", "membership_")


def to_text(
    model: ModelSource | Model | View,
    *,
    tree: int | None = None,
    stage: str | None = None,
    target: str | None = None,
    matmul_precision: str = "highest",
) -> str:
    """The graph with its inferred types, or with `tree` that one tree as rules. Trees count from 0 over the model.

    With `stage` it is what the compiler makes of the model: "graph", "loops", "schedule", "llvm" or "assembly". That
    is for this machine, or for a `target` such as "aarch64-linux", and at a `matmul_precision`.
    """
    if checked_precision(matmul_precision) != "highest" and stage is None:
        raise OnnxLoomError("A matmul_precision goes with a stage of the compiler, such as 'schedule'.")
    if stage is None and target is not None:
        raise OnnxLoomError("A target goes with a stage of the compiler, such as 'schedule'.")
    if stage is not None:
        if tree is not None:
            raise OnnxLoomError("Ask for a tree or for a stage of the compiler, not for both.")
        from onnxloom.inspection.views.stages import check_stage, simplified_model, stage_text

        check_stage(stage)
        loaded = model.model if isinstance(model, View) else load_model(model, mapper=spooled)
        if stage != "graph":
            return stage_text(loaded, stage, target, matmul_precision)
        model = View(simplified_model(loaded), 0, None)
    view = view_of(model)
    if tree is not None:
        node, place = find_tree(view.model.graph, tree)
        return "\n".join(Rules(node).lines(place))
    opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in sorted(view.model.opsets.items()))
    lines = [f"# opsets: {opsets}"]
    if view.problem:
        lines.append(f"# This model cannot run. {view.problem}")
    lines += _graph_lines(f"graph {_name(view.model.graph.name)}", view.model.graph)
    for function in view.model.functions.values():
        lines += _graph_lines(f"function {_name(f'{function.domain}.{function.name}')}", function.body)
    return "\n".join(map(printable, lines))


def _name(name: str) -> str:
    return "_" if not name else name if _PLAIN_NAME.fullmatch(name) else repr(name)


def _typed(graph: Graph, names: Iterable[str]) -> list[str]:
    return [f"{_name(name)}: {type_text(graph, name)}".removesuffix(": ?") for name in names]


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _call_lines(head: str, arguments: list[str], tail: str) -> list[str]:
    line = f"{head}({', '.join(arguments)})"
    if len(line) <= _LINE_WIDTH or len(arguments) < 2:
        return [line + tail]
    return [f"{head}(", *_indented(f"{argument}," for argument in arguments), f"){tail}"]


def _graph_lines(title: str, graph: Graph) -> Iterator[str]:
    yield from _call_lines(title, _typed(graph, graph.input_names), ":")
    yield from _indented(f"{_name(name)} = {tensor_text(tensor)}" for name, tensor in graph.initializers.items())
    for node in graph.nodes:
        yield from _indented(_node_lines(graph, node))
    yield f"  return {', '.join(map(_name, graph.output_names))}"


def _node_lines(graph: Graph, node: Node) -> Iterator[str]:
    shown = {name: attribute for name, attribute in node.attributes.items() if not attribute.graphs}
    if forest := _forest_lines(node):
        shown = {name: attribute for name, attribute in shown.items() if not name.startswith(_TABLE_PREFIXES)}
    arguments = [*map(_name, node.inputs), *(f"{_name(name)}={attribute_text(a)}" for name, a in shown.items())]
    head = f"{', '.join(_typed(graph, node.outputs))} = {_name(operator_name(node))}"
    yield from _call_lines(head, arguments, f"  # {node.name}" if node.name else "")
    yield from _indented(forest)
    for name, attribute in node.attributes.items():
        for subgraph in attribute.graphs:
            yield from _indented(_graph_lines(_name(name), subgraph))


def _forest_lines(node: Node) -> list[str]:
    """What stands for the node's tables; nothing if it has none, or they cannot be read."""
    if not is_forest(node):
        return []
    try:
        size = forest_size(node)
    except ModelError:
        return []
    lines = [f"# {counted(size.trees, 'tree')} of depth {size.depth}, {size.splits:,} splits, {size.leaves:,} leaves"]
    if size.trees == 1:
        lines += islice(Rules(node).lines(0), _MOST_INLINE_RULES + 1)
        if len(lines) > _MOST_INLINE_RULES + 1:
            lines[-1] = "# ... `onnxloom show --tree` prints the rest"
    return lines
