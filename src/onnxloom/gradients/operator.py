"""The Gradient operator of the preview training domain, as the standard nodes that compute it."""

from dataclasses import replace

from onnxloom.errors import GradientError, listed
from onnxloom.gradients.backward import no_gradient
from onnxloom.gradients.sweep import gradients_on, tape_of
from onnxloom.gradients.upgrade import raised_model
from onnxloom.graph.model import Graph, Model, Node, ValueInfo
from onnxloom.graph.rewrite import with_unique_names
from onnxloom.kernels.optimizers import TRAINING
from onnxloom.opset.schemas import attribute_value


def expand_gradient_nodes(model: Model) -> Model:
    """`model` without Gradient nodes. Every value of the main graph keeps its name."""
    if not any(_gradient_nodes(graph) for graph in model.graph.walk()):
        return model
    model = raised_model(model)
    graph = with_unique_names(model.graph)
    for node in (node for inner in graph.walk() if inner is not graph for node in _gradient_nodes(inner)):
        raise no_gradient(node, "a Gradient node must stand in the main graph")
    while pending := _gradient_nodes(graph):
        # A second derivative names the output of another Gradient node, which must be expanded first.
        ready = next((node for node in pending if not _gradient_nodes(_function_of(graph, node))), None)
        if ready is None:
            raise no_gradient(pending[0], "its y depends on its own result")
        graph = _expanded(graph, ready, model.opsets[""])
    return replace(model, graph=graph)


def _gradient_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.is_op("Gradient", domain=TRAINING)]


def _function_of(graph: Graph, node: Node) -> Graph:
    """The part of `graph` that computes the node's y from its xs and zs."""
    xs, zs, y = attribute_value(node, "xs"), attribute_value(node, "zs", ()), attribute_value(node, "y")
    if unknown := [name for name in (*xs, *zs, y) if name not in graph.local_names]:
        raise no_gradient(node, f"the graph has no value {listed(unknown)}")
    if len(node.inputs) != len({*xs, *zs}) or len(xs + zs) != len(node.inputs) or len(node.outputs) > len(xs):
        raise no_gradient(node, "it needs one input for each distinct name in xs and zs, and one output for each x")
    given, needed, nodes = {*xs, *zs}, {y}, []
    for inner in reversed(graph.nodes):
        if any(name in needed and name not in given for name in inner.outputs):
            nodes.append(replace(inner, outputs=tuple("" if name in given else name for name in inner.outputs)))
            needed.update(inner.reads)
    return Graph(tuple(reversed(nodes)), tuple(map(ValueInfo, xs + zs)), (ValueInfo(y),))


def _expanded(graph: Graph, node: Node, opset: int) -> Graph:
    function, tape = _function_of(graph, node), tape_of(graph, opset)
    point, (y,) = tape.vars(node.inputs), tape.vars(function.output_names)
    # At the graph's own values the forward nodes serve, so a random draw is the same for y and its gradient.
    if node.inputs != function.input_names or not graph.producers.keys().isdisjoint(node.inputs):
        point = [value.op("Identity") for value in point]
        (y,) = tape.inline(function, point)
    wrt = {name: value for name, value in zip(node.outputs, point, strict=False) if name}
    if discrete := [value.name for value in (y, *wrt.values()) if not value.is_real]:
        raise GradientError(f"The {node} needs {listed(discrete)} to hold floats.", node=node.name, operator="Gradient")
    found = dict(zip(wrt, gradients_on(tape, [(y, y.like(1).expand_like(y))], list(wrt.values())), strict=True))
    tape.replace(node, [found.get(name) for name in node.outputs])
    everything = tuple(map(ValueInfo, sorted(graph.local_names)))
    return replace(tape.finish(replace(graph, outputs=everything)), outputs=graph.outputs)
