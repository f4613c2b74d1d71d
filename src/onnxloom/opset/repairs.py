"""Restates what is harmlessly invalid in a model, or left open by the specification, as onnxruntime reads it."""

from dataclasses import replace
from functools import cached_property

from onnx import AttributeProto

from onnxloom.graph.builder import Names, frozen, make_attribute, make_node
from onnxloom.graph.model import Graph, Model, Node, ValueInfo
from onnxloom.graph.rewrite import map_subgraphs, redirect
from onnxloom.opset.schemas import newest_opsets
from onnxloom.values import Tensor, TensorType


def repaired(model: Model) -> Model:
    """`model` has no local functions. The values of its main graph keep their names."""
    repairer = _Repairer(model)
    graph = repairer.graph(model.graph)
    return model if graph is model.graph else replace(model, graph=graph, opsets=repairer.opsets)


class _Repairer:
    def __init__(self, model: Model) -> None:
        self._model, self.opsets = model, dict(model.opsets)

    @cached_property
    def _names(self) -> Names:
        return Names(self._model.graph)

    def graph(self, graph: Graph) -> Graph:
        constants: dict[str, Tensor] = {}
        nodes = tuple(self._node(map_subgraphs(node, self.graph), constants) for node in graph.nodes)
        if all(new is old for new, old in zip(nodes, graph.nodes, strict=True)):
            return graph
        return replace(graph, nodes=nodes, initializers={**graph.initializers, **constants})

    def _node(self, node: Node, constants: dict[str, Tensor]) -> Node:
        # A model that imports nothing at all is more likely cut short.
        if node.version < 1 and self._model.opsets and node.domain in newest_opsets().keys() - self._model.opsets:
            node = replace(node, version=self.opsets.setdefault(node.domain, newest_opsets()[node.domain]))
        # No type has the number 0.
        if (
            (stash := node.attributes.get("stash_type"))
            and not node.domain
            and stash.kind == AttributeProto.INT
            and not stash.value
        ):
            node = replace(node, attributes={name: a for name, a in node.attributes.items() if a is not stash})
        if (
            node.is_op("Loop")
            and "body" in node.attributes
            and isinstance(body := node.attributes["body"].value, Graph)
        ):
            if (fitted := self._with_vectors(body, node.version)) is not body:
                node = replace(node, attributes={**node.attributes, "body": make_attribute(fitted)})
            if not any(node.inputs[:2]):  # Only the condition that the body computes can end it.
                constants[going := self._names.fresh("going")] = frozen(True)
                node = replace(node, inputs=("", going, *node.inputs[2:]))
        return node

    def _with_vectors(self, body: Graph, opset: int) -> Graph:
        """The body of a Loop gets its turn's number and its condition as vectors, if it declares them so."""
        for position, info in enumerate(body.inputs[:2]):
            if not isinstance(info.type, TensorType) or len(info.type.shape or ()) != 1:
                continue
            # A condition that is only handed on must stay so, which shows that the count alone ends the loop.
            readers = {n for n in body.nodes if info.name in n.reads and not (position and n.is_op("Identity"))}
            if readers:
                vector, shape = self._names.fresh(info.name), self._names.fresh("one")
                nodes = (redirect(node, {info.name: vector}) if node in readers else node for node in body.nodes)
                given = info if position else ValueInfo(info.name, replace(info.type, shape=()))
                body = replace(
                    body,
                    nodes=(make_node("Reshape", [info.name, shape], [vector], max(opset, 5)), *nodes),
                    inputs=(*body.inputs[:position], given, *body.inputs[position + 1 :]),
                    initializers={**body.initializers, shape: frozen([1], "int64")},
                )
        return body
