"""The places where exporters store floats: finding them, putting new values in, and lifting them out."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from onnx import AttributeProto

from onnxloom.errors import listed, quoted
from onnxloom.graph.builder import Names, frozen, make_attribute, make_node
from onnxloom.graph.model import ML, Attribute, Graph, Model, Node
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.opset.prepare import prepare_model
from onnxloom.training.errors import TrainingError
from onnxloom.values import Tensor

TRAINABLE_ATTRIBUTES = {
    "LinearRegressor": ("coefficients", "intercepts"),
    "LinearClassifier": ("coefficients", "intercepts"),
    "Scaler": ("offset", "scale"),
    "SVMRegressor": ("coefficients", "rho"),
    "SVMClassifier": ("coefficients", "rho"),
    "TreeEnsembleRegressor": ("target_weights", "base_values"),
    "TreeEnsembleClassifier": ("class_weights", "base_values"),
    "TreeEnsemble": ("leaf_weights",),
}
TRAINABLE_DTYPES = ("float32", "float64", "float16", "bfloat16")
# ONNX reserves attribute names with two leading underscores for tools' notes.
_LIFTED = "__lifted_"
_FLOAT_KINDS = (AttributeProto.FLOAT, AttributeProto.FLOATS, AttributeProto.TENSOR)


@dataclass(frozen=True)
class StoredWeight:
    """`place` is "initializer", "Constant" or "attribute"."""

    name: str
    value: Tensor
    place: str


# Answers with a new value, the name of an outer value to read instead, or None to leave it.
_Change = Callable[[StoredWeight], Tensor | str | None]


def stored_floats(model: Model) -> dict[str, StoredWeight]:
    """Every float tensor that could be trained, by the name that users know it by."""
    found: list[StoredWeight] = []
    _Rewriter(found.append).model(model)
    return {stored.name: stored for stored in found}


def with_weights(model: Model, weights: Mapping[str, Tensor], *, partly: bool = False) -> Model:
    """`model` with only these values replaced. With `partly`, it need not have all of them."""
    used = set()

    def change(stored: StoredWeight) -> Tensor | None:
        if stored.name not in weights:
            return None
        used.add(stored.name)
        value = weights[stored.name]
        if value.shape != stored.value.shape:
            raise TrainingError(
                f"The weight {quoted(stored.name)} has shape {list(stored.value.shape)} in the model, "
                f"and its trained value has shape {list(value.shape)}."
            )
        return frozen(value.astype(stored.value.dtype))

    changed = _Rewriter(change).model(model)
    if len(used) < (1 if partly else len(weights)):
        raise TrainingError(f"The model has no weight named {listed(name for name in weights if name not in used)}.")
    return changed


def lift(model: Model, chosen: Collection[str]) -> tuple[Model, dict[str, str]]:
    """The prepared model with each chosen weight as an initializer of the main graph, and the names of those.

    An ai.onnx.ml node keeps its attributes; `lifted_attributes` says which initializers stand for them.
    """
    names = Names(model.graph, *(function.body for function in model.functions.values()))
    homes: dict[str, str] = {}
    values: dict[str, Tensor] = {}

    def change(stored: StoredWeight) -> str | None:
        if stored.name not in chosen:
            return None
        home = homes[stored.name] = names.fresh(f"weight:{stored.name}")
        values[home] = stored.value
        return home

    lifted = _Rewriter(change).model(model)
    graph = replace(lifted.graph, initializers={**lifted.graph.initializers, **values})
    return prepare_model(replace(lifted, graph=graph)), homes


def lifted_attributes(node: Node) -> dict[str, str]:
    notes = node.attributes.items()
    return {key.removeprefix(_LIFTED): note.value for key, note in notes if key.startswith(_LIFTED)}


class _Rewriter:
    """One walk over a model, in a fixed order. A name that comes again gets "#2", "#3" and so on."""

    def __init__(self, change: _Change) -> None:
        self._change, self._seen = change, Counter[str]()

    def model(self, model: Model) -> Model:
        graph = self._graph(model.graph, "", nested=False)
        functions = {
            key: replace(function, body=self._graph(function.body, f"{function.name}.", nested=False))
            for key, function in model.functions.items()
        }
        return replace(model, graph=graph, functions=functions)

    def _offer(self, name: str, value: object, place: str) -> Tensor | str | None:
        if not (isinstance(value, np.ndarray) and value.size and value.dtype.name in TRAINABLE_DTYPES):
            return None
        self._seen[name] += 1
        return self._change(StoredWeight(name if self._seen[name] == 1 else f"{name}#{self._seen[name]}", value, place))

    def _graph(self, graph: Graph, prefix: str, nested: bool) -> Graph:
        initializers, links = dict(graph.initializers), {}
        for name, tensor in graph.initializers.items():
            new = self._offer(prefix + name, tensor, "initializer")
            if isinstance(new, str):
                links[name] = make_node("Identity", [new], [name], version=1)
                del initializers[name]
            elif new is not None:
                initializers[name] = new
        nodes = [self._node(node, prefix, nested) for node in graph.nodes]
        nodes = [map_subgraphs(node, lambda body: self._graph(body, prefix, nested=True)) for node in nodes]
        inputs = tuple(info for info in graph.inputs if info.name not in links)
        return replace(graph, nodes=(*links.values(), *nodes), inputs=inputs, initializers=initializers)

    def _node(self, node: Node, prefix: str, nested: bool) -> Node:
        is_constant = node.is_op("Constant")
        trainable = TRAINABLE_ATTRIBUTES.get(node.op_type, ()) if node.domain == ML and not nested else ()
        if not (node.outputs and (is_constant or trainable)):
            return node
        attributes = dict(node.attributes)
        for key, attribute in node.attributes.items():
            short = key.removesuffix("_as_tensor")
            if attribute.reference or attribute.kind not in _FLOAT_KINDS or not (is_constant or short in trainable):
                continue
            name = node.outputs[0] if is_constant else f"{node.name or node.op_type}.{short}"
            new = self._offer(prefix + name, _array_in(attribute), "Constant" if is_constant else "attribute")
            if isinstance(new, str) and is_constant:
                return make_node("Identity", [new], node.outputs, node.version)
            if isinstance(new, str):
                attributes[_LIFTED + short] = make_attribute(new)
            elif new is not None:
                attributes[key] = replace(
                    attribute, value=float(new) if attribute.kind == AttributeProto.FLOAT else new
                )
        return replace(node, attributes=attributes)


def _array_in(attribute: Attribute) -> Tensor:
    return frozen(attribute.value, np.float32) if attribute.kind == AttributeProto.FLOAT else attribute.value
