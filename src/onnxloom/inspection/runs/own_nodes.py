"""From what really runs back to the nodes and names of the model."""

from collections import Counter
from collections.abc import Iterator

from onnx import TensorProto

from onnxloom.executable.plan import NodeLike
from onnxloom.graph.model import Graph, Node
from onnxloom.inspection.scopes import Path, first_output, nodes_of
from onnxloom.reports import Place


class OwnNodes:
    """`running` is `graph` as it runs: each 16-bit value has a float32 twin there, with a Cast to or from it."""

    def __init__(self, graph: Graph, running: Graph) -> None:
        self.graph, nodes = graph, list(nodes_of(graph))
        self._writers = {Place(name, path): node for node, path in nodes for name in node.outputs if name}
        self._by_output = _unique((place.name, (node, place.path)) for place, node in self._writers.items())
        self._by_name = _unique((node.name, (node, path)) for node, path in nodes if node.name)
        self._twins: dict[str, str] = {}
        # The twins of the float16 values that nodes compute, and the twins that only copy a value.
        self.float16_twins: set[str] = set()
        self._copies: dict[str, str] = {}
        self._narrowings: set[tuple[tuple[str, ...], tuple[str, ...]]] = set()
        if running is not graph:
            own = {"", *(name for inner in graph.walk() for name in inner.local_names)}
            for inner in running.walk():
                self._find_twins(inner, own)

    def _find_twins(self, graph: Graph, own: set[str]) -> None:
        for node in graph.nodes:
            if node.is_op("Cast") and node.outputs[0] not in own:
                self._twins[node.outputs[0]], self._copies[node.outputs[0]] = node.inputs[0], ""
            elif node.is_op("Cast") and node.inputs[0] not in own and node.inputs[0] not in self._twins:
                self._twins[node.inputs[0]] = node.outputs[0]
                self._narrowings.add((node.inputs, node.outputs))
                if node.attributes["to"].value == TensorProto.FLOAT16:
                    self.float16_twins.add(node.inputs[0])
            else:
                self._copies |= {name: first_output(node) for name in node.inputs if self._copies.get(name) == ""}

    def name(self, running: str) -> str:
        return self._twins.get(running, running)

    def widens(self, node: NodeLike) -> bool:
        return first_output(node) in self._copies

    def narrows(self, node: NodeLike) -> bool:
        return (node.inputs, node.outputs) in self._narrowings

    def is_named_alone(self, node: NodeLike) -> bool:
        return node.name in self._by_name

    def find(self, node: NodeLike, path: Path) -> tuple[Node, Path] | None:
        """The model's node that `node` does work for. A widening Cast works for its first reader."""
        for output in filter(None, node.outputs):
            name = self.name(self._copies.get(output) or output)
            if writer := self._writers.get(Place(name, path)):
                return writer, path
            # It may have been moved out of a loop.
            if name in self._by_output:
                return self._by_output[name]
        # A pass may give a node other outputs, but leaves it its name.
        return self._by_name.get(node.name)


def _unique(pairs: Iterator[tuple[str, tuple[Node, Path]]]) -> dict[str, tuple[Node, Path]]:
    listed = list(pairs)
    counts = Counter(key for key, _ in listed)
    return {key: value for key, value in listed if counts[key] == 1}
