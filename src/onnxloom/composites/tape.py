"""A graph under construction, which knows the type and shape of each of its values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onnxloom.composites.facts import Facts
from onnxloom.composites.values import Var, concat
from onnxloom.graph.builder import Names, frozen, make_node
from onnxloom.graph.model import Graph, Node, SparseTensor, ValueInfo
from onnxloom.graph.order import ordered
from onnxloom.graph.rewrite import map_subgraphs, redirect, rename
from onnxloom.opset.functions import composites
from onnxloom.passes.prune import prune
from onnxloom.values import Tensor

# The opset in which function bodies are written.
COMPOSITE_OPSET = 25
# The composites that others are built on, and that are newer than the opset of some gradients.
_RECENT = ("Attention", "RotaryEmbedding")


class Tape:
    """Nodes at one opset. No name is used twice among the tapes of a graph and its subgraphs.

    One that `is_for_compiler` is never saved, so gradient rules may write private operators on it.
    """

    def __init__(self, opset: int, names: Names, facts: Facts, *, is_for_compiler: bool = False) -> None:
        self.is_for_compiler = is_for_compiler
        self.opset = opset
        self.names = names
        self.facts = facts
        self.nodes: list[Node] = []
        self.initializers: dict[str, Tensor | SparseTensor] = {}
        self._replaced: set[Node] = set()
        self._emitted: set[str] = set()
        # The first Identity that gives another name to each emitted value.
        self._aliases: dict[str, Node] = {}
        self._literals: dict[tuple[Any, ...], Var] = {}

    def subgraph(self) -> "Tape":
        """An empty tape that may read this one's values."""
        return Tape(self.opset, self.names, self.facts.nested())

    def var(self, name: str) -> Var:
        return Var(self, name)

    def vars(self, names: Iterable[str]) -> list[Var]:
        return [Var(self, name) for name in names]

    def constant(self, value: Any, dtype: DTypeLike) -> Var:
        array = frozen(value, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._literals:
            name = self.names.fresh("constant")
            self.initializers[name] = array
            self.facts.add_constant(name, array)
            self._literals[key] = self.var(name)
        return self._literals[key]

    def integers(self, values: Iterable[int]) -> Var:
        return self.constant(list(values), np.int64)

    def vector(self, *parts: Var | int) -> Var:
        """Integers and vectors of them, end to end."""
        vectors = [part if isinstance(part, Var) else self.integers([part]) for part in parts]
        return concat(vectors) if vectors else self.integers([])

    def declare(self, name: str, like: Var, shape: tuple[Any, ...] | None, *, sequence: bool = False) -> Var:
        """States that `name` has the element type of `like`, and `shape`, in which None is an unknown size."""
        self.facts.declare(name, like.dtype, shape, sequence)
        return self.var(name)

    def input(self, like: Var, shape: tuple[Any, ...] | None, *, sequence: bool = False) -> Var:
        """A new value that no node of the tape writes."""
        return self.declare(self.names.fresh("input"), like, shape, sequence=sequence)

    def emit(self, op_type: str, inputs: Sequence[Var | None], count: int = 1, /, **attributes: Any) -> list[Var]:
        """Adds a standard operator. Integers that inference can work out become constants."""
        names = [value.name if value else "" for value in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self.names.fresh(op_type.lower()) for _ in range(count)]
        node = make_node(op_type, names, outputs, self.opset, **attributes)
        # An older opset may lack the operator, or some of its inputs and attributes.
        if self.opset < COMPOSITE_OPSET and op_type in _RECENT:
            entry: Any = composites.find(node := replace(node, version=COMPOSITE_OPSET))
            return list(entry.expand(node, inputs[: len(names)])[:count])
        self.add(node)
        self._emitted.update(outputs)
        if count == 1 and (folded := self.facts.integers(outputs[0])) is not None:
            return [self.constant(folded, folded.dtype)]
        return self.vars(outputs)

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        self.facts.add_node(node)

    def inline(self, graph: Graph, inputs: Sequence[Var | None] = ()) -> list[Var]:
        """Adds a copy of `graph` that reads `inputs`, and gives its outputs."""
        given = {name: value.name for name, value in zip(graph.input_names, inputs, strict=True) if value}
        copy = rename(graph, lambda name: given.pop(name, None) or self.names.fresh(name))
        self.extend(copy)
        return self.vars(copy.output_names)

    def extend(self, graph: Graph) -> None:
        """Adds the nodes and constants of `graph` under their own names."""
        for name, tensor in graph.initializers.items():
            if name not in graph.input_names:
                self.initializers[name] = tensor
                self.facts.add_constant(name, tensor)
        for node in graph.nodes:
            self.add(node)

    def alias(self, source: Var, name: str) -> None:
        self.nodes.append(node := make_node("Identity", [source.name], [name], self.opset))
        if source.name in self._emitted:
            self._aliases.setdefault(source.name, node)

    def replace(self, node: Node, values: Sequence[Var | None]) -> None:
        """Drops `node`, and gives the names of its outputs to `values`."""
        self._replaced.add(node)
        for name, value in zip(node.outputs, values[: len(node.outputs)], strict=True):
            if name and value:
                self.alias(value, name)

    def map_sequences(self, function: Callable[..., Var], *sequences: Var) -> Var:
        """The sequence of `function` applied to the elements of `sequences`."""
        body = self.subgraph()
        elements = [body.input(sequence, sequence.known_shape) for sequence in sequences]
        return self.emit("SequenceMap", sequences, body=body.body(elements, [function(*elements)]))[0]

    def formal(self, value: Var) -> ValueInfo:
        """`value` as an input of a subgraph."""
        return ValueInfo(value.name, self.facts.loose_type(value.name))

    def output(self, value: Var) -> ValueInfo:
        """`value` as an output of a subgraph, which runtimes want written by a node of its own."""
        self.alias(value, name := self.names.fresh("output"))
        return replace(self.formal(value), name=name)

    def body(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Graph:
        """The tape as a subgraph."""
        return self.finish(Graph((), tuple(map(self.formal, inputs)), tuple(map(self.output, outputs)), name="body"))

    def finish(self, frame: Graph) -> Graph:
        """`frame` with those of the tape's nodes and constants that its outputs need."""
        nodes = [node for node in self.nodes if node not in self._replaced]
        initializers = {**frame.initializers, **self.initializers}
        graph = replace(frame, nodes=self._without_aliases(nodes), initializers=initializers)
        return _with_distinct_node_names(prune(ordered(graph)))

    def _without_aliases(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        """Has emitted nodes write their aliases. onnxruntime's own removal of an Identity can break its fusions."""
        new_names: dict[str, str] = {}
        # An emitted node may have been replaced in its turn, so an alias can have an earlier alias.
        for source, node in self._aliases.items():
            new_names[source] = new_names.get(node.outputs[0], node.outputs[0])
        dropped = set(self._aliases.values())

        def renamed(node: Node) -> Node:
            return replace(redirect(node, new_names), outputs=tuple(new_names.get(name, name) for name in node.outputs))

        return tuple(renamed(node) for node in nodes if node not in dropped)


def _with_distinct_node_names(graph: Graph) -> Graph:
    """Copies of a function's body repeat its nodes' names, which onnxruntime refuses."""
    names = Names()
    nodes = (map_subgraphs(node, _with_distinct_node_names) for node in graph.nodes)
    return replace(graph, nodes=tuple(replace(n, name=names.fresh(n.name)) if n.name else n for n in nodes))
