"""Nodes that were exported in training mode: the statistics that they learn, and their inference mode."""

from collections import Counter
from dataclasses import replace

from onnxloom.graph.builder import Names, make_attribute, make_node
from onnxloom.graph.model import Graph, Model, Node
from onnxloom.graph.rewrite import map_subgraphs
from onnxloom.training.data.runner import part_for
from onnxloom.training.errors import TrainingError
from onnxloom.training.model.outputs import constant_value
from onnxloom.training.model.storage import lift, stored_floats

# The inputs of a BatchNormalization that hold the running mean and variance.
_STATISTICS = slice(3, 5)


def running_statistics(model: Model, output: str) -> list[str]:
    """The stored means and variances of each BatchNormalization in training mode that `output` depends on."""
    if not _has_training_norms(model):
        return []
    lifted, homes = lift(model, stored_floats(model))
    graph, names = part_for(lifted.graph, [output]), {home: name for name, home in homes.items()}
    readers = (node for node in graph.nodes if not node.is_op("Identity"))
    uses = Counter(_source(graph, name) for node in readers for name in node.reads)
    found = []
    for inner in graph.walk():
        for node in filter(_learns, inner.nodes):
            sources = [_source(graph, name) for name in node.inputs[_STATISTICS]]
            if inner is not graph or not all(source in names and uses[source] == 1 for source in sources):
                raise TrainingError(
                    f"The {node} is in training mode, and its statistics cannot be learnt: it must stand outside any "
                    "loop or branch, with a stored mean and variance of its own. Export the model in inference mode."
                )
            found += [names[source] for source in sources]
    return found


def with_updates(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """`graph` with each new running statistic as a value, and their names by the initializer of the old one."""
    names, nodes = Names(graph), list(graph.nodes)
    updates: dict[str, str] = {}
    for position, node in enumerate(nodes):
        if _learns(node):
            outputs = [
                name or names.fresh("statistic") for name in (*node.outputs, "", "")[: max(3, len(node.outputs))]
            ]
            nodes[position] = replace(node, outputs=tuple(outputs))
            sources = (_source(graph, name) for name in node.inputs[_STATISTICS])
            updates |= dict(zip(sources, outputs[1:3], strict=True))
    return replace(graph, nodes=tuple(nodes)), updates


def in_inference_mode(model: Model) -> Model:
    """`model` itself if nothing in it is in training mode."""
    graph = _for_inference(model.graph)
    bodies = {key: _for_inference(function.body) for key, function in model.functions.items()}
    if graph is model.graph and all(bodies[key] is function.body for key, function in model.functions.items()):
        return model
    functions = {key: replace(function, body=bodies[key]) for key, function in model.functions.items()}
    return replace(model, graph=graph, functions=functions)


def _for_inference(graph: Graph) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        if _learns(node):
            nodes += _frozen_norm(node, graph)
        elif is_dropping(node, graph):
            nodes.append(replace(node, inputs=node.inputs[:2] if node.inputs[1] else node.inputs[:1]))
        else:
            nodes.append(map_subgraphs(node, _for_inference))
    is_same = len(nodes) == len(graph.nodes) and all(new is old for new, old in zip(nodes, graph.nodes, strict=True))
    return graph if is_same else replace(graph, nodes=tuple(nodes))


def _frozen_norm(node: Node, graph: Graph) -> list[Node]:
    """Whatever reads its statistics gets the stored ones."""
    attributes = {key: value for key, value in node.attributes.items() if key != "training_mode"}
    if node.version < 7:
        attributes["is_test"] = make_attribute(1)
    read = {*graph.output_names, *(name for other in graph.nodes for name in other.reads)}
    pairs = zip(2 * node.inputs[_STATISTICS], node.outputs[1:], strict=False)
    copies = [make_node("Identity", [source], [name], node.version) for source, name in pairs if name in read]
    return [replace(node, outputs=node.outputs[:1], attributes=attributes), *copies]


def _has_training_norms(model: Model) -> bool:
    roots = (model.graph, *(function.body for function in model.functions.values()))
    return any(_learns(node) for root in roots for graph in root.walk() for node in graph.nodes)


def _learns(node: Node) -> bool:
    if not node.is_op("BatchNormalization"):
        return False
    if (mode := node.attributes.get("training_mode")) is not None:
        return bool(mode.reference or mode.value)
    # Before opset 14, asking for the statistics is what selects training.
    is_test = "is_test" in node.attributes and node.attributes["is_test"].value
    return node.version < 14 and len(node.outputs) > 1 and not is_test


def is_dropping(node: Node, graph: Graph) -> bool:
    if not (node.is_op("Dropout") and any(node.inputs[2:])):
        return False
    training = constant_value(graph, node.inputs[2])
    return training is None or bool(training.any())


def _source(graph: Graph, name: str) -> str:
    while (node := graph.producers.get(name)) and node.is_op("Identity"):
        name = node.inputs[0]
    return name
