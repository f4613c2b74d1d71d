"""Computes ahead of time what depends on no feed, and takes the branch of an If whose condition is constant."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, replace

import numpy as np

from onnxloom.errors import OnnxLoomError
from onnxloom.executable.plan import as_results
from onnxloom.graph.builder import frozen, make_node
from onnxloom.graph.model import Graph, Node
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.kernels.registry import bind_kernel, kernel
from onnxloom.limits import MAX_FOLDED_BYTES
from onnxloom.passes.purity import OwnOperators, is_pure
from onnxloom.passes.small_weights import WIDENING
from onnxloom.shapes.inference import infer_graph, infer_node
from onnxloom.shapes.result import OnnxKind, ShapeResult
from onnxloom.values import Tensor

# All that folding makes may take this many times the model's own constants, and this many times the limit.
_TOTAL_GROWTH, _TOTAL_LIMITS = 8, 64


def fold_constants(
    graph: Graph,
    own_operators: OwnOperators = (),
    *,
    widen_weights: bool = False,
    kept: Callable[[Node], bool] = lambda _: False,
) -> Graph:
    """`graph`, whose names must be unique, with constant values as initializers, but for the nodes that are `kept`.

    `widen_weights` also folds the casts of stored weights to a wider type, which makes a file larger.
    """
    stored = [tensor for inner in graph.walk() for tensor in inner.initializers.values()]
    stored += [
        a.value for inner in graph.walk() for n in inner.nodes if n.is_op("Constant") for a in n.attributes.values()
    ]
    size = sum(tensor.nbytes for tensor in stored if isinstance(tensor, np.ndarray))
    budget = _TOTAL_GROWTH * size + _TOTAL_LIMITS * MAX_FOLDED_BYTES
    return _Folder(own_operators, widen_weights, kept, budget).graph(graph, {})


def fold_shapes(graph: Graph, own_operators: OwnOperators = ()) -> Graph:
    """`graph` with the values that the inputs' declared sizes fix, such as a Shape, as initializers."""
    results = infer_graph(graph, lenient=True, rules=dict.fromkeys(own_operators, lambda *_, **__: None))
    nodes, found = [], dict[str, Tensor]()
    for node in graph.nodes:
        arrays = {name: results[name].array for name in node.outputs if name}
        if node.inputs and is_pure(node, own_operators) and all(array is not None for array in arrays.values()):
            found |= {name: frozen(array) for name, array in arrays.items() if array is not None}
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes), initializers={**graph.initializers, **found})


@dataclass
class _Folder:
    own_operators: OwnOperators
    widen_weights: bool
    kept: Callable[[Node], bool]
    budget: int

    def graph(self, graph: Graph, outer: MutableMapping[str, Tensor]) -> Graph:
        initializers, constants = dict(graph.initializers), ChainMap(_fixed_initializers(graph), outer)
        nodes, pending = [], list(reversed(graph.nodes))
        while pending:
            node = pending.pop()
            if branch := self._taken_branch(node, constants):
                initializers.update(branch.initializers)
                constants.update(_fixed_initializers(branch))
                wires = zip(branch.output_names, node.outputs, strict=True)
                pending += [make_node("Identity", [source], [name], node.version) for source, name in wires if name]
                pending += reversed(branch.nodes)
            elif (values := self._evaluated(node, constants)) is not None:
                initializers.update(values)
                constants.update(values)
            else:
                nodes.append(map_subgraphs(node, lambda body: self.graph(body, constants)))
        return replace(graph, nodes=tuple(nodes), initializers=initializers)

    def _taken_branch(self, node: Node, constants: Mapping[str, Tensor]) -> Graph | None:
        condition = constants.get(node.inputs[0]) if node.is_op("If") and ("", "If") not in self.own_operators else None
        if condition is None or condition.size != 1:
            return None
        branch: Graph = node.attributes["then_branch" if condition.item() else "else_branch"].value
        return branch if not branch.inputs and len(branch.outputs) == len(node.outputs) else None

    def _evaluated(self, node: Node, constants: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        if not all(name in constants for name in node.reads) or any(node.subgraphs) or self.kept(node):
            return None
        function = kernel.find(node) if is_pure(node, self.own_operators) else None
        inputs = [constants[name] if name else None for name in node.inputs]
        try:
            if function is None or not self._is_affordable(node, inputs):
                return None
            with np.errstate(all="ignore"):
                results = as_results(bind_kernel(function, node)(*inputs))
        except (OnnxLoomError, ValueError, TypeError, LookupError, ArithmeticError, MemoryError):
            # The node stays, to be reported if a run ever reaches it.
            return None
        if len(results) < len(node.outputs):
            return None
        return {name: frozen(result) for name, result in zip(node.outputs, results, strict=False) if name}

    def _is_affordable(self, node: Node, inputs: list[Tensor | None]) -> bool:
        if node.is_op("Constant"):
            return "sparse_value" not in node.attributes
        size = 0
        for result in infer_node(node, [None if x is None else ShapeResult.constant(x) for x in inputs])[0]:
            if result.kind is not OnnxKind.TENSOR or result.static_shape is None or result.dtype is None:
                return False
            size += math.prod(result.static_shape) * result.dtype.itemsize
        given = sum(x.nbytes for x in inputs if x is not None)
        growth = _TOTAL_GROWTH if self.widen_weights and node.is_op(*WIDENING) else 1
        if size > min(growth * given + MAX_FOLDED_BYTES, self.budget):
            return False
        self.budget -= size
        return True


def _fixed_initializers(graph: Graph) -> dict[str, Tensor]:
    """An initializer that is also an input is only a default."""
    inputs = set(graph.input_names)
    return {name: t for name, t in graph.initializers.items() if name not in inputs and isinstance(t, np.ndarray)}
