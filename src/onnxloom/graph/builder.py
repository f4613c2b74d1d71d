"""Making new nodes and graphs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import AttributeProto

from onnxloom.graph.model import Attribute, Graph, Node, SparseTensor, ValueInfo
from onnxloom.values import Tensor

_SINGLE_KINDS: tuple[tuple[Any, int], ...] = (
    (int | np.integer, AttributeProto.INT),
    (float | np.floating, AttributeProto.FLOAT),
    (str, AttributeProto.STRING),
    (np.ndarray, AttributeProto.TENSOR),
    (Graph, AttributeProto.GRAPH),
    (SparseTensor, AttributeProto.SPARSE_TENSOR),
)


def make_attribute(value: Any) -> Attribute:
    """An array is a tensor; a list or tuple holds integers, floats or strings (an empty one, integers)."""
    if isinstance(value, Attribute):
        return value
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], str):
            return Attribute(AttributeProto.STRINGS, tuple(value))
        if any(isinstance(item, float | np.floating) for item in value):
            return Attribute(AttributeProto.FLOATS, frozen(value, np.float32))
        return Attribute(AttributeProto.INTS, frozen(value, np.int64))
    kind = next((kind for types, kind in _SINGLE_KINDS if isinstance(value, types)), AttributeProto.TYPE_PROTO)
    if kind == AttributeProto.INT:
        return Attribute(kind, int(value))
    if kind == AttributeProto.FLOAT:
        return Attribute(kind, float(np.float32(value)))
    return Attribute(kind, frozen(value) if kind == AttributeProto.TENSOR else value)


def frozen(value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """A read-only view of `value`, as graphs hold their tensors."""
    array = np.asarray(value, dtype).view()
    array.flags.writeable = False
    return array


def make_node(
    op_type: str,
    inputs: Iterable[str],
    outputs: Iterable[str],
    version: int,
    domain: str = "",
    name: str = "",
    **attributes: Any,
) -> Node:
    """Attributes that are None are left out."""
    made = {key: make_attribute(value) for key, value in attributes.items() if value is not None}
    return Node(op_type, tuple(inputs), tuple(outputs), made, version, domain, name)


class Names:
    """Hands out names that clash with none in the given graphs, at any depth."""

    def __init__(self, *graphs: Graph) -> None:
        self._taken = {name for root in graphs for graph in root.walk() for name in graph.local_names}
        self._taken.update(name for graph in graphs for name in graph.outer_names)
        self._uses: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name


class GraphBuilder:
    """Collects nodes and constants. `op` adds a node and gives the name of its output."""

    def __init__(self, opsets: Mapping[str, int], names: Names) -> None:
        self.opsets = opsets
        self.names = names
        self.nodes: list[Node] = []
        self.initializers: dict[str, Tensor | SparseTensor] = {}

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None, stem: str = "constant") -> str:
        name = self.names.fresh(stem)
        self.initializers[name] = frozen(value, dtype)
        return name

    def op(self, op_type: str, *inputs: str, domain: str = "", **attributes: Any) -> str:
        return self.multi_op(op_type, 1, *inputs, domain=domain, **attributes)[0]

    def multi_op(self, op_type: str, count: int, *inputs: str, domain: str = "", **attributes: Any) -> tuple[str, ...]:
        outputs = tuple(self.names.fresh(op_type.lower()) for _ in range(count))
        self.nodes.append(make_node(op_type, inputs, outputs, self.opsets[domain], domain, **attributes))
        return outputs

    def alias(self, source: str, name: str) -> None:
        """Makes the value `source` available as `name`."""
        self.nodes.append(make_node("Identity", [source], [name], self.opsets[""]))

    def graph(self, inputs: Sequence[ValueInfo], outputs: Sequence[ValueInfo], name: str = "graph") -> Graph:
        return Graph(tuple(self.nodes), tuple(inputs), tuple(outputs), dict(self.initializers), name=name)
