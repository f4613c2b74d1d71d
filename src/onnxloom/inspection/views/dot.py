"""A graph in Graphviz's language, and pictures made from it."""

from collections import ChainMap
from collections.abc import Iterator
from itertools import count

from onnxloom.errors import OnnxLoomError, printable
from onnxloom.graph.load import ModelSource
from onnxloom.graph.model import Graph, Model, Node
from onnxloom.inspection.views.view import View, attribute_text, operator_name, type_text, view_of

_LONGEST_LINE = 48
_MOST_DETAILS = 5
_HEADER = """digraph model {
graph [fontname="Helvetica", fontsize=10, ranksep=0.35, nodesep=0.3];
node [fontname="Helvetica", fontsize=10, shape=box, style="rounded,filled", color="#94a3b8", fillcolor="#f8fafc"];
edge [fontname="Helvetica", fontsize=8, color="#64748b", fontcolor="#475569", arrowsize=0.7];"""
_INPUT, _OUTPUT = ', fillcolor="#dbeafe"', ', fillcolor="#dcfce7"'


def to_dot(model: ModelSource | Model | View) -> str:
    """The graph in the DOT language: a box for each node, a cluster for each subgraph, inferred types on the edges."""
    drawing = _Drawing()
    boxes = list(drawing.graph_lines(view_of(model).model.graph, ChainMap(), None))
    # An edge inside a cluster would pull both of its ends into the cluster.
    return "\n".join([_HEADER, *boxes, *drawing.edges, "}", ""])


def draw(model: ModelSource | Model | View, picture_format: str) -> bytes:
    """The graph as an "svg", "png" or "pdf" picture."""
    try:
        import graphviz
    except ImportError:
        raise OnnxLoomError("Pictures need the graphviz package: pip install 'onnxloom[plot]'.") from None
    try:
        return graphviz.pipe("dot", picture_format, to_dot(model).encode(), quiet=True)
    except graphviz.ExecutableNotFound:
        raise OnnxLoomError("Pictures need Graphviz's `dot` program on the PATH. An .html report does not.") from None
    except graphviz.CalledProcessError as error:
        raise OnnxLoomError(f"Graphviz failed: {printable(error.stderr.decode(errors='replace')[:300])}") from None


def _label(*lines: str) -> str:
    def escape(line: str) -> str:
        line = printable(line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 19]}...{line[-16:]}")
        # Graphviz reads entities and backslash codes even in a quoted string.
        return line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    return 'label="{}"'.format("\\n".join(map(escape, filter(None, lines))))


class _Drawing:
    """Boxes are numbered, so no name from the model is ever an identifier."""

    def __init__(self) -> None:
        self.edges: list[str] = []
        self._numbers = count()

    def graph_lines(self, graph: Graph, outer: ChainMap[str, tuple[str, str]], holder: str | None) -> Iterator[str]:
        """`outer` has the box and type of each name around the graph. Stored values have no box."""
        sources = outer.new_child({name: ("", type_text(graph, name)) for name in graph.initializers})
        for name in graph.input_names:
            if name not in graph.initializers:
                sources[name] = (box := self._box()), ""
                yield f"{box} [{_label(name, type_text(graph, name))}{_INPUT}];"
        for node in graph.nodes:
            yield from self._node_lines(graph, node, sources)
        for info in graph.outputs:
            yield f"{(box := self._box())} [{_label(info.name, str(info.type or ''))}{_OUTPUT}];"
            if source := sources[info.name][0] if info.name else "":
                self.edges.append(f"{source} -> {box};")
            if holder:
                self.edges.append(f"{box} -> {holder} [style=dashed];")

    def _node_lines(self, graph: Graph, node: Node, sources: ChainMap[str, tuple[str, str]]) -> Iterator[str]:
        if node.is_op("Constant") and len(node.outputs) == 1:
            sources[node.outputs[0]] = "", type_text(graph, node.outputs[0])
            return
        box, details = self._box(), []
        for name in dict.fromkeys(filter(None, node.inputs)):
            source, value_type = sources[name]
            if source:
                self.edges.append(f"{source} -> {box} [{_label(value_type and f' {value_type}')}];")
            else:
                details.append(f"{name}: {value_type}")
        for name, attribute in node.attributes.items():
            if not attribute.graphs:
                details.append(f"{name}={attribute_text(attribute)}")
            for subgraph in attribute.graphs:
                title = _label(f"{name} of {node.name or node.op_type}")
                yield f'subgraph cluster_{next(self._numbers)} {{ {title}; style="rounded,dashed"; color="#94a3b8";'
                yield from self.graph_lines(subgraph, sources, box)
                yield "}"
        rest = f"... {len(details) - _MOST_DETAILS} more" * (len(details) > _MOST_DETAILS)
        yield f"{box} [{_label(operator_name(node), node.name, *details[:_MOST_DETAILS], rest)}];"
        sources.update({name: (box, type_text(graph, name)) for name in node.outputs})

    def _box(self) -> str:
        return f"n{next(self._numbers)}"
